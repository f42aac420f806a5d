"""What each of pfl's processes runs. Start it through pfl_fedavg.py."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from plain_parts import Workload, hits
from torch import Tensor, distributed, nn


class FedAvgWithoutEvaluation(FederatedAveraging):
    def get_next_central_contexts(self, *arguments: Any) -> tuple[Any, PyTorchModel, Metrics]:
        contexts, model, metrics = super().get_next_central_contexts(*arguments)
        if contexts:  # None after the last round
            contexts = tuple(replace(context, do_evaluation=False) for context in contexts)
        return contexts, model, metrics


class Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_central_iteration(self, *_: Any, central_iteration: int) -> tuple[bool, Metrics]:
        self.ends.append(time.time())
        return False, Metrics()


def federation(workload: Workload) -> FederatedDataset:
    x, y = workload.samples("train")
    shards, per_round = workload.shards(y), workload.settings["clients_per_round"]

    def participants() -> Iterator[int]:
        """The same in every process. pfl's own random sampler could pick a client twice in a round."""
        random = np.random.default_rng(0)
        while True:
            yield from random.choice(len(shards), per_round, replace=False).tolist()

    def dataset(client: int) -> Dataset:
        rows = shards[client][torch.randperm(len(shards[client]))]
        return Dataset((x[rows], y[rows]))

    # Given sizes, pfl deals clients out by them. That takes further processes, which an even split can spare.
    sizes = dict(enumerate(map(len, shards)))
    even = len(set(sizes.values())) == 1 and per_round % distributed.get_world_size() == 0
    return FederatedDataset(dataset, participants().__next__, None if even else sizes)


def wrapped(network: nn.Module, momentum: float) -> PyTorchModel:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(network(x), y)

    network.loss, network.metrics = loss, None  # pfl asks for both, and needs metrics only to evaluate
    statistics = {name: buffer for name, buffer in network.named_buffers() if buffer.is_floating_point()}
    server_optimizer = torch.optim.SGD([*network.parameters(), *statistics.values()], lr=1)
    model = PyTorchModel(network, partial(torch.optim.SGD, momentum=momentum), server_optimizer)
    model.variable_map.update(statistics)
    return model


def main(path: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002 - pfl seeds itself from the global generator
    workload = Workload.read(path)
    settings = workload.settings
    train = settings["train"]
    network = workload.model()
    clock = Clock()
    FedAvgWithoutEvaluation().run(
        NNAlgorithmParams(
            central_num_iterations=settings["rounds"],
            evaluation_frequency=settings["rounds"],
            train_cohort_size=settings["clients_per_round"],
            val_cohort_size=None,
        ),
        SimulatedBackend(federation(workload), val_data=None, postprocessors=[WeightByDatapoints()]),
        wrapped(network, train.get("momentum", 0)),
        NNTrainHyperParams(
            local_batch_size=train["batch_size"],
            local_num_epochs=train["epochs"],
            local_learning_rate=train["lr"],
        ),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    if distributed.get_rank() == 0:
        accuracy = hits(network, *workload.samples("test")).mean().item()
        print(json.dumps({"ends": clock.ends, "accuracy": accuracy, "version": version("pfl")}))
    distributed.barrier()  # a process that exits straight after an all-reduce can abort
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

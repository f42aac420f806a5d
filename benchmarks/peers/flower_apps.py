"""Flower's server and client. Start them through flower_fedavg.py, which first keeps Ray off the network.

As a module that an actor imports, this keeps its data and model between clients. A script's would be sent
anew with each message.
"""

import time
from collections.abc import Iterable
from functools import cache
from typing import Any

import flwr
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from plain_parts import Workload, fit, hits
from torch import Tensor

ACTORS = 2
client_app = ClientApp()


class Network:
    """A model that travels as one vector, since Flower encodes and decodes each array by itself."""

    def __init__(self, workload: Workload) -> None:
        torch.manual_seed(0)
        self.model = workload.model()
        self.live = [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]

    def record(self) -> ArrayRecord:
        return ArrayRecord([torch.cat([tensor.flatten() for tensor in self.live]).numpy()])

    def load(self, record: ArrayRecord) -> None:
        (vector,) = record.to_numpy_ndarrays()
        parts = torch.from_numpy(vector).split([tensor.numel() for tensor in self.live])
        for tensor, part in zip(self.live, parts, strict=True):
            tensor.copy_(part.view_as(tensor))


@cache
def preloaded(path: str) -> tuple[dict[str, Any], Network, Tensor, Tensor, list[Tensor]]:
    torch.set_num_threads(1)
    workload = Workload.read(path)
    x, y = workload.samples("train")
    return workload.settings["train"], Network(workload), x, y, workload.shards(y)


@client_app.train()
def train(message: Message, context: Context) -> Message:
    options, network, x, y, shards = preloaded(message.content["config"]["workload"])
    rows = shards[context.node_config["partition-id"]]
    network.load(message.content["arrays"])
    fit(network.model, x, y, rows, options)
    reply = {"arrays": network.record(), "metrics": MetricRecord({"num-examples": len(rows)})}
    return Message(RecordDict(reply), reply_to=message)


class TimedFedAvg(FedAvg):
    def __init__(self, clients: int, per_round: int) -> None:
        super().__init__(
            fraction_train=per_round / clients,
            min_train_nodes=per_round,  # the fraction may round down
            min_available_nodes=clients,
            fraction_evaluate=0,
        )
        self.ends: list[float] = []

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        """Flower would carry on without the clients that failed, and so do less work."""
        replies = list(replies)
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        if errors or len(replies) != self.min_train_nodes:
            raise RuntimeError(f"Round {server_round} lost a client: {errors[0] if errors else 'no reply'}")
        result = super().aggregate_train(server_round, replies)
        self.ends.append(time.time())
        return result


def simulate(path: str) -> dict[str, Any]:
    workload = Workload.read(path)
    settings = workload.settings
    server_app = ServerApp()
    network = Network(workload)
    clients = settings["data"]["partition"]["clients"]
    strategy = TimedFedAvg(clients, settings["clients_per_round"])

    @server_app.main()
    def serve(grid: Grid, _: Context) -> None:
        config = ConfigRecord({"workload": path})
        network.load(strategy.start(grid, network.record(), settings["rounds"], train_config=config).arrays)

    backend = {
        "init_args": {
            "address": "local",
            "num_cpus": ACTORS,
            "num_gpus": 0,
            "log_to_driver": False,
            "resources": {"TPU": 0},  # on finding one, Ray would query a metadata address
        },
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
    }
    run_simulation(server_app, client_app, clients, backend_config=backend)
    accuracy = hits(network.model, *workload.samples("test")).mean().item()
    return {"ends": strategy.ends, "accuracy": accuracy, "version": flwr.__version__}

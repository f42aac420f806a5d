"""FedALA: Zhang et al., "FedALA: Adaptive Local Aggregation for Personalized Federated Learning", AAAI 2023.

A returning client does not overwrite its last `tensors` parameter tensors w_i with the global w, but mixes
them: ŵ = w_i + W·(w − w_i). It learns W, which starts at 1, on a random `data_share` of its samples:

    W ← clip(W − mixing_lr·∇ℓ(ŵ)·(w − w_i), 0, 1)

The first time, that goes on until the last 10 epochs' losses have a standard deviation under `tolerance`, or
for `max_epochs`; later, for one epoch. It runs in evaluation mode. Training and averaging are then FedAvg's.
The head's tensors count as the last. A client is scored after mixing with the latest global model.
"""

import math

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup
from rayfl.core.tensors import Tensors
from rayfl.core.training import Training

_WINDOW = 10


class FedALA(FedAvg):
    """Each client learns how much of the global model's top layers to take."""

    paper = "Zhang et al., 2023"
    has_shared_model = True
    search_space = {"mixing_lr": {"loguniform": [0.3, 300]}}
    tensors: PositiveInt = 2
    mixing_lr: NonNegativeFloat = 1.0
    data_share: float = Field(0.8, gt=0, le=1)
    tolerance: PositiveFloat = 0.1
    max_epochs: PositiveInt = 50

    def check(self, setup: Setup) -> None:
        if self.tensors > (count := len(setup.layout.parameters())):
            raise InputError(f"algorithm.tensors is {self.tensors}, but the model trains only {count}")

    def train(self, client: Client) -> None:
        self.localize(client)
        client.fit()
        head = client.layout.groups["head"]
        head_last = sorted(client.layout.parameters(), key=lambda name: name in head)
        client.state["top"] = {name: client.weights[name] for name in head_last[-self.tensors :]}

    def localize(self, client: Client) -> None:
        if not (own := client.state.get("top")):
            return
        epochs = 1 if "mixing" in client.state else self.max_epochs
        gaps = {name: client.weights[name] - tensor for name, tensor in own.items()}
        mixing = client.state.setdefault("mixing", {name: torch.ones_like(gap) for name, gap in gaps.items()})
        mixed = {name: own[name] + mixing[name] * gaps[name] for name in own}

        def remix(stepped: Tensors) -> Tensors:
            for name, gap in gaps.items():
                gradient = mixed[name] - stepped[name]  # the step is plain SGD's, at the rate 1
                mixing[name] = (mixing[name] - self.mixing_lr * gradient * gap).clamp(0, 1)
                mixed[name] = own[name] + mixing[name] * gap
            return mixed

        client.load(mixed)
        order = torch.randperm(client.samples, generator=client.generator("mixing"))
        subset = order[: math.ceil(self.data_share * client.samples)]
        losses: list[float] = []
        plain = dict(Training(lr=1, batch_size=client.training.batch_size))
        while len(losses) < epochs and (len(losses) < _WINDOW or np.std(losses[-_WINDOW:]) >= self.tolerance):
            losses.append(
                client.fit(*own, after_step=remix, subset=subset, train_mode=False, stream="mixing", **plain)
            )

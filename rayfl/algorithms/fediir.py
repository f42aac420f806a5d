"""FedIIR: Guo et al., "Out-of-Distribution Generalization of Federated Learning via Implicit Invariant
Relationships", ICML 2023.

FedAvg on ℓ + alignment·‖∇_h ℓ − ḡ‖², where ∇_h is the batch's gradient for the head. A participant also sends
that gradient on all its data under the global model, and ḡ ← decay·ḡ + (1 − decay)·their mean, from zero.

The paper exchanges the gradients before the round. Here they serve the next round, so one exchange is enough.
"""

import torch
from pydantic import Field, NonNegativeFloat, PrivateAttr
from torch import Tensor

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.model import Model, Submodule
from rayfl.core.server import Server


class FedIIR(FedAvg):
    """FedAvg with a penalty that aligns the clients' gradients for the head."""

    paper = "Guo et al., 2023"
    search_space = {"alignment": {"loguniform": [0.0001, 0.1]}}
    alignment: NonNegativeFloat = 1e-3
    decay: float = Field(0.95, ge=0, lt=1)
    _head: Submodule = PrivateAttr()

    def prepare(self, model: Model) -> None:
        model.require_features()
        model.require_two_parts(self.title)
        self._head = model.part(model.head)

    def start(self, server: Server) -> None:
        head = server.layout.parameters("head")
        server.broadcast["gradient"] = {name: torch.zeros_like(server.weights[name]) for name in head}

    def train(self, client: Client) -> None:
        means = client.received["gradient"]

        def loss(step: Step) -> Tensor:
            (logits, features), weights = step.forward(), step.weights
            of_head = torch.func.grad(lambda head: step.task_loss(self._head(weights | head, features)))
            gradient = of_head({name: weights[name] for name in means})
            gap = sum((gradient[name] - mean).square().sum() for name, mean in means.items())
            return step.task_loss(logits) + self.alignment * gap

        self._head.module.to(client.device)
        client.send_mean("gradient", client.gradient("head"), client.samples)
        client.fit(loss=loss if self.alignment else None)

    def update(self, server: Server) -> None:
        super().update(server)
        old, new = server.broadcast["gradient"], server.received["gradient"]
        server.broadcast["gradient"] = {name: new[name].lerp(old[name], self.decay) for name in old}

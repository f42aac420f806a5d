"""GPFL: Zhang et al., "GPFL: Simultaneously Learning Global and Personalized Feature Information for
Personalized Federated Learning", ICCV 2023.

Shared class embeddings C and a shared gate G(f, c) = ReLU((1 + γ(c))·f + β(c)) give two views of the
features. With Ĉ the round's first C, the personal view f_p is conditioned on the mean of Ĉ under the client's
label mix, and the global view f_g on its plain mean. The private head h reads f_p, and the loss is

    ℓ(h(f_p)) + CE(cos(f_g, C), y) + magnitude·‖f_g − Ĉ_y‖ + (decay / 2)·(‖C‖² + ‖G‖²).

The third norm is over the whole batch, and is not squared, as in the authors' code.
"""

import torch
from pydantic import NonNegativeFloat, PrivateAttr
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.model import Model, Submodule
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State, as_vector


class Gate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.shift = (
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width)) for _ in range(2)
        )

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        return ((1 + self.scale(condition)) * features + self.shift(condition)).relu()


class GatedHead(nn.Module):
    def __init__(self, head: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.gate, self.head = Gate(features), head
        self.embeddings = nn.Parameter(torch.randn(classes, features))
        self.condition = nn.Buffer(torch.zeros(1, features))

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.gate(features, self.condition))


class Gpfl(FedAvg):
    """Shared class embeddings guide the features, and a gate adapts them to a private head."""

    paper = "Zhang et al., 2023"
    private = ("head", "condition")
    search_space = {"magnitude": {"loguniform": [0.001, 0.1]}, "decay": {"loguniform": [0.001, 0.1]}}
    magnitude: NonNegativeFloat = 0.01
    decay: NonNegativeFloat = 0.1
    _gate: Submodule = PrivateAttr()

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        head = GatedHead(model.module.get_submodule(model.head), model.features, model.classes)
        model.replace(model.head, head)
        for group in ("gate", "embeddings", "condition"):
            model.group(group, getattr(head, group))
        self._gate = model.part(f"{model.head}.gate".lstrip("."))

    def localize(self, client: Client) -> None:
        [embeddings] = client.layout.select("embeddings")
        [condition] = client.layout.select("condition")
        client.load({condition: client.class_counts[None] / client.samples @ client.weights[embeddings]})

    def train(self, client: Client) -> None:
        self.localize(client)
        [embeddings] = client.layout.select("embeddings")
        decayed = client.layout.select("gate", "embeddings")

        def loss(step: Step, own: State) -> Tensor:
            logits, features = step.forward()
            weights, fixed = step.weights, own["fixed"]
            view = self._gate(weights, features, fixed.mean(0))
            return (
                step.task_loss(logits)
                + cross_entropy(normalize(view) @ normalize(weights[embeddings]).T, step.y)
                + self.magnitude * (view - fixed[step.y]).norm()
                + self.decay / 2 * as_vector({name: weights[name] for name in decayed}).square().sum()
            )

        client.fit(loss=PureLoss(loss, {"fixed": client.weights[embeddings]}))

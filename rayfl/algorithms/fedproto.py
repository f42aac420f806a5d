"""FedProto: Tan et al., "FedProto: Federated Prototype Learning across Heterogeneous Clients", AAAI 2022.

No weights travel. A client sends the mean feature of each class that it holds, and the prototype c_k is the
unweighted mean of those. The loss is ℓ + alignment·MSE(f, c_y), to which a class with no prototype adds 0.

The means are taken after training, where the authors gather them during it. A class that no participant has
keeps its prototype. `predict` chooses between the client's own head and the nearest prototype.
"""

from contextlib import AbstractContextManager
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from rayfl.algorithms.class_means import class_means
from rayfl.core.client import Client, Step
from rayfl.core.errors import InputError
from rayfl.core.methods import Algorithm, Personalizer
from rayfl.core.model import Model
from rayfl.core.pure_loss import PureLoss
from rayfl.core.server import Server
from rayfl.core.tensors import State
from rayfl.models.prediction_rules import add_room_for_rule, using_rule


class NearestPrototype(nn.Module):
    def __init__(self, means: Tensor, known: Tensor) -> None:
        super().__init__()
        self.means, self.known = nn.Buffer(means.clone()), nn.Buffer(known.flatten().clone())

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        distances = (features[:, None] - self.means).square().mean(2)
        return (-distances).where(self.known, -1e4)


class FedProto(Algorithm):
    """Private models, whose features are pulled towards shared class prototypes."""

    paper = "Tan et al., 2022"
    private = ("all",)
    search_space = {"alignment": {"loguniform": [0.03, 10]}}
    alignment: NonNegativeFloat = 1.0
    predict: Literal["head", "prototypes"] = "head"

    def has_hook(self, name: str) -> bool:
        return self.predict == "prototypes" if name == "deployed" else super().has_hook(name)

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        model.require_features()
        if self.predict == "prototypes":
            add_room_for_rule(model)

    def accept(self, personalizer: Personalizer) -> None:
        if self.predict == "prototypes":
            raise InputError(f"{personalizer.title} works through the head, so set algorithm.predict: head")

    def train(self, client: Client) -> None:
        def loss(step: Step, own: State) -> Tensor:
            logits, features = step.forward()
            gaps = (features - own["means"][step.y]) * own["known"][step.y]
            return step.task_loss(logits) + self.alignment * gaps.square().mean()

        prototypes = client.received.get("prototypes")
        client.fit(loss=PureLoss(loss, dict(prototypes)) if prototypes and self.alignment else None)
        (_, features), y = client.outputs()
        means, counts = class_means(features, y, len(client.class_counts))
        held = (counts > 0).to(means)
        client.send_mean("prototypes", {"means": means, "held": held}, {"means": held, "held": held})

    def update(self, server: Server) -> None:
        means, is_held = server.received["prototypes"]["means"], server.received["prototypes"]["held"] > 0
        old = server.broadcast.get("prototypes", {"means": torch.zeros_like(means), "known": is_held})
        server.broadcast["prototypes"] = {
            "means": means.where(is_held, old["means"]),
            "known": is_held | old["known"],
        }

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        if self.predict == "head" or "prototypes" not in client.received:
            return super().deployed(client)
        return using_rule(client.model, NearestPrototype(**client.received["prototypes"]))

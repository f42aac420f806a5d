"""FedRoD: Chen and Chao, "On Bridging Generic and Personalized Federated Learning for Image Classification",
ICLR 2022.

A private linear head h_i adds its logits to those of the shared head h. On each batch,

    φ and h step on  ℓ(h(f) + log n_i),  with n_i the client's class counts;
    h_i steps on     ℓ(h(f) + h_i(f)),   with f and h(f) held fixed.

h_i starts at zero, so `fedrod.shared` is the generic model h(f). The paper's hypernetwork form is left out.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.model import Model
from rayfl.core.penalties import log_counts
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State


class TwoHeads(nn.Module):
    def __init__(self, generic: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.generic, self.personal = generic, nn.Linear(features, classes)
        nn.init.zeros_(self.personal.weight)
        nn.init.zeros_(self.personal.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.generic(features) + self.personal(features)


class FedRoD(FedAvg):
    """A generic head under the balanced softmax, and a private head that corrects it."""

    paper = "Chen and Chao, 2022"
    private = ("personal_head",)
    has_shared_model = True

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        heads = TwoHeads(model.module.get_submodule(model.head), model.features, model.classes)
        model.replace(model.head, heads)
        model.group("personal_head", heads.personal)

    def train(self, client: Client) -> None:
        start = client.weights
        silent = {name: torch.zeros_like(start[name]) for name in client.layout.parameters("personal_head")}

        def loss(step: Step, own: State) -> Tensor:
            generic, features = step.forward(weights=own["silent"])
            weights = step.weights
            weight, bias = (weights[name] for name in own["silent"])
            personal = functional.linear(features.detach(), weight, bias)
            return step.task_loss(generic + own["offsets"]) + step.task_loss(generic.detach() + personal)

        client.fit(loss=PureLoss(loss, {"silent": silent, "offsets": log_counts(client)}))

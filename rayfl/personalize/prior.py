"""The label prior: each client adds log(its count of a class + smoothing) to that class's logit.

Nothing is trained. Under label skew this is the baseline that tells how much of a method's gain is only
knowing the client's classes. It assumes that the model's own prior is about uniform.
"""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from rayfl.core.client import Client
from rayfl.core.model import Model
from rayfl.models.prediction_rules import wrap_head
from rayfl.personalize.untrained import TrainsNothing


class HeadWithPrior(nn.Module):
    def __init__(self, head: nn.Module, classes: int) -> None:
        super().__init__()
        self.head, self.prior = head, nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        return self.head(features) + self.prior


class LabelPrior(TrainsNothing):
    """Adds the log of the client's class counts to the logits."""

    search_space = {"smoothing": {"loguniform": [0.01, 10]}}
    smoothing: PositiveFloat = 0.5

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        head = HeadWithPrior(model.module.get_submodule(model.head), model.classes)
        wrap_head(model, head)
        model.group("prior", head.prior)

    def personalize(self, client: Client) -> None:
        [name] = client.layout.select("prior")
        client.load({name: (client.class_counts + self.smoothing).log()})

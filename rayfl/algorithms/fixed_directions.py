"""The base of the algorithms whose head is a fixed direction for each class."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Loss
from rayfl.core.errors import InputError
from rayfl.core.model import Model


class CosineHead(nn.Module):
    def __init__(self, directions: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(directions.contiguous())

    def forward(self, features: Tensor) -> Tensor:
        return linear(normalize(features), self.weight)


class FixedDirections(FedAvg):
    """The logits are cosines, so the task's loss of them says little. Only the body trains and travels."""

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        model.require_two_parts(self.title)
        if model.features < model.classes:
            raise InputError(
                f"{self.title} needs at least as many features as classes, but the head takes "
                f"{model.features} for {model.classes}. Widen the model's last hidden layer."
            )
        orthonormal = torch.linalg.qr(torch.randn(model.features, model.classes)).Q.T
        model.replace(model.head, CosineHead(self.directions(orthonormal)))

    def directions(self, orthonormal: Tensor) -> Tensor:
        return orthonormal

    @abstractmethod
    def loss(self, client: Client) -> Loss: ...

    def train(self, client: Client) -> None:
        client.fit("body", loss=self.loss(client))
        client.send_weights("body", weight=self.weight(client))

"""FedETF: Li et al., "No Fear of Classifier Biases: Neural Collapse Inspired Federated Learning with
Synthetic and Fixed Classifier", ICCV 2023.

The head becomes s·Mᵀ·g(f)/‖g(f)‖, with a linear projection g to K dimensions and a scale s. M is a simplex
equiangular tight frame: K unit vectors as far apart as can be. It never trains in the rounds. The loss is the
balanced softmax, which adds the log of the client's class counts to the logits.

The personalizer `etf_ft` is the paper's second stage. The authors train with momentum 0.9 and weight decay
0.0005, which are left to `train`.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.model import Model
from rayfl.core.penalties import balanced_softmax


class FrameHead(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.projection = nn.Linear(features, classes)
        self.scale = nn.Parameter(torch.ones(1))
        rotation = torch.linalg.qr(torch.randn(classes, classes)).Q
        frame = math.sqrt(classes / (classes - 1)) * rotation @ (torch.eye(classes) - 1 / classes)
        self.frame = nn.Parameter(frame)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * (functional.normalize(self.projection(features)) @ self.frame)


class FedETF(FedAvg):
    """A fixed, maximally separated classifier, and the balanced softmax."""

    paper = "Li et al., 2023"

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        head = FrameHead(model.features, model.classes)
        model.replace(model.head, head)
        model.group("frame", head.frame)

    def train(self, client: Client) -> None:
        client.fit("body", "head", loss=balanced_softmax(client))
        client.send_weights("body", "head", weight=self.weight(client))

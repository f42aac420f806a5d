"""FedFA: Zhou et al., "FedFA: Federated Learning with Feature Anchors to Align Features and Classifiers for
Heterogeneous Data", 2023. It is not the feature augmentation of the same name.

Each of the K classes has a shared anchor a_k, at first a one-hot vector. On every batch a client takes

    a step on  ℓ + (alignment / K) · Σ_k mean_{y = k} ‖f − a_k‖²,  over the batch's classes;
    an Adam step of the head alone, to classify the anchors.

After each epoch a copy of the anchors moves half way to the client's class means, and the server averages the
copies. A class's mean counts the batches that hold it, where the authors' code divides by all batches. With
more classes than features, the first anchors are random unit vectors.
"""

from functools import partial

import torch
from pydantic import NonNegativeFloat, PrivateAttr
from torch import Tensor
from torch.nn.functional import normalize

from rayfl.algorithms.class_means import class_means
from rayfl.algorithms.fedavg import FedAvg
from rayfl.algorithms.head_training import HeadTraining, head_of
from rayfl.core.client import Client, Step
from rayfl.core.model import Model, Submodule
from rayfl.core.server import Server


class FedFA(FedAvg):
    """Shared anchors for each class's features, which also calibrate the head."""

    paper = "Zhou et al., 2023"
    search_space = {"alignment": {"loguniform": [0.003, 0.3]}}
    alignment: NonNegativeFloat = 0.1
    calibration_lr: NonNegativeFloat = 1e-3
    _head: Submodule = PrivateAttr()
    _first_anchors: Tensor = PrivateAttr()

    def prepare(self, model: Model) -> None:
        self._head = head_of(model, self.title)
        if model.classes <= model.features:
            self._first_anchors = torch.eye(model.classes, model.features)
        else:
            self._first_anchors = normalize(torch.randn(model.classes, model.features))

    def start(self, server: Server) -> None:
        server.broadcast["anchors"] = self._first_anchors.clone()

    def train(self, client: Client) -> None:
        anchors, start = client.received["anchors"], client.weights
        labelled = [(anchors, torch.arange(len(anchors), device=anchors.device))]
        head = {name: start[name] for name in client.layout.parameters("head")}
        calibration = HeadTraining(self._head, head, partial(torch.optim.Adam, lr=self.calibration_lr))
        moving = _MovingAnchors(anchors, client.samples)

        def loss(step: Step) -> Tensor:
            logits, features = step.forward()
            moving.observe(features.detach(), step.y)
            distances, _ = class_means((features - anchors[step.y]).square(), step.y, len(anchors))
            return step.task_loss(logits) + self.alignment / len(anchors) * distances.sum()

        client.fit(loss=loss, after_step=lambda weights: calibration.fit(start | weights, labelled))
        moving.end_epoch()  # a straggler stops in the middle of one
        client.send_mean("anchors", {"all": moving.anchors}, self.weight(client))

    def update(self, server: Server) -> None:
        super().update(server)
        server.broadcast["anchors"] = server.received["anchors"]["all"]


class _MovingAnchors:
    def __init__(self, anchors: Tensor, samples: int) -> None:
        self.anchors, self._samples = anchors, samples
        self._begin_epoch()

    def observe(self, features: Tensor, y: Tensor) -> None:
        means, counts = class_means(features, y, len(self.anchors))
        self._sum += means
        self._batches += counts > 0
        self._seen += len(y)
        if self._seen == self._samples:
            self.end_epoch()

    def end_epoch(self) -> None:
        self.anchors = self.anchors.lerp(self._sum / self._batches.clamp(min=1), (self._batches > 0) / 2)
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._sum, self._batches = torch.zeros_like(self.anchors), torch.zeros_like(self.anchors[:, :1])
        self._seen = 0

"""CCVR: Luo et al., "No Fear of Heterogeneity: Classifier Calibration for Federated Learning with Non-IID
Data", NeurIPS 2021.

The rounds are FedAvg's. After the last, the server learns each class's mean and covariance of the features
from all clients, draws `virtual_samples` from each such Gaussian, and retrains the head on them by SGD.

For each of its classes a client sends Σ [f, 1]ᵀ[f, 1], which holds the paper's count, mean and covariance
in a form that adds up. The features get no power transform. Curves show the model before this calibration.
"""

from functools import partial

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor
from torch.nn.functional import pad

from rayfl.algorithms.fedavg import FedAvg
from rayfl.algorithms.head_training import HeadTraining, head_of
from rayfl.core.client import Client
from rayfl.core.model import Model, Submodule
from rayfl.core.server import Server
from rayfl.core.tensors import in_float64


def gaussian_of(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased covariance."""
    count, mean = moments[-1, -1], moments[-1, :-1] / moments[-1, -1]
    return mean, (moments[:-1, :-1] - count * mean.outer(mean)) / (count - 1).clamp(min=1)


def draw(mean: Tensor, covariance: Tensor, count: int) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    root = vectors * values.clamp(min=0).sqrt() @ vectors.T  # symmetric, so no eigenvector's sign matters
    return (mean + torch.randn(count, len(mean), dtype=mean.dtype) @ root).float()


class Ccvr(FedAvg):
    """FedAvg, and then a head retrained on each class's pooled feature statistics."""

    paper = "Luo et al., 2021"
    search_space = {"head_lr": {"loguniform": [0.001, 0.3]}}
    virtual_samples: PositiveInt = 200  # of each class
    head_epochs: NonNegativeInt = 1
    head_lr: PositiveFloat = 0.01
    head_batch_size: PositiveInt = 32
    _head: Submodule = PrivateAttr()

    def prepare(self, model: Model) -> None:
        self._head = head_of(model, self.title)

    def conclude(self, client: Client) -> None:
        (_, features), y = client.outputs()
        by_class = {str(k): pad(in_float64(features[y == k]), (0, 1), value=1) for k in y.unique().tolist()}
        client.send_sum("moments", {k: rows.T @ rows for k, rows in by_class.items()})

    def conclude_server(self, server: Server) -> None:
        moments = server.received["moments"]
        classes = sorted(map(int, moments))
        x = torch.cat([draw(*gaussian_of(moments[str(k)]), self.virtual_samples) for k in classes])
        y = torch.tensor(classes).repeat_interleave(self.virtual_samples)
        orders = (torch.randperm(len(y)).split(self.head_batch_size) for _ in range(self.head_epochs))
        head = {name: server.weights[name] for name in server.layout.parameters("head")}
        training = HeadTraining(self._head, head, partial(torch.optim.SGD, lr=self.head_lr))
        server.weights |= training.fit(server.weights, ((x[rows], y[rows]) for o in orders for rows in o))

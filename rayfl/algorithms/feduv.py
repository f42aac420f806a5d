"""FedUV: Son et al., "FedUV: Uniformity and Variance for Heterogeneous Federated Learning", CVPR 2024.

FedAvg on ℓ + uniformity·L_U + variance·L_V.

    L_U is the mean of exp(−D / m) over the batch's pairs of features. D is a pair's squared distance, and m
    the median of the D above zero.
    L_V is the mean over the K classes of max(0, 1/√K − s_k). s_k is the batch's standard deviation of class
    k's probability.

Both are 0 for a batch of one. The features are the head's input, where the authors add a projection.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.model import Model
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State

_TINY = 1e-12
_ROUNDING = 1e-10  # of the features' squared length: the distance that equal samples may get by rounding


def crowding(features: Tensor) -> Tensor:
    places = torch.arange(len(features), device=features.device)
    is_pair = places[:, None] < places
    distances = (features[:, None] - features).square().sum(2) * is_pair
    in_order = distances.flatten().sort().values
    zeros = (in_order <= _ROUNDING * features.detach().square().sum(1).mean()).sum()
    is_median = torch.arange(len(in_order), device=features.device) == (len(in_order) + zeros - 1) // 2
    median = (in_order * is_median).sum().clamp(min=_TINY)
    return ((-distances / median).exp() * is_pair).sum() / is_pair.sum()


def lack_of_variance(logits: Tensor) -> Tensor:
    deviations = (logits.softmax(1).var(0) + _TINY).sqrt()
    return (logits.shape[1] ** -0.5 - deviations).relu().mean()


class FedUV(FedAvg):
    """FedAvg with penalties on crowded features and on predictions that hardly vary."""

    paper = "Son et al., 2024"
    search_space = {"uniformity": {"loguniform": [0.05, 5]}, "variance": {"loguniform": [0.25, 10]}}
    uniformity: NonNegativeFloat = 0.5
    variance: NonNegativeFloat = 2.5

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        model.require_features()

    def train(self, client: Client) -> None:
        def loss(step: Step, own: State) -> Tensor:
            logits, features = step.forward()
            if len(logits) == 1:
                return step.task_loss(logits)
            penalty = self.uniformity * crowding(features) + self.variance * lack_of_variance(logits)
            return step.task_loss(logits) + penalty

        client.fit(loss=PureLoss(loss) if self.uniformity or self.variance else None)

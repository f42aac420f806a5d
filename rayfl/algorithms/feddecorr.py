"""FedDecorr: Shi et al., "Towards Understanding and Mitigating Dimensional Collapse in Heterogeneous
Federated Learning", ICLR 2023.

FedAvg with `decorrelation`·L added to the local loss. With Z a batch of B features, standardized in each
dimension, L is the mean square of the entries of ZᵀZ off its diagonal, over B. That is the scale of the
authors' code: about B times the mean squared correlation.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.model import Model
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State


def correlation_penalty(features: Tensor) -> Tensor:
    batch, width = features.shape
    if batch == 1 or width == 1:
        return features.new_zeros(())
    standard = (features - features.mean(0)) / (features.var(0) + 1e-8).sqrt()
    return (standard.T @ standard).triu(1).square().sum() * (2 / (width * (width - 1) * batch))


class FedDecorr(FedAvg):
    """FedAvg with a penalty on correlated features."""

    paper = "Shi et al., 2023"
    search_space = {"decorrelation": {"loguniform": [0.003, 0.3]}}
    decorrelation: NonNegativeFloat = 0.1

    def prepare(self, model: Model) -> None:
        model.require_features()

    def train(self, client: Client) -> None:
        def loss(step: Step, own: State) -> Tensor:
            logits, features = step.forward()
            return step.task_loss(logits) + self.decorrelation * correlation_penalty(features)

        client.fit(loss=PureLoss(loss) if self.decorrelation else None)

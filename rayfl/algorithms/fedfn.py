"""FedFN: Kim et al., "FedFN: Feature Normalization for Alleviating Data Heterogeneity Problem in Federated
Learning", 2023.

FedAvg with the logits h(f / ‖f‖), in training and in prediction. Unit features give smaller gradients, so it
needs a higher learning rate than FedAvg. The head keeps its bias, which the paper's lacks.
"""

from torch import Tensor, nn
from torch.nn.functional import normalize

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.model import Model


class UnitLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return normalize(features)


class FedFN(FedAvg):
    """FedAvg on features of unit length."""

    paper = "Kim et al., 2023"

    def prepare(self, model: Model) -> None:
        model.require_features()
        model.before_head(UnitLength())

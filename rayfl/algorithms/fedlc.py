"""FedLC: Zhang et al., "Federated Learning with Label Distribution Skew via Logits Calibration", ICML 2022.

FedAvg, with calibration·n_k^(−1/4) taken off the logit of each class k in training. n_k is the client's count
of that class, and an absent class counts 1e-8. Predictions use the plain logits.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.model import Model
from rayfl.core.penalties import with_offsets


def margins(counts: Tensor) -> Tensor:
    return counts.clamp(min=1e-8) ** -0.25


class FedLC(FedAvg):
    """FedAvg with larger margins for a client's rare classes."""

    paper = "Zhang et al., 2022"
    search_space = {"calibration": {"loguniform": [0.03, 3]}}
    calibration: NonNegativeFloat = 1.0

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)

    def train(self, client: Client) -> None:
        offsets = -self.calibration * margins(client.class_counts)
        client.fit(loss=with_offsets(offsets) if self.calibration else None)

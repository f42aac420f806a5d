"""LG-FedAvg: Liang et al., "Think Locally, Act Globally: Federated Learning with Local and Global
Representations", 2020.

Body and head train together, and only the head is averaged. A client is scored with its own body and the
global head. The authors start from a trained FedAvg model, which is `init`, and share several top layers.
"""

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.model import Model


class LGFedAvg(FedAvg):
    """A private body under a shared head."""

    paper = "Liang et al., 2020"
    private = ("body",)

    def prepare(self, model: Model) -> None:
        model.require_two_parts(self.title)

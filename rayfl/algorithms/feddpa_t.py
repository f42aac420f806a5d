"""FedDPA-T, the alternating form of FedDPA (Yang et al., NeurIPS 2024).

L starts as a fresh adapter and stays with its client. From round 2 on, a participant first trains L
through the mixed layers, at a fixed share and beside the frozen G that it has received; then it trains G
as in FedIT. Unlike in the authors' code, gradients pass through G's branch unless `detach_frozen` is set.
"""

from pydantic import Field, NonNegativeInt

from rayfl.algorithms.dual_adapter import DualAdapter
from rayfl.core.client import Client
from rayfl.core.model import Model


class FedDPAT(DualAdapter):
    """A local adapter, trained beside the shared one in every round, and mixed with it for each input."""

    paper = "Yang et al., 2024"
    search_space = {"local_share": {"uniform": [0.1, 0.9]}}
    local_share: float = Field(0.5, gt=0, le=1)
    local_epochs: NonNegativeInt | None = None  # default: train.epochs
    detach_frozen: bool = False

    def prepare(self, model: Model) -> None:
        super().prepare(model)
        self.adapted(model).mix.detaches = self.detach_frozen

    def train(self, client: Client) -> None:
        if client.round > 1 and self.local_epochs != 0:
            self.train_local(client, self.local_share, self.local_epochs)
        super().train(client)

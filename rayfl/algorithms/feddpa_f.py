"""FedDPA-F, the sequential form of FedDPA (Yang et al., NeurIPS 2024).

After FedIT's rounds, each client sets L to a copy of the final G, and fine-tunes it alone.
"""

from pydantic import NonNegativeInt

from rayfl.algorithms.dual_adapter import DualAdapter
from rayfl.core.client import Client


class FedDPAF(DualAdapter):
    """A local adapter, fine-tuned from the shared one, and mixed with it for each input."""

    paper = "Yang et al., 2024"
    local_epochs: NonNegativeInt | None = None  # default: train.epochs

    def conclude(self, client: Client) -> None:
        weights, local = client.weights, client.layout.parameters("local_adapter")
        client.load({name: weights[".shared.".join(name.rsplit(".local.", 1))] for name in local})
        self.train_local(client, 1.0, self.local_epochs)
        super().conclude(client)

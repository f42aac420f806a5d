"""Linear probing (LP): each client trains the head, starting from the federated one, on a frozen body.

The body runs in evaluation mode. Under feature shift new BatchNorm statistics alone move the
features, so `update_statistics` is off by default.
"""

from rayfl.core.client import Client
from rayfl.core.methods import Personalizer, Setup


class LinearProbe(Personalizer):
    """Trains the head alone."""

    update_statistics: bool = False

    def check(self, setup: Setup) -> None:
        setup.require_head(self.title)

    def personalize(self, client: Client) -> None:
        # None, unlike False, still updates the statistics of BatchNorm layers inside the head.
        client.fit("head", update_statistics=True if self.update_statistics else None)

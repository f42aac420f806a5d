"""Adaptation: each client trains just what the algorithm keeps private, on the frozen shared model.

That is FedPFT's prompts, FedPer's head or FedBN's normalization; where nothing is private, it is the
whole model. It is how a new client joins a finished federation, and how a long absent one catches up.
"""

from pydantic import NonNegativeInt

from rayfl.core.client import Client
from rayfl.core.methods import Personalizer


class Adapt(Personalizer):
    """Trains the algorithm's private part."""

    epochs: NonNegativeInt = 5

    def personalize(self, client: Client) -> None:
        shared = client.shared
        client.fit(*(name for name in client.layout.parameters() if name not in shared))

"""FedBABU: Oh et al., "FedBABU: Toward Enhanced Representation for Federated Image Classification", 2022.

The head keeps its random initial value in all the rounds, and only the body is trained and averaged. The
paper then fine-tunes the whole model on each client: that is `personalize: ft`.
"""

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup


class FedBABU(FedAvg):
    """FedAvg on the body, under a head that stays random."""

    paper = "Oh et al., 2022"

    def check(self, setup: Setup) -> None:
        for part in ("body", "head"):
            if not setup.layout.parameters(part):
                raise InputError(
                    f"{self.title} trains the body and not the head, but the model's {part} has no parameter "
                    "to train. Use fedavg."
                )

    def train(self, client: Client) -> None:
        client.fit("body")
        client.send_weights("body", weight=self.weight(client))

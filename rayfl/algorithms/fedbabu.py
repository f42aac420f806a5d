"""FedBABU: Oh et al., "FedBABU: Toward Enhanced Representation for Federated Image Classification", 2022.

The head keeps its random initial value in all the rounds, and only the body is trained and averaged. The
paper then fine-tunes the whole model on each client: that is `personalize: ft`.
"""

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.model import Model


class FedBABU(FedAvg):
    """FedAvg on the body, under a head that stays random."""

    paper = "Oh et al., 2022"

    def prepare(self, model: Model) -> None:
        model.require_two_parts(self.title)

    def train(self, client: Client) -> None:
        client.fit("body")
        client.send_weights("body", weight=self.weight(client))

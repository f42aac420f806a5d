"""FedRep: Collins et al., "Exploiting Shared Representations for Personalized Federated Learning", 2021.

A participant first fits its private head to the frozen global body for `head_epochs`, and then
trains the body under that head for `train.epochs`. Only the body is averaged.
"""

from pydantic import PositiveInt

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client


class FedRep(FedAvg):
    """A shared body and a private head, trained in turn."""

    paper = "Collins et al., 2021"
    private = ("head",)
    search_space = {"head_epochs": {"choice": [1, 2, 4]}}
    head_epochs: PositiveInt = 4

    def train(self, client: Client) -> None:
        client.fit("head", epochs=self.head_epochs)
        client.fit("body")

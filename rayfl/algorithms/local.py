"""Local training: the baseline with no communication.

Each client continues its own copy of the initial model in the rounds that it is sampled for, so it
does the same work as under FedAvg.
"""

from rayfl.core.client import Client
from rayfl.core.methods import Algorithm


class Local(Algorithm):
    """Each client trains alone."""

    private = ("all",)

    def train(self, client: Client) -> None:
        client.fit()

"""Centralized training: the baseline with no federation.

One model trains on the union of the clients' training sets. A round draws from that union as many
samples as its participants hold, so the number of sample passes is FedAvg's.
"""

from rayfl.core.client import Client
from rayfl.core.methods import Algorithm


class Centralized(Algorithm):
    """One model on the pooled data."""

    pools_data = True
    needs_loop = "it trains a single model"

    def train(self, client: Client) -> None:
        client.fit()

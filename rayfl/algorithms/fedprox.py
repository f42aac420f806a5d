"""FedProx: Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020.

FedAvg with (μ/2)‖w − w_global‖² added to the local loss. The reported loss leaves that term out.
"""

from pydantic import NonNegativeFloat

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.methods import common_hook
from rayfl.core.penalties import proximal


class FedProx(FedAvg):
    """FedAvg with a pull towards the round's global model."""

    paper = "Li et al., 2020"
    search_space = {"mu": {"loguniform": [0.001, 1]}}
    mu: NonNegativeFloat = 0.01

    @common_hook
    def train(self, client: Client) -> None:
        client.fit(correction=proximal(client.weights, self.mu))

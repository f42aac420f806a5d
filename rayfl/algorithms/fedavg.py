"""FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.

Each participant trains the global model on its own data, and the server takes the mean of the
results, weighted by sample count. With `server`, it steps towards that mean with an optimizer.
"""

from typing import Annotated, Literal

from rayfl.algorithms.server_optimizers import SERVER_OPTIMIZERS, ServerOptimizer
from rayfl.core.client import Client
from rayfl.core.methods import Algorithm, common_hook
from rayfl.core.server import Server


class FedAvg(Algorithm):
    """Local training, then the mean of the participants' models."""

    paper = "McMahan et al., 2017"
    weighting: Literal["samples", "uniform"] = "samples"
    server: Annotated[ServerOptimizer | None, SERVER_OPTIMIZERS.validator("sgd")] = None

    @common_hook
    def train(self, client: Client) -> None:
        client.fit()

    @common_hook
    def weight(self, client: Client) -> float:
        return client.samples if self.weighting == "samples" else 1

    def update(self, server: Server) -> None:
        if self.server is None:
            super().update(server)
        else:
            self.server.step(server)

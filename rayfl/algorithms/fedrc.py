"""FedRC: Guo et al., "FedRC: Tackling Diverse Distribution Shifts Challenge in Federated Learning by Robust
Clustering", ICML 2024.

FedEM with q_m ∝ π_m·exp(−loss_m) / P_m(y), so that the models divide concepts and not labels. Clients send
the sum of q_m for each class. P_m is the last round's total, over its sum. In round 1 it is uniform.
"""

from torch import Tensor
from torch.nn.functional import one_hot

from rayfl.algorithms.fedem import FedEM
from rayfl.core.client import Client
from rayfl.core.server import Server


class FedRC(FedEM):
    """FedEM, with models that ignore how often a label occurs."""

    paper = "Guo et al., 2024"

    def adjusted_losses(self, client: Client, losses: Tensor, y: Tensor) -> Tensor:
        return losses + client.received["labels"][y].log() if "labels" in client.received else losses

    def send_assignment(self, client: Client, q: Tensor, y: Tensor) -> None:
        client.send_sum("labels", {"sums": one_hot(y, len(client.class_counts)).T.to(q) @ q})

    def update(self, server: Server) -> None:
        super().update(server)
        sums = server.received["labels"]["sums"].clamp(min=1e-8)
        server.broadcast["labels"] = sums / sums.sum(0)

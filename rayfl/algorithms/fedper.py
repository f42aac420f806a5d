"""FedPer: Arivazhagan et al., "Federated Learning with Personalization Layers", 2019.

Body and head train together, and only the body is averaged. A client is scored with the global
body and its own head.
"""

from rayfl.algorithms.fedavg import FedAvg


class FedPer(FedAvg):
    """A shared body under a private head."""

    paper = "Arivazhagan et al., 2019"
    private = ("head",)

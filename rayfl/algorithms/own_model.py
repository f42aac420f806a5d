"""The base of the algorithms in which each client keeps a whole model of its own beside the global one."""

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client


class KeepsOwnModel(FedAvg):
    """A client is scored with the model in its state, or with the global one until it has taken part."""

    has_shared_model = True

    def localize(self, client: Client) -> None:
        client.load(client.state.get("model", {}))


OwnModel = KeepsOwnModel  # its name in release 1

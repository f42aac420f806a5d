"""Ditto: Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization", ICML 2021.

The global model w is FedAvg's, bit for bit. Each participant also trains its own model v, which starts from
the initial one, for `personal_epochs` on ℓ(v) + (pull / 2)·‖v − w‖², with the w that it has just received.
"""

from pydantic import NonNegativeFloat, PositiveInt, PrivateAttr

from rayfl.algorithms.own_model import KeepsOwnModel
from rayfl.core.client import Client
from rayfl.core.model import Model
from rayfl.core.penalties import proximal
from rayfl.core.tensors import Tensors


class Ditto(KeepsOwnModel):
    """FedAvg, and for each client a personal model that is pulled towards the global one."""

    paper = "Li et al., 2021"
    search_space = {"pull": {"loguniform": [0.03, 3]}}
    pull: NonNegativeFloat = 1.0
    personal_epochs: PositiveInt = 1
    _initial: Tensors = PrivateAttr()

    def prepare(self, model: Model) -> None:
        self._initial = model.weights

    def train(self, client: Client) -> None:
        received = client.weights
        client.fit()
        client.send_weights(weight=self.weight(client))
        client.load(client.state.get("model", self._initial))
        client.fit(correction=proximal(received, self.pull), epochs=self.personal_epochs, stream="personal")
        client.state["model"] = client.weights

"""FedPeWS-Fixed: each hidden layer is cut into one run of neurons for each client, who trains only its own.

Weights between two clients' neurons keep their initial values until the warmup ends. It does not scale
to many clients. subnetwork_warmup.py has the warmup itself.
"""

import torch
from pydantic import PositiveFloat
from torch import Tensor

from rayfl.algorithms.subnetwork_warmup import SubnetworkWarmup
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup
from rayfl.core.pure_loss import PureLoss
from rayfl.core.server import Server


class FedPeWSFixed(SubnetworkWarmup):
    """A warmup on disjoint, fixed subnetworks."""

    paper = "Tastan et al., 2025"
    search_space = {"warmup_share": {"choice": [0.1, 0.2, 0.4]}}
    shares: tuple[PositiveFloat, ...] = ()  # of each layer, by client; default: equal

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if self.shares and len(self.shares) != setup.clients:
            raise InputError(f"algorithm.shares has {len(self.shares)} numbers for {setup.clients} clients")
        for client in range(setup.clients):
            parts = self._group(client, setup.clients).split(self._neurons.sizes)
            for layer, part in zip(self._neurons.layers, parts, strict=True):
                if not part.any():
                    raise InputError(
                        f"{self.name} cannot give each of {setup.clients} clients some of the "
                        f"{layer.size} neurons of layer {layer.writers[0]}. Widen it, or use fedpews."
                    )

    def warm_up(self, client: Client) -> Tensor:
        client.state["own_neurons"] = group = self._group(client.index, client.clients)
        z = group.to(client.weights[client.layout.parameters()[0]])
        self.train_subnetwork(client, PureLoss(lambda step, own: own["z"], {"z": z}))
        return z

    def round_masks(self, server: Server) -> Tensor:
        return torch.stack([self._group(client, server.clients) for client in server.participants])

    def _group(self, client: int, clients: int) -> Tensor:
        if not self.shares:
            return self._neurons.group(client / clients, (client + 1) / clients)
        total = sum(self.shares)
        return self._neurons.group(sum(self.shares[:client]) / total, sum(self.shares[: client + 1]) / total)

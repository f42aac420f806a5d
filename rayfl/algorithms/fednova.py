"""FedNova: Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization", NeurIPS 2020.

Under FedAvg a client that takes more steps pulls harder. Here each update is divided by its length a_i:

    w ← w + (Σ p_i·a_i) · Σ p_i·(w_i − w) / a_i

a_i is the number of steps τ; with momentum ρ it is Σ_{t ≤ τ} (1 − ρᵗ) / (1 − ρ). Adam has no such length,
and is refused. Running statistics are averaged as usual.
"""

import torch

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup
from rayfl.core.server import Server


class FedNova(FedAvg):
    """FedAvg with each update divided by its number of steps."""

    paper = "Wang et al., 2020"

    def check(self, setup: Setup) -> None:
        if setup.training.optimizer != "sgd":
            raise InputError(f"{self.title} normalizes the steps of SGD: set train.optimizer to sgd")

    def train(self, client: Client) -> None:
        start = client.weights
        client.fit()
        end = client.weights
        weight = self.weight(client)
        rho = client.training.momentum
        length = max(sum((1 - rho**step) / (1 - rho) for step in range(1, client.steps + 1)), 1.0)
        update = {name: (end[name] - start[name]) / length for name in client.layout.parameters()}
        client.send_mean("update", update, weight)
        client.send_mean("steps", {"length": torch.tensor(length)}, weight)
        client.send_mean("weights", {name: end[name] for name in client.layout.buffers()}, weight)

    def update(self, server: Server) -> None:
        length = server.received["steps"]["length"]
        for name, update in server.received["update"].items():
            server.received["weights"][name] = server.weights[name] + length * update
        super().update(server)

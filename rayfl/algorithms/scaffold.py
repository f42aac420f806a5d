"""SCAFFOLD: Karimireddy et al., "Stochastic Controlled Averaging for Federated Learning", ICML 2020.

The server holds a control variate c, and each client its own c_i; all start at zero.

    local step:      y ← y − η(∇ℓ(y) − c_i + c), from y = w
    after T steps:   c_i ← c_i − c + (w − y) / (Tη)
    server:          w ← the unweighted mean of y;  c ← c + Σ (change in c_i) / N

N is the whole population. The rule for c_i holds for plain SGD, so other optimizers are refused.
"""

from typing import Literal

import torch

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup, common_hook
from rayfl.core.penalties import GradientTerm
from rayfl.core.server import Server


class Scaffold(FedAvg):
    """FedAvg with control variates that cancel each client's drift."""

    paper = "Karimireddy et al., 2020"
    weighting: Literal["samples", "uniform"] = "uniform"

    def check(self, setup: Setup) -> None:
        training = setup.training
        if training.optimizer != "sgd" or training.momentum or not training.lr:
            raise InputError(
                "scaffold needs plain SGD: set train.optimizer to sgd, train.momentum to 0, "
                "and train.lr above 0"
            )

    def start(self, server: Server) -> None:
        server.broadcast["control"] = {name: torch.zeros_like(w) for name, w in server.parameters.items()}

    @common_hook
    def train(self, client: Client) -> None:
        start, control = client.weights, client.received["control"]
        own = client.state.get("control") or {name: torch.zeros_like(c) for name, c in control.items()}
        drift = {name: control[name] - own[name] for name in control}

        client.fit(correction=GradientTerm(offset=drift))

        end, distance = client.weights, client.steps * client.training.lr
        change = {name: (start[name] - end[name]).div_(distance).sub_(control[name]) for name in control}
        client.state["control"] = {name: own[name].add_(change[name]) for name in control}
        client.send_sum("control", change)

    def update(self, server: Server) -> None:
        super().update(server)
        for name, change in server.received["control"].items():
            server.broadcast["control"][name] += change / server.clients

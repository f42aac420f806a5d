"""FedDyn: Acar et al., "Federated Learning Based on Dynamic Regularization", ICLR 2021.

Each client keeps its drift g_i, and the server their mean ḡ over all N clients. All start at zero.

    client:   minimize ℓ(θ) + (α_i / 2)·‖θ − w‖² + α_i·⟨θ, g_i⟩, from θ = w;  g_i ← g_i + θ − w
    server:   ḡ ← ḡ + Σ (θ_i − w) / N;  w ← the unweighted mean of θ_i, plus ḡ

α_i is `alpha` times the mean size of the clients over this client's size. The final model is the last mean of
the θ_i, and curves show w. The authors clip gradients to the norm 10, which is left to `train`.
"""

import torch
from pydantic import PositiveFloat

from rayfl.core.client import Client
from rayfl.core.methods import Algorithm, common_hook
from rayfl.core.penalties import GradientTerm
from rayfl.core.server import Server


class FedDyn(Algorithm):
    """A penalty that moves each client's optimum to the global one."""

    paper = "Acar et al., 2021"
    search_space = {"alpha": {"loguniform": [0.001, 0.3]}}
    alpha: PositiveFloat = 0.01

    def start(self, server: Server) -> None:
        server.state["drift"] = {name: torch.zeros_like(w) for name, w in server.parameters.items()}

    @common_hook
    def train(self, client: Client) -> None:
        start, names = client.weights, client.layout.parameters()
        drift = client.state.get("drift") or {name: torch.zeros_like(start[name]) for name in names}
        alpha = self.alpha * client.mean_samples / client.samples
        client.fit(correction=GradientTerm(alpha, start, {name: alpha * drift[name] for name in names}))
        end = client.weights
        client.state["drift"] = {name: drift[name] + end[name] - start[name] for name in names}

    @common_hook
    def weight(self, client: Client) -> float:
        return 1

    def update(self, server: Server) -> None:
        mean, drift = server.received["weights"], server.state["drift"]
        for name, old in server.parameters.items():
            drift[name] = drift[name] + (mean[name] - old) * (len(server.participants) / server.clients)
        server.weights = mean | {name: mean[name] + drift[name] for name in drift}

    def conclude_server(self, server: Server) -> None:
        server.weights |= {name: server.weights[name] - own for name, own in server.state["drift"].items()}

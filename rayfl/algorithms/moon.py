"""MOON: Li et al., "Model-Contrastive Federated Learning", CVPR 2021.

A client draws its features z towards the global model's z_g, and away from its own previous model's z_p:

    ℓ + μ · mean −log[ e^{cos(z, z_g)/T} / (e^{cos(z, z_g)/T} + e^{cos(z, z_p)/T}) ]

z is the head's input, where the paper adds a projection. The two other models run in evaluation mode, and a
client that has no previous model trains on ℓ alone.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.model import Model
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State


def model_contrast(own: Tensor, near: Tensor, far: Tensor, temperature: float) -> Tensor:
    return softplus((cosine_similarity(own, far) - cosine_similarity(own, near)) / temperature).mean()


class Moon(FedAvg):
    """FedAvg with a contrastive loss between the global model and the client's previous one."""

    paper = "Li et al., 2021"
    search_space = {"mu": {"loguniform": [0.1, 10]}}
    mu: NonNegativeFloat = 5.0
    temperature: PositiveFloat = 0.5

    def prepare(self, model: Model) -> None:
        model.require_features()

    def train(self, client: Client) -> None:
        def loss(step: Step, own: State) -> Tensor:
            with torch.no_grad():
                near, far = (
                    step.forward(weights=own[key], train=False).features for key in ("start", "previous")
                )
            logits, features = step.forward()
            return step.task_loss(logits) + self.mu * model_contrast(features, near, far, self.temperature)

        models = {"start": client.weights, "previous": client.state.get("previous")}
        client.fit(loss=PureLoss(loss, models) if models["previous"] and self.mu else None)
        client.state["previous"] = client.weights

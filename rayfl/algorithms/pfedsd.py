"""pFedSD: Jin et al., "Personalized Edge Intelligence via Federated Self-Knowledge Distillation", 2023.

A participant trains the global model with its own previous result as a teacher:

    ℓ + distillation·T²·KL(softmax(teacher / T) ‖ softmax(student / T))

The teacher runs in evaluation mode, and a client that has none trains on ℓ alone. A client is scored with its
latest result.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from rayfl.algorithms.own_model import KeepsOwnModel
from rayfl.core.client import Client, Step
from rayfl.core.model import Model
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State


class PFedSD(KeepsOwnModel):
    """FedAvg, in which each client distils its previous model into its next."""

    paper = "Jin et al., 2023"
    search_space = {"distillation": {"loguniform": [0.1, 3]}, "temperature": {"choice": [1, 3]}}
    distillation: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 1.0

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)

    def train(self, client: Client) -> None:
        teacher, temperature = client.state.get("model"), self.temperature

        def loss(step: Step, own: State) -> Tensor:
            with torch.no_grad():
                taught = step.forward(weights=own["teacher"], train=False).logits
            logits = step.forward().logits
            learnt, target = ((one / temperature).log_softmax(1) for one in (logits, taught))
            divergence = (target.exp() * (target - learnt)).sum() / len(target)
            return step.task_loss(logits) + self.distillation * temperature**2 * divergence

        client.fit(loss=PureLoss(loss, {"teacher": teacher}) if teacher and self.distillation else None)
        client.state["model"] = client.weights

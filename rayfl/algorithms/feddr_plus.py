"""FedDr+: Kim et al., "FedDr+: Stabilizing Dot-regression with Global Feature Distillation for Federated
Learning", TMLR 2025.

The head is a fixed simplex of unit vectors v_k, which are as far apart as can be. The body trains on

    alignment·½(cos(f, v_y) − 1)² + (1 − alignment)·MSE(f, f_g),

where f_g is the feature under the round's global body, in evaluation mode.
"""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss, normalize

from rayfl.algorithms.fixed_directions import FixedDirections
from rayfl.core.client import Client, Loss, Step
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State


class FedDrPlus(FixedDirections):
    """Features aligned to a fixed simplex, and kept near the global model's."""

    paper = "Kim et al., 2025"
    search_space = {"alignment": {"uniform": [0.5, 1]}}
    alignment: float = Field(0.9, gt=0, le=1)

    def directions(self, orthonormal: Tensor) -> Tensor:
        return normalize(orthonormal - orthonormal.mean(0))

    def loss(self, client: Client) -> Loss:
        def loss(step: Step, own: State) -> Tensor:
            cosines, features = step.forward()
            with torch.no_grad():
                taught = step.forward(weights=own["global"], train=False).features
            is_true = step.y[:, None] == torch.arange(cosines.shape[1], device=cosines.device)
            regression = ((cosines * is_true).sum(1) - 1).square().mean() / 2
            return self.alignment * regression + (1 - self.alignment) * mse_loss(features, taught)

        return PureLoss(loss, {"global": client.weights})

"""LSS fine-tuning: Chen et al., "Local Superior Soups", NeurIPS 2024. It grows a simplex of models.

    u₀:  from θ_G, `epochs` on  ℓ(u₀) + affinity·‖u₀ − θ_G‖²
    uᵥ:  from the mean of u₀ … uᵥ₋₁, which stay fixed, on
         ℓ(Σ αⱼuⱼ) + affinity·‖uᵥ − θ_G‖² − diversity·Vol²(u₀ … uᵥ),   α ~ Dirichlet(1, …, 1)

The result is the mean of the vertices, which share their BatchNorm statistics. Unlike the authors' code,
this averages the draws of α, steps on every batch, and gives each new vertex at least one epoch.
"""

import math
from functools import partial

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from rayfl.core.client import Client, Step
from rayfl.core.penalties import proximal
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State, Tensors, as_vector, from_vector, in_float64
from rayfl.personalize.ft import FineTune


def squared_volume(vertices: Tensor) -> Tensor:
    """Of the simplex whose vertices are the rows, from the Gram determinant of its edges."""
    edges = in_float64(vertices[1:] - vertices[0])
    return torch.linalg.det(edges @ edges.T).abs() / math.factorial(len(edges)) ** 2


class LssFineTune(FineTune):
    """Averages the vertices of a simplex of fine-tuned models."""

    paper = "Chen et al., 2024"
    vertices: NonNegativeInt = 2  # after the first
    affinity: NonNegativeFloat = 1e-3
    diversity: NonNegativeFloat = 1e-3
    draws: PositiveInt = 2  # of α, for each batch

    def personalize(self, client: Client) -> None:
        names = client.layout.parameters()

        def parameters(weights: Tensors) -> Tensors:
            return {name: weights[name] for name in names}

        def loss(step: Step, own: State) -> Tensor:
            live = parameters(step.weights)
            vertices = torch.cat([own["fixed"], as_vector(live)[None]])
            points = own["drawn"].to(vertices) @ vertices
            fits = [step.task_loss(step.forward(weights=from_vector(p, live)).logits) for p in points]
            mean = torch.stack(fits).mean()
            volume = squared_volume(vertices).float().to(vertices.device)
            return mean - self.diversity * volume

        def draw() -> Tensor:
            alphas = torch.empty(self.draws, len(fixed) + 1).exponential_(generator=random)
            return alphas / alphas.sum(1, keepdim=True)

        start = parameters(client.weights)
        random = client.generator("simplex")
        pull = proximal(start, 2 * self.affinity)
        fit = partial(client.fit, correction=pull, update_statistics=self.update_statistics)
        fit()
        if not self.epochs:
            return
        fixed = as_vector(parameters(client.weights))[None]
        for _ in range(self.vertices):
            fit(loss=PureLoss(loss, {"fixed": fixed}, draw), epochs=max(1, self.epochs // 8))
            fixed = torch.cat([fixed, as_vector(parameters(client.weights))[None]])
            client.load(from_vector(fixed.mean(0), start))

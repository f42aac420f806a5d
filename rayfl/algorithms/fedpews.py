"""FedPeWS with learned masks. subnetwork_warmup.py has the warmup itself.

A client keeps a score s for each hidden neuron, and draws z ~ Bernoulli(θ), θ = σ(s), afresh for each use.
On every batch it first steps the scores, with the weights frozen, and then the weights:

    s ← s − mask_lr·∇ₛ[ℓ(x ⊙ z) − diversity·‖θ − θ₋ᵢ‖²]

The gradient passes straight through the draw. rayfl's choices: scores start at 0, and θ₋ᵢ is the mean of
the latest θ of the other clients that have reported. `mask_threshold` and `sparsity` are not in the paper.
"""

from functools import partial
from typing import Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor

from rayfl.algorithms.subnetwork_warmup import SubnetworkWarmup
from rayfl.core.client import Client, Step
from rayfl.core.errors import InputError
from rayfl.core.pure_loss import PureLoss
from rayfl.core.server import Server
from rayfl.core.tensors import State


class FedPeWS(SubnetworkWarmup):
    """A warmup in which each client learns which subnetwork to train."""

    paper = "Tastan et al., 2025"
    search_space = {"warmup_share": {"choice": [0.1, 0.2, 0.4]}, "diversity": {"loguniform": [0.1, 10]}}
    diversity: NonNegativeFloat = 5.0
    mask_lr: NonNegativeFloat = 0.1
    mask_threshold: float | None = Field(None, ge=0, le=1)  # keep θ ≥ this, in place of a draw
    sparsity: float | None = Field(None, ge=0, lt=1)  # drop exactly this share of each layer

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if self.mask_threshold is not None and self.sparsity is not None:
            raise InputError("mask_threshold and sparsity are two rules for the same mask; keep one")
        return self

    def start(self, server: Server) -> None:
        super().start(server)
        if self.warmup(server.rounds):
            server.broadcast["reports"] = {
                "sum": torch.zeros(sum(self._neurons.sizes)),
                "count": torch.tensor(0),
            }

    def warm_up(self, client: Client) -> Tensor:
        reports, random = client.received["reports"], client.generator("masks")
        has_reported = "scores" in client.state
        scores = client.state.get("scores", torch.zeros_like(reports["sum"]))
        reported = scores.sigmoid() if has_reported else torch.zeros_like(scores)  # its own part of the sum
        count = int(reports["count"]) - int(has_reported)
        others = (reports["sum"] - reported) / count if count else torch.full_like(scores, 0.5)

        own = {"scores": scores, "others": others}
        if type(self).draw is FedPeWS.draw:
            choice = PureLoss(self._choose, own, partial(torch.rand, 2, len(scores), generator=random))
        else:  # a subclass's rule expects the generator
            choice = PureLoss(self._choose, own | {"drawn": (random, random)})
        self.train_subnetwork(client, choice)
        scores = choice.own["scores"]
        z = self.draw(scores, random)
        client.state |= {"scores": scores, "own_neurons": scores >= 0}
        is_new = torch.tensor(0 if has_reported else 1)
        client.send_sum("reports", {"sum": scores.sigmoid() - reported, "count": is_new})
        client.send_each("mask", {"bits": torch.from_numpy(np.packbits(z.bool().cpu().numpy()))})
        return z

    def _choose(self, step: Step, own: State) -> Tensor:
        """Step the scores, and draw the neurons for the weights' step."""
        scores, (first, second) = step.variable(own["scores"]), own["drawn"]
        frozen = {name: w.detach() for name, w in step.weights.items()}
        # With the running statistics as stand-ins, this pass leaves them alone.
        logits = step.forward(weights=frozen | self.masked(frozen, self.draw(scores, first))).logits
        loss = step.task_loss(logits) - self.diversity * (scores.sigmoid() - own["others"]).square().sum()
        own["scores"] = scores.detach() - self.mask_lr * step.gradient(loss, [scores])[0]
        return self.draw(own["scores"], second)

    def draw(self, scores: Tensor, random: torch.Generator | Tensor) -> Tensor:
        """Exactly 0 or 1 for each neuron, with θ's gradient. `random` may be its uniform numbers."""
        theta = scores.sigmoid()
        uniform = (
            random if isinstance(random, Tensor) else torch.rand(len(scores), generator=random).to(scores)
        )
        if self.mask_threshold is not None:
            kept = (theta >= self.mask_threshold) | self._highest(scores, share=0)
        elif self.sparsity is not None:
            kept = self._highest(scores - (-uniform.log()).log(), share=1 - self.sparsity)  # Gumbel noise
        else:
            kept = uniform < theta
        return kept + (theta - theta.detach())

    def _highest(self, scores: Tensor, share: float) -> Tensor:
        """Marks the `share` of each layer's neurons that score highest, and at least one in each layer."""
        layers = scores.detach().split(self._neurons.sizes)
        ranks = (layer.argsort(descending=True, stable=True).argsort() for layer in layers)
        return torch.cat([rank < max(1, round(share * len(rank))) for rank in ranks])

    def update(self, server: Server) -> None:
        super().update(server)
        if server.round < self.warmup(server.rounds):
            for name, change in server.received["reports"].items():
                server.broadcast["reports"][name] += change
        else:
            server.broadcast.pop("reports", None)

    def round_masks(self, server: Server) -> Tensor:
        packed = np.stack([upload["bits"].numpy() for upload in server.collected["mask"].values()])
        return torch.from_numpy(np.unpackbits(packed, axis=1, count=sum(self._neurons.sizes))).bool()

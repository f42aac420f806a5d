"""Losses and gradient corrections that several methods share."""

from dataclasses import dataclass

from torch import Tensor

from rayfl.core.client import Client, Correction, Loss
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import Tensors

_ABSENT = -1e4  # in place of log 0


@dataclass(frozen=True)
class GradientTerm:
    """The correction scale·(w − anchor) + offset, for each parameter w.

    It is data and not code, so an engine can apply it inside its own loop.
    """

    scale: float = 0.0
    anchor: Tensors | None = None
    offset: Tensors | None = None

    def __call__(self, name: str, weight: Tensor) -> Tensor:
        if self.offset is not None and not self.scale:
            return self.offset[name]
        pull = (weight if self.anchor is None else weight - self.anchor[name]) * self.scale
        return pull if self.offset is None else pull + self.offset[name]


def proximal(anchor: Tensors, mu: float) -> Correction | None:
    """The gradient of (μ/2)‖w − anchor‖². There is none for μ = 0, which leaves the fit as it was."""
    return GradientTerm(mu, anchor) if mu else None


def log_counts(client: Client) -> Tensor:
    """Added to the logits in training, they keep a client's label mix out of the model."""
    return client.class_counts.log().clamp(min=_ABSENT)


def balanced_softmax(client: Client) -> Loss:
    return with_offsets(log_counts(client))


def with_offsets(offsets: Tensor) -> Loss:
    """The task's loss, on the logits plus a number for each class."""
    own = {"offsets": offsets}
    return PureLoss(lambda step, own: step.task_loss(step.forward().logits + own["offsets"]), own)

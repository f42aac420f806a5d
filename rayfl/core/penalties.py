"""Losses and gradient corrections that several methods share."""

from torch import Tensor

from rayfl.core.client import Client, Correction, Loss
from rayfl.core.tensors import Tensors

_ABSENT = -1e4  # in place of log 0


def proximal(anchor: Tensors, mu: float) -> Correction | None:
    """The gradient of (μ/2)‖w − anchor‖². There is none for μ = 0, which leaves the fit as it was."""
    return (lambda name, weight: (weight - anchor[name]).mul_(mu)) if mu else None


def log_counts(client: Client) -> Tensor:
    """Added to the logits in training, they keep a client's label mix out of the model."""
    return client.class_counts.log().clamp(min=_ABSENT)


def balanced_softmax(client: Client) -> Loss:
    offsets = log_counts(client)
    return lambda step: step.task_loss(step.forward().logits + offsets)

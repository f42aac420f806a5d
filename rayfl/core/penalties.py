"""Gradient corrections that several methods share."""

from rayfl.core.client import Correction
from rayfl.core.tensors import Tensors


def proximal(anchor: Tensors, mu: float) -> Correction | None:
    """The gradient of (μ/2)‖w − anchor‖². There is none for μ = 0, which leaves the fit as it was."""
    return (lambda name, weight: (weight - anchor[name]).mul_(mu)) if mu else None

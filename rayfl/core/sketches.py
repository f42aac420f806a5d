"""A few numbers that stand for a set of tensors, and that rounding hardly moves.

A hash would not do for a model's initial tensors: another processor draws the same random weights with other
last bits, and a run may be resumed there.
"""

import math

import numpy as np
import torch
from torch.nn import functional

from rayfl.core.randomness import generator
from rayfl.core.tensors import Tensors

_WIDTH = 4099  # a prime, so that the rows of no usual layer line up with it
_TOLERANCE = 1e-4


def sketch(tensors: Tensors) -> list[float]:
    """Random projections of each tensor's direction and length, added up. A small tensor counts in full."""
    directions = generator("sketch").uniform(-1, 1, (3, _WIDTH))
    total = np.zeros(len(directions))
    for name, tensor in tensors.items():
        dense = tensor.detach().cpu()
        dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
        values = (torch.view_as_real(dense) if dense.is_complex() else dense).double().flatten()
        values = values.nan_to_num(0.5, 1, -1)
        length = float(values.norm()) or 1.0
        folded = functional.pad(values, (0, -len(values) % _WIDTH)).view(-1, _WIDTH).sum(0).numpy()
        factors = generator("sketch", name, *tensor.shape).uniform(1, 2, (3, len(directions)))
        total += factors[0] * (directions @ folded) / length + factors[1] * math.log(length) + factors[2]
    return total.tolist()


def are_alike(one: list[float], other: list[float]) -> bool:
    return bool(np.allclose(one, other, rtol=0, atol=_TOLERANCE))

"""A convolution on a map that is smaller than its kernel, as a Linear layer on the whole map.

The last stages of a ResNet see maps of 2x2 or 1x1 pixels, where most of a 3x3 kernel meets only padding. If
output pixel q reads input pixel p through the kernel's tap t(q, p), then

    y[q] = Σₚ W[t(q, p)]·x[p]

is one matrix product, with no work on the padding.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from rayfl.engine.cohort.product import matmul


def map_is_small(layer: nn.Conv2d, x: Tensor) -> bool:
    """Whether the map is smaller than the kernel, and the matrix at most twice as large as the kernel."""
    size = layer.kernel_size[0] * layer.kernel_size[1]
    if layer.groups > 1 or isinstance(layer.padding, str) or x.shape[3] * x.shape[4] >= size:
        return False
    return len(_taps(_geometry(layer, x), x.device)[0]) <= 2 * size


def as_linear(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` and `weight` have a leading client dimension. `bias` holds the clients' biases end to end."""
    taps, reads, shape = _taps(_geometry(layer, x), x.device)
    matrix = weight.movedim(2, -1).flatten(2, 3).index_select(2, taps)  # (clients, outputs, q x p, inputs)
    if reads is not None:
        matrix = matrix * reads
    pixels = x.movedim(2, -1).flatten(2)
    out = matmul(pixels, matrix.view(len(x), -1, pixels.shape[2])).unflatten(2, (-1, *shape))
    return out if bias is None else out + bias.view(len(x), 1, -1, 1, 1)


def _geometry(layer: nn.Conv2d, x: Tensor) -> tuple[tuple[Any, ...], ...]:
    return tuple(
        zip(x.shape[3:], layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True)
    )


@cache
def _taps(
    geometry: tuple[tuple[int, ...], ...], device: torch.device
) -> tuple[Tensor, Tensor | None, list[int]]:
    """Three things: the tap t(q, p) of each pair of pixels, whether q reads p at all, and the output's shape.

    The second is None if every q reads every p.
    """
    axes = []
    for length, kernel, stride, padding, dilation in geometry:
        firsts = torch.arange(-padding, length + padding - dilation * (kernel - 1), stride)
        offsets = torch.arange(length) - firsts[:, None]
        is_tap = (offsets % dilation == 0) & (offsets >= 0) & (offsets < dilation * kernel)
        axes.append((offsets // dilation, is_tap))
    (rows, in_rows), (columns, in_columns) = axes
    reads = (in_rows[:, None, :, None] & in_columns[:, None]).flatten()
    taps = (rows[:, None, :, None] * geometry[1][1] + columns[:, None]).flatten() * reads
    return taps.to(device), None if reads.all() else reads[:, None].to(device), [len(rows), len(columns)]

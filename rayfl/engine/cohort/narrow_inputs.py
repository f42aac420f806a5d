"""The gradient of a convolution's input, where that has few channels.

The CPU's own kernel fills its vectors with channels, so with six it is slow. The gradient

    dx[c, i + u, j + v] = Σ W[o, c, u, v]·g[o, i, j],   over o, u and v,

is taken here with the batch as the last axis. A shift by u is then an offset into whole rows, so each row of
the kernel is one matrix product that adds in place, and the shifts by v are a few long sums.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

_FEW_CHANNELS = 10


def input_is_narrow(layer: nn.Conv2d, x: Tensor) -> bool:
    is_plain = (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
    is_slow = x.is_cpu and layer.in_channels <= _FEW_CHANNELS and min(layer.kernel_size) > 1
    is_wanted = x.requires_grad and not torch.is_autocast_enabled("cpu")
    return is_plain and is_slow and is_wanted and not isinstance(layer.padding, str)


def convolved(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None, clients: int) -> Tensor:
    """The clients are groups of channels in all three."""
    out = torch.conv2d(x.detach(), weight, bias, 1, cast(Any, layer.padding), 1, clients)
    return _InputGradient.apply(out, x, weight.detach().unflatten(0, (clients, -1)), layer.padding)


class _InputGradient(torch.autograd.Function):
    """Passes `out` on, and supplies the gradient of the `x` that it was computed from."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor, padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.padding = padding
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        [weight], (top, left) = ctx.saved_tensors, ctx.padding
        (clients, outputs, inputs, tall, wide), (batch, _, rows, columns) = weight.shape, gradient.shape
        height, width, row = rows + tall - 1, columns + wide - 1, columns * batch
        g = _transposed(gradient.permute(2, 3, 0, 1).reshape(rows * row, -1)).view(clients, outputs, -1)

        by_shift = g.new_zeros(clients, inputs * wide, height * row)
        for u, kernel_row in enumerate(weight.permute(3, 0, 2, 4, 1).flatten(2, 3).contiguous()):
            by_shift[:, :, u * row : (u + rows) * row].baddbmm_(kernel_row, g)
        padded = g.new_zeros(clients * inputs, height, width, batch)
        for v, part in enumerate(by_shift.view(-1, wide, height, columns, batch).unbind(1)):
            padded[:, :, v : v + columns] += part

        dx = _transposed(padded.flatten(1)).view(height, width, batch, -1)
        dx = dx[top : height - top, left : width - left].permute(2, 0, 1, 3).contiguous()
        return gradient, dx.permute(0, 3, 1, 2), None, None


def _transposed(matrix: Tensor) -> Tensor:
    """PyTorch has a quick copy for this alone, and not for a general permutation."""
    return matrix.T.contiguous()

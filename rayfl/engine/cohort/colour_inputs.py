"""Gives a convolution of colour images a fourth channel, of zeros in both the input and the weight.

    Σ W[o, c]·x[c]  over c < 3   =   Σ W[o, c]·x[c]  over c < 4.

With AVX2, the CPU's library takes the weight's gradient for groups of exactly three channels by a general
routine, which costs several times as much as the quick kernel that it has for four. With AVX-512 it has a
quick kernel for three as well, and the fourth channel would only add work.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

PAYS_ON_THIS_CPU = torch.backends.cpu.get_cpu_capability() == "AVX2"


def input_is_colour(layer: nn.Conv2d, x: Tensor, weight: Tensor) -> bool:
    """Whether the layer would take the slow routine, and has so few filters that a fourth channel pays."""
    are_groups_of_three = len(x) > 1 and (layer.in_channels, layer.groups) == (3, 1)
    is_slow = PAYS_ON_THIS_CPU and x.is_cpu and are_groups_of_three and weight.requires_grad
    return is_slow and layer.out_channels <= 2 * layer.kernel_size[0] * layer.kernel_size[1]


def with_fourth_channel(stack: Tensor) -> Tensor:
    """`stack` has the shape (clients, samples or filters, channels, rows, columns)."""
    return functional.pad(stack, (0, 0, 0, 0, 0, 1))

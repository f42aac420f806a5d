"""Hands an activation function the gradient of its image in the image's own layout.

Its backward pass is dx = f′(x)·g, value by value. After flattening or a global average, g is channels-first
while x is channels-last, and a loop over both is not vectorized. Copying g first is several times quicker.
"""

from torch import Tensor

from rayfl.engine.cohort.layers import as_channels, as_clients


def with_gradient_in_same_layout(x: Tensor) -> Tensor:
    if x.dim() == 5 and x.requires_grad and x.stride(2) == 1:
        x.register_hook(lambda gradient: as_clients(as_channels(gradient), len(gradient)))
    return x

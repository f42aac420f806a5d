"""Each client's rows times its own matrix: y = x·Wᵀ, with the gradients dx = G·W and dW = Gᵀ·x.

Autograd's own rule for `bmm` gives dW transposed, or else takes dx from two transposed factors. For a small
batch, either costs several times as much as all three products written out.
"""

from typing import Any

import torch
from torch import Tensor


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """(clients, rows, inputs) by (clients, outputs, inputs)."""
    if is_shared(weight):  # one large product
        return x @ weight[0].T
    return _Product.apply(x, weight) if weight.requires_grad else torch.bmm(x, weight.mT)


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As a Linear layer, on (clients, ..., inputs)."""
    out = matmul(x.reshape(len(x), -1, x.shape[-1]), weight)
    return (out if bias is None else out + bias.unsqueeze(1)).view(*x.shape[:-1], -1)


def is_shared(stack: Tensor) -> bool:
    """Whether all the clients have one tensor, and none needs a gradient for it."""
    return stack.stride(0) == 0 and not stack.requires_grad


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.bmm(x, weight.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = (tensor.to(gradient.dtype) for tensor in ctx.saved_tensors)  # as autocast did
        gradient = gradient.contiguous()
        return torch.bmm(gradient, weight) if ctx.needs_input_grad[0] else None, torch.bmm(gradient.mT, x)

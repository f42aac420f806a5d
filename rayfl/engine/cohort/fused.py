"""A Linear layer whose SGD step is fused into the product that would give its gradient.

With inputs X and output gradients G, the weight's gradient is GᵀX, and a step with weight decay λ is

    W ← (1 − ηλ)·W − η·GᵀX.

That is one `baddbmm_`: the gradient, as large as the weight, is never written or read. For small
batches that traffic is most of a step's cost.
"""

import torch
from torch import Tensor

from rayfl.core.training import Training
from rayfl.engine.cohort.layers import matmul


def can_fuse(training: Training) -> bool:
    return training.optimizer == "sgd" and not training.momentum


class FusedLinear:
    def __init__(self, stack: Tensor, training: Training) -> None:
        """`stack` is (clients, outputs, inputs), and is updated in place."""
        self._stack = stack
        self._training = training

    def __call__(self, x: Tensor) -> Tensor:
        self._input = x.detach()
        self.output = matmul(x, self._stack[: len(x)]).requires_grad_()
        return self.output

    @torch.no_grad()
    def step(self, gradient: Tensor) -> None:
        """`gradient` is that of `output`."""
        lr, decay = self._training.lr, self._training.weight_decay
        self._stack[: len(gradient)].baddbmm_(
            gradient.transpose(1, 2), self._input, beta=1 - lr * decay, alpha=-lr
        )

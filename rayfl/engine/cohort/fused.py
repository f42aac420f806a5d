"""A Linear layer whose SGD step is fused into the product that would give its gradient.

With inputs X and output gradients G, the weight's gradient is GᵀX, and a step with weight decay λ is

    W ← (1 − ηλ)·W − η·GᵀX.

That is one `baddbmm_`: the gradient, as large as the weight, is never written or read. For small
batches that traffic is most of a step's cost. With momentum ρ it is the velocity that takes the product:

    V ← ρ·V + GᵀX + λ·W,      W ← W − η·V.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from rayfl.core.training import Training
from rayfl.core.uploads import Stack
from rayfl.engine.cohort.product import matmul
from rayfl.engine.held_weights import PlainStack


class SelfTrainingLinear(ABC):
    """The product with a Linear layer's weight, which takes its own steps from its output's gradient."""

    input: Tensor
    output: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        self.input = x.detach()
        self.output = self.product(x).requires_grad_()
        return self.output

    @abstractmethod
    def product(self, x: Tensor) -> Tensor:
        """`x` is (clients, rows, inputs), for the first few clients."""

    @abstractmethod
    def step(self, gradient: Tensor) -> None:
        """`gradient` is that of `output`."""

    @property
    @abstractmethod
    def stack(self) -> Stack:
        """The clients' weights."""


class FusedLinear(SelfTrainingLinear):
    def __init__(self, starts: list[Tensor], training: Training) -> None:
        self._stack = torch.stack(starts)
        self._velocity = torch.zeros_like(self._stack) if training.momentum else None
        self._training = training

    def product(self, x: Tensor) -> Tensor:
        return matmul(x, self._stack[: len(x)])

    def step(self, gradient: Tensor) -> None:
        lr, decay = self._training.lr, self._training.weight_decay
        weight = self._stack[: len(gradient)]
        if self._velocity is None:
            weight.baddbmm_(gradient.mT, self.input, beta=1 - lr * decay, alpha=-lr)
            return
        velocity = self._velocity[: len(gradient)]
        velocity.baddbmm_(gradient.mT, self.input, beta=self._training.momentum)
        if decay:
            velocity.add_(weight, alpha=decay)
        weight.add_(velocity, alpha=-lr)

    @property
    def stack(self) -> Stack:
        return PlainStack(self._stack)

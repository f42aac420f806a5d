"""A Linear layer that never forms its clients' weights, if they start from one weight and see few samples.

Step s has the gradient GₛᵀXₛ, from its inputs X and output gradients G. SGD, with any momentum and
weight decay, only ever adds multiples of these and of the start W₀, so exactly

    W = c₀·W₀ + Σₛ cₛ·GₛᵀXₛ,        x·Wᵀ = c₀·x·W₀ᵀ + Σₛ cₛ·(x·Xₛᵀ)·Gₛ.

The first term is one large product for the whole cohort, and the rest is small while the history is.
The optimizer's rule is applied to the coefficients c, which all clients share. The cohort's weighted sum
of weights has the same form, so it too is one large product.
"""

import numpy as np
import torch
from torch import Tensor

from rayfl.core.training import Training
from rayfl.core.uploads import Stack
from rayfl.data.dataset import Array
from rayfl.engine.cohort.fused import SelfTrainingLinear


def history_is_smaller(weight: Tensor, rows: int, training: Training) -> bool:
    """Whether a history of `rows` samples is no larger than the weight and any velocity that it replaces."""
    return rows * sum(weight.shape) <= weight.numel() * (2 if training.momentum else 1)


class HistoryLinear(SelfTrainingLinear):
    def __init__(self, start: Tensor, clients: int, rows: int, training: Training) -> None:
        """`rows` is the sum of the steps' padded batch sizes."""
        self._start = start
        self._training = training
        self._inputs = start.new_empty(clients, rows, start.shape[1])
        self._gradients = start.new_empty(clients, rows, start.shape[0])
        self._velocity = np.zeros(1 + rows)
        # c₀, and then a coefficient for each row so far. A client that has finished keeps its last ones.
        self._coefficients = [np.ones(1)] * clients

    def product(self, x: Tensor) -> Tensor:
        coefficients = self._coefficients[0]
        rows = len(coefficients) - 1
        out = x @ self._start.T
        if not rows:
            return out
        overlaps = torch.bmm(x, self._inputs[: len(x), :rows].mT) * x.new_tensor(coefficients[1:])
        return torch.baddbmm(out, overlaps, self._gradients[: len(x), :rows], beta=coefficients[0])

    def step(self, gradient: Tensor) -> None:
        training = self._training
        old = self._coefficients[0]
        clients, width = gradient.shape[:2]
        rows = slice(len(old) - 1, len(old) - 1 + width)
        self._inputs[:clients, rows] = self.input
        self._gradients[:clients, rows] = gradient

        velocity = self._velocity[: len(old) + width]
        velocity *= training.momentum
        velocity += np.concatenate([training.weight_decay * old, np.ones(width)])
        new = np.concatenate([old, np.zeros(width)]) - training.lr * velocity
        self._coefficients[:clients] = [new] * clients

    @property
    def stack(self) -> Stack:
        return self

    @property
    def like(self) -> Tensor:
        return self._start

    def member(self, position: int) -> Tensor:
        rows = position, slice(len(self._coefficients[position]) - 1)
        return self._formed(self._coefficients[position], self._inputs[rows], self._gradients[rows])

    def weighted_sum(self, factors: dict[int, float]) -> Tensor:
        clients, length = self._inputs.shape[:2]
        scaled = {client: factor * self._coefficients[client] for client, factor in sorted(factors.items())}
        rows = np.concatenate([client * length + np.arange(len(c) - 1) for client, c in scaled.items()])
        inputs, gradients = self._inputs.flatten(0, 1), self._gradients.flatten(0, 1)
        if len(rows) < clients * length:
            chosen = torch.from_numpy(rows).to(inputs.device)
            inputs, gradients = inputs.index_select(0, chosen), gradients.index_select(0, chosen)
        first = sum(c[:1] for c in scaled.values())
        return self._formed(np.concatenate([first, *(c[1:] for c in scaled.values())]), inputs, gradients)

    def _formed(self, coefficients: Array, inputs: Tensor, gradients: Tensor) -> Tensor:
        scaled = gradients * self._start.new_tensor(coefficients[1:, None])
        return torch.addmm(self._start, scaled.T, inputs, beta=coefficients[0])

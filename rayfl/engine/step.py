"""The `Step` that a custom loss receives. It turns the loss's calls into requests to its engine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayfl.core.client import Output, Step
from rayfl.core.tensors import Tensors
from rayfl.models.network import Network


class Forward(NamedTuple):
    x: Tensor
    weights: Tensors
    train: bool
    tracked: bool  # whether gradients were enabled when the loss called `forward`
    is_batch: bool = False  # whether `x` is the step's own

    @property
    def predicts(self) -> bool:
        """Whether it counts for the training accuracy. Of several such passes in a step, the last does."""
        return self.is_batch and self.train and self.tracked


class Gradient(NamedTuple):
    loss: Tensor
    tensors: Sequence[Tensor]


Request = Forward | Gradient


class RequestingStep(Step):
    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        network: Network,
        weights: Callable[[], Tensors],
        ask: Callable[[Request], Any],
    ) -> None:
        self.x, self.y = x, y
        self._network = network
        self._weights = weights
        self._ask = ask

    @property
    def weights(self) -> Tensors:
        return self._weights()

    def forward(
        self, x: Tensor | None = None, *, weights: Tensors | None = None, train: bool = True
    ) -> Output:
        x = self.x if x is None else x
        return self._forward(x, weights or {}, train, is_batch=x is self.x)

    def _forward(self, x: Tensor, weights: Tensors, train: bool, is_batch: bool) -> Output:
        if weights and (unknown := weights.keys() - self._network.layout.roles.keys()):
            raise KeyError(f"the model has no tensor {min(unknown)!r}")
        return self._ask(Forward(x, weights, train, torch.is_grad_enabled(), is_batch))

    def task_loss(self, logits: Tensor, y: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
        losses = self._network.losses(logits, self.y if y is None else y)
        return (losses if factors is None else losses * factors).mean()

    def gradient(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._ask(Gradient(loss, tensors))

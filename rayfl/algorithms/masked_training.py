"""A client and a step as the base of a FedPeWS warmup sees them: all its training is that of a subnetwork."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rayfl.core.client import Client, Loss, Output, Step
from rayfl.core.errors import InputError
from rayfl.core.tensors import Tensors


class MaskedClient:
    """`confine` makes each fit's loss from the one that the base gave, if any."""

    def __init__(self, client: Client, confine: Callable[[Loss | None], Loss], mask: Tensors) -> None:
        self._client, self._confine, self._mask = client, confine, mask

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def fit(
        self, *groups: str, loss: Loss | None = None, mask: Tensors | None = None, **options: Any
    ) -> float:
        if mask is not None:
            raise InputError("algorithm.base trains with its own mask, which a warmup cannot wrap")
        return self._client.fit(*groups, loss=self._confine(loss), mask=self._mask, **options)


class MaskedStep(Step):
    """Every forward pass has the same neurons, whichever weights stand in."""

    def __init__(self, step: Step, masked: Callable[[Tensors], Tensors]) -> None:
        self._step, self._masked = step, masked
        self.x, self.y = step.x, step.y

    @property
    def weights(self) -> Tensors:
        return self._step.weights

    def forward(
        self, x: Tensor | None = None, *, weights: Tensors | None = None, train: bool = True
    ) -> Output:
        stand_ins = weights or {}
        return self._step.forward(x, weights=stand_ins | self._masked(self.weights | stand_ins), train=train)

    def task_loss(self, logits: Tensor, y: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
        return self._step.task_loss(logits, y, factors)

    def gradient(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._step.gradient(loss, tensors)

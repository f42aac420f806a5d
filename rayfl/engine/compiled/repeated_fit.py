"""One plain fit for client after client. All that does not depend on the client is bound only once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from rayfl.engine.batching import Batch
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.history import History
from rayfl.engine.compiled.plain_fit import BoundFit, PlainFits, own_slots
from rayfl.engine.compiled.slots import Bound, KernelCall
from rayfl.engine.compiled.sources import SampleSource
from rayfl.engine.contract import Fit


class NewWeights(NamedTuple):
    """Memory for a fit's trained tensors, in their order."""

    tensors: list[Tensor]
    bound: Bound


class Turn(NamedTuple):
    """A client's part in the fit."""

    fit: BoundFit
    sizes: tuple[int, ...]
    bound: Bound

    def call(self, into: NewWeights) -> KernelCall:
        return self.fit.call(self.sizes, self.bound | into.bound, 0)

    @property
    def loss_sum(self) -> float:
        """Once the call has been made."""
        return float(self.bound["loss_sum"][0])


class RepeatedFit:
    def __init__(self, fits: PlainFits, stage: Stage, source: SampleSource, fit: Fit) -> None:
        """`fit` must write its trained tensors and nothing else. Its batches and its seed are not read."""
        self._fits, self._stage, self._source, self._fit = fits, stage, source, fit
        self._bound_fit = cache(self._bind)
        self._histories: dict[tuple[int, ...], History | None] = {}  # by the batch sizes

    def new_weights(self) -> NewWeights:
        names = self._fit.trained
        tensors = [torch.empty(self._fit.weights[name].shape, dtype=torch.float32) for name in names]
        return NewWeights(
            tensors, {("new weight", n): t.numpy() for n, t in zip(names, tensors, strict=True)}
        )

    def turn(self, batches: Sequence[Batch], seed: int) -> Turn | None:
        """None if its steps are too many for one call."""
        sizes = tuple(len(batch.rows) for batch in batches)
        if sizes not in self._histories:
            self._histories[sizes] = self._fits.history_for(
                self._stage, replace(self._fit, batches=[*batches])
            )
        fit = self._bound_fit(self._histories[sizes])
        if len(fit.calls(sizes)) > 1:
            return None
        return Turn(fit, sizes, fit.data(batches, 0) | own_slots(seed))

    def _bind(self, history: History | None) -> BoundFit:
        fit = self._fits.bind(self._stage, self._source, self._fit, history)
        # The addresses of arrays are remembered from call to call, and those of tensors are not.
        fit.bound |= {key: one.numpy() for key, one in fit.bound.items() if isinstance(one, Tensor)}
        return fit

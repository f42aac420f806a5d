"""One plain fit for client after client. All that does not depend on the client is bound only once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayfl.data.dataset import Array
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.history import History
from rayfl.engine.compiled.plain_fit import BoundFit, PlainFits, own_slots
from rayfl.engine.compiled.slots import Bound, KernelCall
from rayfl.engine.compiled.sources import Stored
from rayfl.engine.contract import Fit


@dataclass(eq=False)
class NewWeights:
    """Memory for a fit's trained tensors, in their order."""

    tensors: list[Tensor]
    bound: Bound


class RepeatedFit:
    def __init__(self, fits: PlainFits, stage: Stage, source: Stored, fit: Fit) -> None:
        """`fit` must write its trained tensors and nothing else. Its batches and its seed are not read."""
        self._fits, self._stage, self._source, self._fit = fits, stage, source, fit
        self._by_history: dict[History | None, BoundFit] = {}
        self._by_sizes: dict[tuple[int, ...], BoundFit] = {}
        self._calls: dict[tuple[tuple[int, ...], NewWeights], KernelCall] = {}

    def new_weights(self) -> NewWeights:
        names = self._fit.trained
        tensors = [torch.empty(self._fit.weights[name].shape, dtype=torch.float32) for name in names]
        return NewWeights(
            tensors, {("new weight", n): t.numpy() for n, t in zip(names, tensors, strict=True)}
        )

    def takes_one_call(self, sizes: tuple[int, ...]) -> bool:
        """For batches of these sizes."""
        return len(self._bound_fit(sizes).calls(sizes)) == 1

    def call(
        self, rows: Array, sizes: tuple[int, ...], seed: int, into: NewWeights
    ) -> tuple[KernelCall, Array]:
        """A client's fit on `rows`, in batches of these `sizes`; and where its loss and hits will be."""
        own = own_slots(seed) | {"rows": self._source.checked(rows)}
        if alike := self._calls.get((sizes, into)):
            return alike.rebound(own), own["loss_sum"]
        fit = self._bound_fit(sizes)
        bound = self._source.arrays | fit.schedule(sizes, 0) | own | into.bound
        self._calls[sizes, into] = call = fit.call(sizes, bound, 0)
        return call, own["loss_sum"]

    def _bound_fit(self, sizes: tuple[int, ...]) -> BoundFit:
        if sizes not in self._by_sizes:
            history = self._fits.history_for(self._stage, self._fit, sizes)
            if history not in self._by_history:
                self._by_history[history] = self._bind(history)
            self._by_sizes[sizes] = self._by_history[history]
        return self._by_sizes[sizes]

    def _bind(self, history: History | None) -> BoundFit:
        fit = self._fits.bind(self._stage, self._source, self._fit, history)
        # The addresses of arrays are remembered from call to call, and those of tensors are not.
        fit.bound |= {key: one.numpy() for key, one in fit.bound.items() if isinstance(one, Tensor)}
        return fit

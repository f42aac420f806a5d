"""What only the cohort engine has to show: that padding and stacked scoring change nothing."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rayfl.data.federation import Federation
from rayfl.engine.cohort.engine import CohortEngine
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.program import stacked
from rayfl.engine.comparison import MODES, Comparison, Gap
from rayfl.models.network import EVALUATION, Mode, Network
from rayfl.models.trials import relative_gap


class CohortComparison(Comparison[CohortEngine]):
    def __init__(self, network: Network, federation: Federation, x: Tensor, y: Tensor) -> None:
        super().__init__(CohortEngine, network, federation, x, y)
        # Traced before the real model runs, as in a run.
        self._programs = {mode: self._engine.program(self._network, mode) for mode in MODES}

    @torch.no_grad()
    def sees_padding(self) -> bool:
        """Whether the first client's logits change with the rows after its last sample."""
        size = self._sizes[0]
        others, extremes = self._x.clone(), self._x.clone()
        others[size:] = self._x[: len(self._x) - size]
        extremes[size:].add_(torch.linspace(-1, 1, extremes[size:].numel()).view_as(extremes[size:])).mul_(
            100
        )
        for mode in MODES:
            plain = self._stacked(mode, self._x, self._sizes)[0][0, :size]
            try:
                changed = self._stacked(mode, extremes, self._sizes)[0][0, :size]
            except (IndexError, RuntimeError):  # the inputs are indices
                changed = None
            if changed is None or not changed.isfinite().all():
                changed = self._stacked(mode, others, self._sizes)[0][0, :size]
            if plain.isfinite().all() and relative_gap(changed, plain) > 1e-6:
                return True
        return False

    @torch.no_grad()
    def _output_gaps(self) -> Iterator[Gap]:
        """As in scoring, where the models share a batch that is not the one that each would get alone."""
        network, sizes = self._network, [len(self._x)] * len(self._weights)
        logits, features = self._stacked(EVALUATION, self._x, sizes)
        reordered = self._stacked(EVALUATION, self._x.flip(0), sizes)[0].flip(1)
        network.load(self._weights[-1])
        network.set_mode(EVALUATION)
        real = network.forward(self._x.clone())
        yield Gap(relative_gap(logits[-1], real.logits), "its output")
        yield Gap(relative_gap(features[-1], real.features), "its head's input")
        yield Gap(relative_gap(reordered[-1], logits[-1]), "its output for a batch in another order")

    def _stacked(self, mode: Mode, x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
        weights = stacked(self._network.tensors() | self._weights[-1], len(sizes))
        weights |= {name: weights[name].clone() for name in self._network.layout.buffers()}
        return self._programs[mode](Pass(weights, sizes, ()), x.expand(len(sizes), *x.shape))

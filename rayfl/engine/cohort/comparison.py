"""Runs both engines on two clients that differ in their weights and in the size of their batches."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rayfl.core.tensors import Tensors
from rayfl.core.training import Training
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch
from rayfl.engine.cohort.engine import CohortEngine
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.program import stacked
from rayfl.engine.contract import Fit, Fitted
from rayfl.engine.loop import LoopEngine
from rayfl.models.network import EVALUATION, TRAINING, Mode, Network
from rayfl.models.trials import perturbed, relative_gap

MODES = (TRAINING, EVALUATION)
# So large that the step is not lost in the rounding of the weight that it is added to.
_TRAINING = Training(lr=1024.0)


class Gap(NamedTuple):
    size: float  # relative
    place: str
    is_gradient: bool = False


class Comparison:
    """Works on a copy of the network, in `x`'s type. Use it inside `without_dropout`."""

    def __init__(self, network: Network, federation: Federation, x: Tensor, y: Tensor) -> None:
        self._network = network = copy.deepcopy(network)
        if x.dtype == torch.float64:
            network.module.double()
        for layer in network.module.modules():
            if type(layer) in (nn.Dropout, nn.Dropout2d):
                layer.p = 0.0  # type: ignore[assignment]
        self._x, self._y = x, y.to(x.dtype) if y.is_floating_point() else y
        self._sizes = [len(x) * 2 // 3, len(x)]
        self._cohort = CohortEngine(network, federation, x.device)
        self._loop = LoopEngine(network, federation, x.device)
        # Traced before the real model runs, as in a run.
        self._programs = {mode: self._cohort.program(network, mode) for mode in MODES}

        start = network.read()
        moving = [*network.layout.parameters(), *sorted(network.survey.changing)]
        self._weights = [start | perturbed({name: start[name] for name in moving}, seed) for seed in (0, 1)]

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

    def gaps(self) -> list[Gap]:
        """Between the engines, the widest first."""
        steps = [gap for mode in MODES for gap in self._step_gaps(mode)]
        return sorted([*steps, *self._output_gaps()], reverse=True)

    def _step_gaps(self, mode: Mode) -> Iterator[Gap]:
        network, rows = self._network, np.arange(len(self._x))
        trained = network.layout.parameters()
        batches = [Batch(rows[: self._sizes[0]], None), Batch(rows[::-1].copy(), None)]
        fits = [
            Fit(weights, trained, mode, _TRAINING, [batch], client, None, None, None, {}, range(0))
            for client, (weights, batch) in enumerate(zip(self._weights, batches, strict=True))
        ]
        for fit, ours in zip(fits, self._cohort.train(network, self._samples, fits), strict=True):
            [theirs] = self._loop.train(network, self._samples, [fit])
            yield from _gaps(fit, ours, theirs)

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

    def _samples(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._x[batch.rows], self._y[batch.rows]

    def _stacked(self, mode: Mode, x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
        weights = stacked(self._network.tensors() | self._weights[-1], len(sizes))
        weights |= {name: weights[name].clone() for name in self._network.layout.buffers()}
        return self._programs[mode](Pass(weights, sizes, ()), x.expand(len(sizes), *x.shape))


def _gaps(fit: Fit, ours: Fitted, theirs: Fitted) -> Iterator[Gap]:
    steps: Tensors = {name: theirs.weights[name].sub_(fit.weights[name]) for name in fit.trained}
    # A bias before BatchNorm has only noise for a gradient, so a step counts against the largest one too.
    floor = 0.01 * max(float(step.norm()) for step in steps.values()) + 1e-30
    for name, step in steps.items():
        own = ours.stacks[name].member(ours.position) - fit.weights[name]
        yield Gap(relative_gap(own, step, floor), f"the gradient of {name}", is_gradient=True)
    for name, buffer in ours.weights.items():
        yield Gap(relative_gap(buffer, theirs.weights[name]), f"the buffer {name}")
    yield Gap(relative_gap(torch.tensor(ours.loss_sum), torch.tensor(theirs.loss_sum), 0.01), "its loss")


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.dropout, functional.dropout2d):  # they pass on all their options by keyword
            kwargs = kwargs | {"p": 0.0}
        return func(*args, **(kwargs or {}))


@contextmanager
def without_dropout(dtype: torch.dtype) -> Iterator[None]:
    """The engines draw dropout's masks differently. New tensors have the type `dtype` meanwhile."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with _NoDropout():
            yield
    finally:
        torch.set_default_dtype(before)

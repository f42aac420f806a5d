"""Runs an engine beside the loop engine, on two clients with different weights and batch sizes."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rayfl.core.randomness import seeded_torch
from rayfl.core.tensors import Tensors
from rayfl.core.training import Training
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch
from rayfl.engine.contract import Fit, Fitted
from rayfl.engine.engine import Engine
from rayfl.engine.loop import LoopEngine
from rayfl.engine.tracing import UnsupportedModelError
from rayfl.models.network import EVALUATION, TRAINING, Mode, Network
from rayfl.models.trials import perturbed, relative_gap

E = TypeVar("E", bound=Engine)

_SAMPLES = 9
MODES = (TRAINING, EVALUATION)
# So large that the step is not lost in the rounding of the weight that it is added to.
_TRAINING = Training(lr=1024.0)


class Gap(NamedTuple):
    size: float  # relative
    place: str
    is_gradient: bool = False


def failure_of(
    trial: Callable[[Network, Federation, Tensor, Tensor], None],
    network: Network,
    federation: Federation,
    what: str,
) -> str | None:
    """Why a trial on a few samples and their labels fails. `what` introduces an unexpected error."""
    rows = federation.train.numbers
    x, y = federation.samples(rows[np.linspace(0, len(rows) - 1, _SAMPLES, dtype=int)])
    try:
        with seeded_torch(0, "proof"), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            trial(network, federation, x.nan_to_num(0, 0, 0), y)
    except UnsupportedModelError as error:
        return str(error)
    except Exception as error:
        return f"{what} ({(str(error) or repr(error)).splitlines()[0]})"
    return None


class Comparison(ABC, Generic[E]):
    """Works on a copy of the network, in `x`'s type. Use it inside `without_dropout`."""

    def __init__(
        self, engine: type[E], network: Network, federation: Federation, x: Tensor, y: Tensor
    ) -> None:
        self._network = network = copy.deepcopy(network)
        if x.dtype == torch.float64:
            network.module.double()
        switch_off_dropout(network.module)
        self._x, self._y = x, y.to(x.dtype) if y.is_floating_point() else y
        self._sizes = [len(x) * 2 // 3, len(x)]
        self._engine = engine(network, federation, x.device)
        self._loop = LoopEngine(network, federation, x.device)

        start = network.read()
        moving = [*network.layout.parameters(), *sorted(network.survey.changing)]
        self._weights = [start | perturbed({name: start[name] for name in moving}, seed) for seed in (0, 1)]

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
        for fit, ours in zip(fits, self._engine.train(network, self._samples, fits), strict=True):
            [theirs] = self._loop.train(network, self._samples, [fit])
            yield from _gaps(fit, ours, theirs)

    @abstractmethod
    def _output_gaps(self) -> Iterator[Gap]:
        """Of the passes that score a model."""

    def _samples(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._x[batch.rows], self._y[batch.rows]


def _gaps(fit: Fit, ours: Fitted, theirs: Fitted) -> Iterator[Gap]:
    steps: Tensors = {name: theirs.weights[name].sub_(fit.weights[name]) for name in fit.trained}
    # A bias before BatchNorm has only noise for a gradient, so a step counts against the largest one too.
    floor = 0.01 * max(float(step.norm()) for step in steps.values()) + 1e-30
    reached = fit.weights | ours.weights  # an engine may leave out what it did not change
    for name, step in steps.items():
        own = ours.stacks[name].member(ours.position) if name in ours.stacks else reached[name]
        yield Gap(
            relative_gap(own - fit.weights[name], step, floor), f"the gradient of {name}", is_gradient=True
        )
    for name, buffer in theirs.weights.items():
        if name not in steps:
            yield Gap(relative_gap(reached[name], buffer), f"the buffer {name}")
    yield Gap(relative_gap(torch.tensor(ours.loss_sum), torch.tensor(theirs.loss_sum), 0.01), "its loss")


def switch_off_dropout(module: nn.Module) -> None:
    """In its layers, for good. `without_dropout` reaches the functions."""
    for layer in module.modules():
        if type(layer) in (nn.Dropout, nn.Dropout1d, nn.Dropout2d):
            layer.p = 0.0  # type: ignore[assignment]
        elif type(layer) in (nn.LSTM, nn.GRU, nn.MultiheadAttention):
            layer.dropout = 0.0  # type: ignore[assignment]


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.dropout, functional.dropout1d, functional.dropout2d):
            kwargs = kwargs | {"p": 0.0}  # they pass on all their options by keyword
        elif func is functional.scaled_dot_product_attention:
            if len(args) > 4:
                args = *args[:4], 0.0, *args[5:]
            else:
                kwargs = (kwargs or {}) | {"dropout_p": 0.0}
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

"""A fast path for a `PureLoss`: one step is recorded, and the round's other steps replay it.

Around a small model's kernels, autograd and the loss's Python take as long as the kernels do. A pure loss
makes the same operations in every step and for every client, so only its inputs have to be exchanged.
A replay has the recorded step's bits. So it does not matter which client was recorded, or on which actor.
PyTorch may round otherwise while it is being recorded, so the fit alone decides which steps take this path.
"""

import random
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rayfl.core.client import Output
from rayfl.core.errors import RunError
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State, Tensors
from rayfl.engine.compiled.closures import UnknownCaptureError, closure_key
from rayfl.engine.compiled.constant_models import ConstantModels
from rayfl.engine.compiled.recording import Recording, unrecorded
from rayfl.engine.contract import Fit
from rayfl.engine.loop import StepResult

_FEWEST_STEPS = 3  # of the usual batch size, in a fit
_KEPT = 4

Path = tuple[str, str | None]  # of a tensor in `own`: its entry, and its name there if that is a dict


@dataclass
class _RecordedStep:
    recording: Recording
    batch: tuple[Tensor, Tensor]
    inputs: dict[Path, Tensor]  # those that it reads
    outputs_of_models: dict[str, Output]  # by their entries
    assigned: dict[Path, Tensor]
    new_dicts: list[str]  # the entries that it replaces by other dicts
    result: StepResult


class _Kind(NamedTuple):
    """All that a step's operations may depend on."""

    fit: Hashable
    forms: Hashable
    constant_models: tuple[str, ...]


RecordedSteps = dict[_Kind, _RecordedStep]  # oldest first
KnownOutput = Callable[[Tensors], Output | None]  # of a constant model, on the step's batch
TakeStep = Callable[[Tensor, Tensor, State, KnownOutput], StepResult]  # on this batch, with this `own`


class ReplayedLoss:
    """For one fit."""

    def __init__(self, fit: Fit, live: Tensors, constants: ConstantModels, steps: RecordedSteps) -> None:
        self._fit, self._constants, self._steps = fit, constants, steps
        self._size = len(fit.batches[0].rows) if fit.batches else 0
        self._key: Hashable = None
        is_long = sum(len(batch.rows) == self._size for batch in fit.batches) >= _FEWEST_STEPS
        if isinstance(fit.loss, PureLoss) and is_long:
            self._loss, memory = fit.loss, tuple(tensor.data_ptr() for tensor in live.values())
            with suppress(UnknownCaptureError):
                self._function = closure_key(fit.loss.function)
                self._key = (self._function, fit.round, fit.mode, fit.trained, fit.training.flooding, memory)

    def suits(self, x: Tensor) -> bool:
        if self._key is None or len(x) != self._size:
            return False
        return all(type(one) is Tensor and not one.requires_grad for one in _by_path(self._loss.own).values())

    def step(self, x: Tensor, y: Tensor, number: int, take: TakeStep) -> StepResult:
        """The result's tensors last until the next step."""
        own = self._loss.own_for_step(x.device)
        given = _by_path(own)
        forms = x.shape, y.shape, y.dtype, *own, *((path, t.shape, t.dtype) for path, t in given.items())
        kind = _Kind(self._key, forms, self._constants.entries())
        if step := self._steps.get(kind):
            targets = [*step.batch, *step.inputs.values()]
            sources = [x, y, *(given[path] for path in step.inputs)]
            for entry, output in step.outputs_of_models.items():
                targets += output
                sources += self._constants.output(entry, number)
            torch._foreach_copy_(targets, sources)
            step.recording.replay()
        elif (step := self._record(x, y, number, take)).recording.is_repeatable:
            self._steps[kind] = step
            if len(self._steps) > _KEPT:
                del self._steps[next(iter(self._steps))]
        else:
            self._key = None
        own |= {entry: {} for entry in step.new_dicts}
        for (entry, name), tensor in step.assigned.items():
            holder = own if name is None else own[entry]
            holder[entry if name is None else name] = tensor.clone()
        return step.result

    def _record(self, x: Tensor, y: Tensor, number: int, take: TakeStep) -> _RecordedStep:
        recording, batch, outputs = Recording(), (_copy(x), _copy(y)), {}
        own = {
            entry: {name: _copy(t) for name, t in value.items()} if isinstance(value, dict) else _copy(value)
            for entry, value in self._loss.own.items()
        }
        before, inputs, draws = dict(own), _by_path(own), random.getstate()
        models = {entry: dict(own[entry]) for entry in self._constants.entries()}

        def known_output(weights: Tensors) -> Output | None:
            entry = ConstantModels.entry_of(weights, models)
            if entry is not None and entry not in outputs:
                with unrecorded():
                    outputs[entry] = self._constants.output(entry, number)
            return None if entry is None else Output(*outputs[entry])

        with recording.running():
            result = take(*batch, own, known_output)
        if changed := [path for path, tensor in inputs.items() if tensor._version]:
            raise RunError(f"a PureLoss changed own[{changed[0][0]!r}] in place. Assign a new tensor to it.")
        new_dicts = [entry for entry, v in own.items() if isinstance(v, dict) and v is not before.get(entry)]
        assigned = {
            path: torch.as_tensor(tensor).detach()
            for path, tensor in _by_path(own).items()
            if tensor is not inputs.get(path) or path[0] in new_dicts
        }
        if draws != random.getstate() or not self._is_unchanged():
            recording.is_repeatable = False
        results = [*assigned.values(), result.loss, result.logits, *result.gradients.values()]
        read = recording.touched(inputs, results)
        return _RecordedStep(recording, batch, read, outputs, assigned, new_dicts, result)

    def _is_unchanged(self) -> bool:
        """Whether the function has left alone all that it has captured, such as a counter."""
        try:
            return closure_key(self._loss.function) == self._function
        except UnknownCaptureError:
            return False


def _by_path(own: State) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    for entry, value in own.items():
        for name, tensor in value.items() if isinstance(value, dict) else [(None, value)]:
            found[entry, name] = tensor
    return found


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)

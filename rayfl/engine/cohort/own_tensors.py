"""The tensors of a cohort's `PureLoss`es, as stacks, for the length of a fit."""

from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from rayfl.core.client import Step
from rayfl.core.errors import RunError
from rayfl.core.pure_loss import DRAWN, PureLoss
from rayfl.core.tensors import State, Tensors, flatten, unflatten
from rayfl.engine.cohort.program import stack_of
from rayfl.engine.contract import Fit

_DRAWN_BYTES = 2**26  # uploaded at a time


class OwnTensors:
    def __init__(self, fits: Sequence[Fit], losses: Sequence[PureLoss]) -> None:
        self._losses, self._steps = losses, [len(fit.batches) for fit in fits]
        self._device = fits[0].device
        each = [flatten(_tensors_in(loss)) for loss in losses]
        self._stacks = {name: stack_of([own[name] for own in each]).detach() for name in each[0]}
        self._versions = {name: stack._version for name, stack in self._stacks.items()}
        self._assigned: set[str] = set()
        self._mask_key = _mask_key(fits[0], losses[0])
        self._draws = self._drawn_ahead() if losses[0].draw else iter(())
        self._drawn = next(self._draws, None)  # for the coming step

    @classmethod
    def of_fits(cls, fits: Sequence[Fit]) -> "OwnTensors | None":
        """None unless all have the same pure function, and tensors of the same shapes."""
        losses = [fit.loss for fit in fits if type(fit.loss) is PureLoss]
        if len(losses) < len(fits):
            return None
        first, *others = map(_form, fits, losses)
        return cls(fits, losses) if all(_is_same(first, other) for other in others) else None

    @property
    def mask(self) -> Tensors:
        """The stacks of the fits' mask, if that is one of their losses' dicts."""
        return unflatten(self._stacks).get(self._mask_key, {}) if self._mask_key else {}

    def of(self, span: slice) -> Tensors:
        drawn = {} if self._drawn is None else {DRAWN: self._drawn}
        return {name: stack[span] for name, stack in (self._stacks | drawn).items()}

    def call(self, step: Step, tensors: Tensors) -> tuple[Tensor, Tensors]:
        """The loss for one client's `tensors`, and those that it has assigned."""
        first = self._losses[0]
        own: State = {key: {} if isinstance(value, dict) else value for key, value in first.own.items()}
        own |= _others_in(first) | unflatten(tensors)
        before = _referred(first.function), tuple(_others_in(first).items())
        loss = first.function(step, own)
        others = tuple(item for item in own.items() if not _holds_tensors(item[1]))
        if not _is_same(before, (_referred(first.function), others)):
            raise RunError("a PureLoss changed a Python value. Keep what must last as a tensor in `own`.")
        after = flatten({key: value for key, value in own.items() if _holds_tensors(value)})
        return loss, {name: one.detach() for name, one in after.items() if one is not tensors.get(name)}

    def end_step(self, by_span: Sequence[Tensors]) -> None:
        """With what the function has assigned. The spans hold the first few clients."""
        self._drawn = next(self._draws, None)
        for name, version in self._versions.items():
            if self._stacks[name]._version != version:
                raise RunError(f"a PureLoss changed own[{name!r}] in place. Assign a new tensor to it.")
        for name in sorted({name for assigned in by_span for name in assigned}):
            parts = [assigned.get(name) for assigned in by_span]
            active = sum(len(part) for part in parts if part is not None)
            if name in self._stacks and active < len(self._losses):
                parts.append(self._stacks[name][active:])
            stacks = [part for part in parts if part is not None]
            is_whole = len(stacks) == len(parts) and sum(map(len, stacks)) == len(self._losses)
            if not is_whole or len({stack.shape[1:] for stack in stacks}) > 1:
                raise RunError(f"a PureLoss must assign own[{name!r}] in one shape, whatever the batch")
            self._stacks[name] = torch.cat(stacks) if len(stacks) > 1 else stacks[0]
            self._versions[name] = self._stacks[name]._version
            self._assigned.add(name)

    def hand_back(self) -> None:
        """Leave each client's loss as its own steps would have."""
        for client, loss in enumerate(self._losses):
            for key, new in unflatten({name: self._stacks[name][client] for name in self._assigned}).items():
                if key == self._mask_key:
                    loss.own[key].update(new)
                else:
                    loss.own[key] = loss.own.get(key, {}) | new if isinstance(new, dict) else new

    def _drawn_ahead(self) -> Iterator[Tensor]:
        """A stack for each step, of the clients that take it."""
        steps: list[Tensor] = []
        for step in range(self._steps[0]):
            drawing = (loss for loss, count in zip(self._losses, self._steps, strict=True) if step < count)
            steps.append(torch.stack([loss.draw() for loss in drawing if loss.draw]))
            if step + 1 == self._steps[0] or len(steps) * steps[0].nbytes >= _DRAWN_BYTES:
                yield from torch.cat(steps).to(self._device).split(list(map(len, steps)))
                steps = []


def _holds_tensors(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else [value]
    return all(isinstance(member, Tensor) for member in members)


def _tensors_in(loss: PureLoss) -> State:
    return {
        key: one for key, one in loss.own.items() if _holds_tensors(one) and not (loss.draw and key == DRAWN)
    }


def _others_in(loss: PureLoss) -> State:
    return {key: value for key, value in loss.own.items() if not _holds_tensors(value)}


def _mask_key(fit: Fit, loss: PureLoss) -> str | None:
    return next((key for key, value in loss.own.items() if value is fit.mask and value is not None), None)


def _form(fit: Fit, loss: PureLoss) -> tuple[Any, ...]:
    """All that must be the same for every client."""
    shapes = tuple(f"{name} {t.shape} {t.dtype} {t.device}" for name, t in flatten(_tensors_in(loss)).items())
    return loss.function, shapes, tuple(_others_in(loss).items()), loss.draw is None, _mask_key(fit, loss)


def _is_same(first: Any, second: Any) -> bool:
    """Each client defines a nested function anew. Two are the same if all that they refer to is.

    Two lists or dicts never are, since each client may be about to change its own.
    """
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, FunctionType):
        return first.__code__ is second.__code__ and _is_same(_referred(first), _referred(second))
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return isinstance(first, str | int | float | MethodType) and bool(first == second)


def _referred(function: object) -> tuple[Any, ...]:
    if not isinstance(function, FunctionType):
        return ()
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__defaults__, function.__kwdefaults__, *(one for one in cells if one is not function)

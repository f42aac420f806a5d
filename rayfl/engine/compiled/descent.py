"""Emits the optimizer's step. Unless the gradients are clipped, each is applied as soon as it is known."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from rayfl.core.training import Training
from rayfl.engine.compiled.kernels.copies import clear
from rayfl.engine.compiled.kernels.descent import Rule, Setting, add_squares, descend
from rayfl.engine.compiled.passes import Passes, RowBlock
from rayfl.engine.compiled.program import STEP, Buffer, constants, slot
from rayfl.engine.compiled.scratch import Scratch
from rayfl.engine.compiled.slots import Bound

_BLOCK_NUMBERS = 2**14  # of a matrix's gradient at a time, so that it never leaves the cache
_TILE_ROWS = 6


class Update(NamedTuple):
    """All that a step's instructions depend on. The numbers, such as the learning rate, are in slots."""

    trained: tuple[str, ...]
    rule: Rule
    decays: bool
    clips: bool
    masked: frozenset[str]
    has_term: bool = False
    pulls: bool = False
    has_anchor: bool = False
    has_offset: bool = False

    @property
    def moments(self) -> tuple[str, ...]:
        return ("first", "second")[: min(self.rule, 2)]


class Descent:
    def __init__(self, passes: Passes, update: Update) -> None:
        self._passes, self._update = passes, update
        self._unseen = list(update.trained)
        self._held: dict[str, Buffer] = {}  # the gradients that wait for their norm

    def wants(self, name: str | None) -> bool:
        return name in self._update.trained

    @contextmanager
    def whole(self, name: str | None) -> Iterator[Buffer | None]:
        if not name or not self.wants(name):
            yield None
            return
        gradient = Buffer(Scratch(self._passes.sizes[name]))
        yield gradient
        self.take(name, gradient)

    def take(self, name: str, gradient: Buffer) -> None:
        self._unseen.remove(name)
        if self._update.clips:
            self._held[name] = gradient
        else:
            self._descend(name, gradient, 0, self._passes.sizes[name])

    def by_rows(self, name: str, rows: int) -> Iterator[RowBlock]:
        update, width = self._update, self._passes.sizes[name] // rows
        if update.clips or not self.wants(name):
            with self.whole(name) as gradient:
                if gradient:
                    yield RowBlock(range(rows), gradient)
            return
        self._unseen.remove(name)
        if update.rule is Rule.SGD and not (update.decays or update.pulls or name in update.masked):
            offset = self._slot("offset", name) if update.has_offset else None
            yield RowBlock(range(rows), self._new_weight(name), self._minus_lr(name), offset, constants(1))
            return
        height = _TILE_ROWS * max(_BLOCK_NUMBERS // (_TILE_ROWS * width), 1)
        for first in range(0, rows, height):
            block = range(first, min(first + height, rows))
            gradient = Buffer(Scratch(len(block) * width))
            yield RowBlock(block, gradient)
            self._descend(name, gradient, first * width, len(block) * width)

    def finish(self) -> None:
        """After the backward pass. A parameter that it never reached still gets a gradient term."""
        passes = self._passes
        for name in list(self._unseen) if self._update.has_term else ():
            with self.whole(name) as gradient:
                passes.emit(clear, out=gradient, length=passes.sizes[name])
        if not self._held:
            return
        squares = Buffer(Scratch(1))
        passes.emit(clear, out=squares, length=1)
        for name, gradient in self._held.items():
            passes.emit(add_squares, squares=squares, **self._operands(name, gradient, 0, passes.sizes[name]))
        for name, gradient in self._held.items():
            self._descend(name, gradient, 0, passes.sizes[name], squares)

    def _descend(
        self, name: str, gradient: Buffer, start: int, length: int, squares: Buffer | None = None
    ) -> None:
        update = self._update
        self._passes.emit(
            descend,
            out=self._new_weight(name).at(start),
            **self._operands(name, gradient, start, length),
            **{role: self._slot(role, name).at(start) for role in update.moments},
            squares=squares,
            minus_lr=self._minus_lr(name),
            rule=update.rule,
            step=STEP,
            corrections=slot("corrections") if update.rule >= Rule.ADAM else None,
        )

    def _operands(self, name: str, gradient: Buffer, start: int, length: int) -> dict[str, Any]:
        update = self._update
        roles = {"weight": True, "anchor": update.has_anchor, "offset": update.has_offset}
        roles["mask"] = name in update.masked
        operands = {role: self._slot(role, name).at(start) for role, is_used in roles.items() if is_used}
        settings = slot("settings", len(Setting))
        return {**operands, "gradient": gradient, "length": length, "settings": settings}

    def _slot(self, role: str, name: str) -> Buffer:
        return slot((role, name), self._passes.sizes[name], "bool" if role == "mask" else "float32")

    def _new_weight(self, name: str) -> Buffer:
        """The first step reads the weight that the fit starts from, which therefore needs no copy."""
        return slot(("new weight", name), self._passes.sizes[name], succeeds=("weight", name))

    def _minus_lr(self, name: str) -> Buffer:
        trained = self._update.trained
        return slot("minus_lr", len(trained)).at(trained.index(name))


def settings_of(
    training: Training, rates: Mapping[str, float], trained: tuple[str, ...], pull: float
) -> Bound:
    """The numbers that the instructions read."""
    limit, flooding = training.max_grad_norm or 0, training.flooding or 0
    return {
        "settings": constants(training.momentum, training.weight_decay, pull, limit, flooding),
        "minus_lr": constants(*(-training.lr * rates.get(name, 1) for name in trained)),
    }


def spread_over(tensor: Tensor, weight: Tensor) -> Tensor:
    """With one entry for each of the weight's."""
    return (tensor if tensor.shape == weight.shape else tensor.expand_as(weight)).contiguous()

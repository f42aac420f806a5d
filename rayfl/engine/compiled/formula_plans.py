"""Evaluates formulas over whole models, a block at a time, so that what lies between stays in cache."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np

from rayfl.core.flat_layout import FlatLayout
from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels.elementwise import OPERATIONS, arithmetic
from rayfl.engine.compiled.kernels.language import LANES
from rayfl.engine.compiled.passes import Passes
from rayfl.engine.compiled.plans import Plan
from rayfl.engine.compiled.program import Buffer, slot
from rayfl.engine.compiled.scratch import Scratch, whole_vectors
from rayfl.engine.compiled.slots import WIDTHS
from rayfl.engine.formulas import Arithmetic, Expression, WholeModel, state_name

_BLOCK_NUMBERS = 2**10
_MOST_BLOCKS = 256  # of one tensor, since each has its own instructions
_KEPT_PLANS = 16


class _Temporary(NamedTuple):
    role: Literal["number", "scratch"]
    position: int


class _Instruction(NamedTuple):
    symbol: str
    out: WholeModel | _Temporary
    left: WholeModel | _Temporary
    right: WholeModel | _Temporary


class FormulaPlans:
    """A state is one slot, named after its role. Any other model has a slot for each tensor.

    The sum of the new state's numbers is added to the slot "state_sum", to show whether they are finite.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes, self._plan = sizes, lru_cache(_KEPT_PLANS)(self._new_plan)

    def plan(
        self, results: Mapping[WholeModel, Expression], states: tuple[FlatLayout, FlatLayout]
    ) -> tuple[Plan, Array]:
        """And its slot "numbers". `states` has the old state's layout, and the new one's."""
        instructions, numbers = _instructions(results)
        return self._plan(instructions, states), np.repeat(np.array(numbers, np.float32), LANES)

    def _new_plan(self, instructions: tuple[_Instruction, ...], states: tuple[FlatLayout, ...]) -> Plan:
        layouts = dict(zip(("state", "new state"), states, strict=True))
        return Plan(self._sizes, partial(_emit, instructions, layouts))


def _instructions(results: Mapping[WholeModel, Expression]) -> tuple[tuple[_Instruction, ...], list[float]]:
    """The numbers are kept apart, so that another learning rate needs no other program."""
    instructions: list[_Instruction] = []
    numbers: list[float] = []
    known: dict[Expression, WholeModel | _Temporary] = {}

    def compute(expression: Arithmetic, out: WholeModel | None = None) -> None:
        operands = place_of(expression.left), place_of(expression.right)
        known[expression] = out or _Temporary("scratch", len(instructions))
        instructions.append(_Instruction(expression.symbol, known[expression], *operands))

    def place_of(expression: Expression) -> WholeModel | _Temporary:
        if isinstance(expression, WholeModel):
            return expression
        if isinstance(expression, float):
            numbers.append(expression)
            return _Temporary("number", len(numbers) - 1)
        if expression not in known:
            compute(expression)
        return known[expression]

    for out, result in results.items():
        is_new = isinstance(result, Arithmetic) and result not in known
        compute(result if isinstance(result, Arithmetic) and is_new else Arithmetic("*", result, 1.0), out)
    return tuple(instructions), numbers


def _emit(instructions: tuple[_Instruction, ...], states: Mapping[str, FlatLayout], passes: Passes) -> None:
    for name, size in passes.sizes.items():
        block = max(_BLOCK_NUMBERS, whole_vectors(size // _MOST_BLOCKS))
        for start in range(0, size, block):
            length = min(size - start, block)
            scratch = [Buffer(Scratch(length)) for _ in instructions]
            for symbol, *places in instructions:
                out, x, other = (_buffer(place, name, size, start, scratch, states) for place in places)
                x_step, other_step = (int(place.role != "number") for place in places[1:])
                passes.emit(
                    arithmetic,
                    out=out,
                    x=x,
                    x_step=x_step,
                    other=other,
                    other_step=other_step,
                    length=length,
                    operation=list(OPERATIONS).index(symbol),
                    total=slot("state_sum", 1) if places[0].role == "new state" else None,
                )


def _buffer(
    place: WholeModel | _Temporary,
    name: str,
    size: int,
    start: int,
    scratch: list[Buffer],
    states: Mapping[str, FlatLayout],
) -> Buffer:
    if isinstance(place, _Temporary):
        if place.role == "scratch":
            return scratch[place.position]
        return slot("numbers", (place.position + 1) * LANES).at(place.position * LANES)
    if layout := states.get(place.role):
        first = layout.spans[state_name(place.key, name)].start
        return slot(place.role, layout.nbytes // WIDTHS["float32"]).at(first // WIDTHS["float32"] + start)
    return slot(tensor_slot(place, name), size).at(start)


def tensor_slot(model: WholeModel, name: str) -> tuple[str, ...]:
    return (*model, name) if model.key else (model.role, name)

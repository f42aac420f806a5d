"""Turns formulas over whole models into the actions of one kernel."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np

from rayfl.core.flat_layout import FlatLayout
from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels.formulas import CHUNK, Action, evaluate
from rayfl.engine.compiled.passes import Passes
from rayfl.engine.compiled.plans import Plan
from rayfl.engine.compiled.program import Buffer, slot
from rayfl.engine.compiled.slots import WIDTHS
from rayfl.engine.formulas import Arithmetic, Expression, WholeModel, state_name

_KEPT_PLANS = 64
_ACTIONS = {"+": Action.ADD, "-": Action.SUBTRACT, "*": Action.MULTIPLY, "/": Action.DIVIDE}


class _Chunk(NamedTuple):
    """Holds a constant, or a value that a later action needs."""

    position: int
    role: Literal["chunks"] = "chunks"


_Place = WholeModel | _Chunk
_Steps = tuple[tuple[Action, _Place], ...]


class FormulaPlans:
    """A state is one slot, named after its role. Any other model has a slot for each tensor.

    The sum of the new state's numbers is added to the slot "state_sum", to show whether they are finite.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes, self._plan = sizes, lru_cache(_KEPT_PLANS)(self._new_plan)

    def plan(
        self, results: Mapping[WholeModel, Expression], states: tuple[FlatLayout, FlatLayout]
    ) -> tuple[Plan, Array]:
        """And its slot "chunks". `states` has the old state's layout, and the new one's.

        A result may replace a model that no later result reads.
        """
        steps, chunks = _steps(results)
        return self._plan(steps, states), np.repeat(np.array(chunks, np.float32), CHUNK)

    def _new_plan(self, steps: _Steps, states: tuple[FlatLayout, ...]) -> Plan:
        layouts = dict(zip(("state", "new state"), states, strict=True))
        return Plan(self._sizes, partial(_emit, steps, layouts))


def _steps(results: Mapping[WholeModel, Expression]) -> tuple[_Steps, list[float]]:
    """And each chunk's first value. Another learning rate changes only those, and needs no other plan."""
    steps: list[tuple[Action, _Place]] = []
    chunks: list[float] = []
    known: dict[Expression, _Chunk] = {}

    def new_chunk(value: float) -> _Chunk:
        chunks.append(value)
        return _Chunk(len(chunks) - 1)

    def place_of(expression: Expression) -> _Place:
        if isinstance(expression, WholeModel):
            return expression
        if not isinstance(expression, Arithmetic):
            return new_chunk(expression)
        if expression not in known:
            right = place_of(expression.right)
            load(expression.left)
            known[expression] = new_chunk(0.0)
            steps.extend([(_ACTIONS[expression.symbol], right), (Action.STORE, known[expression])])
        return known[expression]

    def load(expression: Expression) -> None:
        place = place_of(expression)
        if steps[-1:] != [(Action.STORE, place)]:
            steps.append((Action.LOAD, place))

    for out, result in results.items():
        load(result)
        steps.append((Action.STORE_AND_SUM if out.role == "new state" else Action.STORE, out))
    unread = set(known.values()) - {place for action, place in steps if action != Action.STORE}
    return tuple(step for step in steps if step[1] not in unread), chunks


def _emit(steps: _Steps, states: Mapping[str, FlatLayout], passes: Passes) -> None:
    actions = np.array([(action, isinstance(place, WholeModel)) for action, place in steps])
    total = slot("state_sum", 1) if Action.STORE_AND_SUM in actions[:, 0] else None
    for name, size in passes.sizes.items():
        operands = [_buffer(place, name, size, states) for _, place in steps]
        passes.emit(evaluate, actions=actions, operands=operands, length=size, total=total)


def _buffer(place: _Place, name: str, size: int, states: Mapping[str, FlatLayout]) -> Buffer:
    if isinstance(place, _Chunk):
        return slot(place.role, (place.position + 1) * CHUNK).at(place.position * CHUNK)
    if layout := states.get(place.role):
        first = layout.spans[state_name(place.key, name)].start
        return slot(place.role, layout.nbytes // WIDTHS["float32"]).at(first // WIDTHS["float32"])
    return slot(tensor_slot(place, name), size)


def tensor_slot(model: WholeModel, name: str) -> tuple[object, ...]:
    return (model.role, name) if model == WholeModel(model.role) else (*model, name)

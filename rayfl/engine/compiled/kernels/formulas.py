"""Elementwise arithmetic on many large tensors, in one pass through them all.

The kernel takes a chunk of numbers through all of a formula's actions, and keeps the running value in
registers. Such tensors are too large for a core's cache, so the passes take the time.
"""

import operator
from collections.abc import Callable
from enum import IntEnum

from rayfl.engine.compiled.kernels.kernel import Buffers, Floats, Int, Processor, Table, kernel
from rayfl.engine.compiled.kernels.language import (
    LANES,
    Value,
    Variable,
    cases,
    loop,
    vector,
    when,
    where,
)
from rayfl.engine.compiled.kernels.vectors import Lanes, across, along

CHUNK = 8 * LANES  # the most numbers at a time, on any processor
_AHEAD = 2 * CHUNK  # a processor foresees only a few streams by itself


class Action(IntEnum):
    """What is done with the running value and an operand."""

    LOAD = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4
    STORE = 5
    STORE_AND_SUM = 6


_RESULTS: dict[int, Callable[[Value, Value], Value]] = {
    Action.LOAD: lambda _, operand: operand,
    Action.ADD: operator.add,
    Action.SUBTRACT: operator.sub,
    Action.MULTIPLY: operator.mul,
    Action.DIVIDE: operator.truediv,
}


@kernel(lambda k: {"operands": [k.length if moves else CHUNK for moves in k.actions[1::2]], "total": 1})
def evaluate(
    processor: Processor, actions: Table, actions_length: Int, operands: Buffers, length: Int, total: Floats
) -> None:
    """`actions` has a pair for each operand: an `Action`, and whether the operand moves on with the chunks.

    One that does not is a single chunk. STORE_AND_SUM adds to `total`, in an order that follows the
    processor.
    """
    width, summed = min(processor.registers // 2, CHUNK // LANES), Variable(vector(0.0))

    def chunk(start: Value, vectors: int, lanes: Lanes) -> None:
        running = {place * LANES: Variable(vector(0.0)) for place in range(vectors)}
        for step in loop(actions_length // 2):
            operand = operands(step).at(where(actions[2 * step + 1] > 0, start, 0))
            for action in cases(actions[2 * step], list(Action)):
                for i, value in running.items():
                    operand.prefetch(i + _AHEAD)
                    if action in _RESULTS:
                        value.set(_RESULTS[action](value, operand.load(i, lanes)))
                    else:
                        operand.store(i, value, lanes)
                if action == Action.STORE_AND_SUM:
                    own = sum(running.values(), vector(0.0))
                    summed.set(summed + (own if lanes is None else where(lanes, own, 0.0)))

    in_chunks = length & -(width * LANES)
    for start in loop(in_chunks, step=width * LANES):
        chunk(start, width, None)
    for start, lanes in along(length, in_chunks):
        chunk(start, 1, lanes)
    with when(total.exists):
        total[0] += across(summed, Value.__add__)

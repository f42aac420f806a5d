"""Patterns that several kernels share: walking along a row in vectors, and adding up in a fixed order."""

from collections.abc import Callable, Iterator, Sequence

from rayfl.engine.compiled.kernels.language import (
    LANES,
    Value,
    Variable,
    first_lanes,
    loop,
    shuffled,
    smaller,
    vector,
    when,
    where,
)

Lanes = Value | None  # those of a vector that count; None for all
_CHAINS = 4  # sums that grow side by side, since each addition waits for the one before


def along(length: Value, start: Value | int = 0) -> Iterator[tuple[Value, Lanes]]:
    """Each vector of a row, once: its offset, and its lanes."""
    whole = length & -LANES
    for offset in loop(whole, start, LANES):
        yield offset, None
    with when(whole < length):
        yield whole, first_lanes(length - whole)


def overlapping(length: Value) -> Iterator[tuple[Value, Lanes]]:
    """As `along`, for work that may be done twice. The last vector steps back to be whole."""
    with when(length >= LANES):
        for offset in loop(length, step=LANES):
            yield smaller(offset, length - LANES), None
    with when(length < LANES):
        yield length * 0, first_lanes(length)


def totals(length: Value, count: int, terms: Callable[[Value, Lanes], Sequence[Value]]) -> list[Value]:
    """`count` sums along a row. `terms` gives a vector of each for an offset."""
    chains = [[Variable(vector(0.0)) for _ in range(count)] for _ in range(_CHAINS)]
    unrolled = length & -(_CHAINS * LANES)
    for offset in loop(unrolled, step=_CHAINS * LANES):
        for place, chain in enumerate(chains):
            for total, term in zip(chain, terms(offset + place * LANES, None), strict=True):
                total.set(total + term)
    for offset, lanes in along(length, unrolled):
        for total, term in zip(chains[0], terms(offset, lanes), strict=True):
            total.set(total + (term if lanes is None else where(lanes, term, 0.0)))
    return [across((a + b) + (c + d), Value.__add__) for a, b, c, d in zip(*chains, strict=True)]


def across(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """One number from all the lanes: the upper half is combined with the lower, again and again."""
    for half in (8, 4, 2, 1):
        value = combine(shuffled(value, value, range(half)), shuffled(value, value, range(half, 2 * half)))
    return value[0]


def sums_across(values: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum `across` values[i], for up to 16 values. They share the shuffles."""
    width = LANES  # of each value's part of a vector
    while width > 1:
        half = width // 2
        lower = [start + lane for start in range(0, 2 * LANES, width) for lane in range(half)]
        upper = [lane + half for lane in lower]
        pairs = [(values[i], values[min(i + 1, len(values) - 1)]) for i in range(0, len(values), 2)]
        values, width = [shuffled(*pair, lower) + shuffled(*pair, upper) for pair in pairs], half
    return values[0]


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of 16 vectors."""
    half = LANES // 2
    interleaved = [lane + start for lane in range(LANES) for start in (0, LANES)]
    for _ in range(4):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [
            shuffled(*pair, lanes) for pair in pairs for lanes in (interleaved[:LANES], interleaved[LANES:])
        ]
    return list(rows)

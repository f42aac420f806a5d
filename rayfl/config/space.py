"""The values that a sweep tries for one key."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from rayfl.config.limits import LARGEST_INTEGER, MOST_TRIALS, require_at_most
from rayfl.core.errors import InputError
from rayfl.core.options import Options

# A winner this near an end of a continuous range, as a share of it, counts as being at the edge.
_EDGE = 0.1


def _plain(values: Any) -> Any:
    """NumPy's numbers as Python's, which files can hold."""
    if isinstance(values, np.ndarray | np.generic):
        return values.tolist()
    return [_plain(value) for value in values] if isinstance(values, list | tuple) else values


class Range(Options):
    """Exactly one field is set."""

    grid: tuple[Any, ...] | None = Field(None, min_length=1)  # each value equally often
    choice: tuple[Any, ...] | None = Field(None, min_length=1)
    uniform: tuple[float, float] | None = None
    loguniform: tuple[PositiveFloat, PositiveFloat] | None = None
    randint: tuple[int, int] | None = None  # the upper end is left out, as in Ray Tune

    @model_validator(mode="before")
    @classmethod
    def _is_one_kind(cls, given: Any) -> Any:
        if not isinstance(given, dict) or sum(value is not None for value in given.values()) != 1:
            raise InputError(
                f"expected one of {', '.join(cls.model_fields)}, as in {{grid: [0.01, 0.1]}}, not {given!r}"
            )
        return {kind: _plain(values) for kind, values in given.items()}

    @classmethod
    def _unknown_key(cls, key: str, given: Mapping[str, Any], known: set[str]) -> str:
        if isinstance(given[key], Mapping):
            return f"write a searched key in one piece, with a dot before {key}, as in train.lr"
        return super()._unknown_key(key, given, known)

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if (ends := self.ends) and ends[0] >= ends[1]:
            raise InputError(f"the lower end comes first, and must be below the upper one: {list(ends)}")
        for end in self.randint or ():
            require_at_most(abs(end), LARGEST_INTEGER, "an end of randint")
        values = self.values or ()
        require_at_most(len(values), MOST_TRIALS, "the number of values", "Use uniform or randint")
        if repeated := [value for position, value in enumerate(values) if value in values[:position]]:
            raise InputError(f"{repeated[0]!r} is listed twice")
        return self

    @property
    def values(self) -> tuple[Any, ...] | None:
        return self.grid or self.choice

    @property
    def ends(self) -> tuple[float, float] | None:
        return self.uniform or self.loguniform or self.randint

    @property
    def size(self) -> float:
        if self.randint:
            return self.randint[1] - self.randint[0]
        return len(self.values) if self.values else math.inf

    def draw(self, random: np.random.Generator) -> Any:
        if self.values:
            return self.values[random.integers(len(self.values))]
        if self.randint:
            return int(random.integers(*self.randint))
        assert self.ends
        value = (
            math.exp(random.uniform(*np.log(self.ends))) if self.loguniform else random.uniform(*self.ends)
        )
        return self.rounded(value)

    def rounded(self, value: float) -> float:
        """To four digits, which a person can copy."""
        assert self.ends
        return min(max(float(f"{value:.4g}"), self.ends[0]), self.ends[1])

    def edge(self, value: Any) -> str | None:
        """`lower` or `upper`, if `value` lies at that end."""
        if self.values:
            numbers = [v for v in self.values if isinstance(v, int | float) and not isinstance(v, bool)]
            if len(numbers) < 2:
                return None
            is_low, is_high = value == min(numbers), value == max(numbers)
        else:
            place = self._place(value)
            is_low, is_high = place <= _EDGE, place >= 1 - _EDGE
        if is_low:
            return "lower"
        return "upper" if is_high else None

    def _place(self, value: float) -> float:
        """Where the value lies between the ends, from 0 to 1."""
        assert self.ends
        low, high = self.ends
        if self.randint:
            high -= 1  # its upper end is left out
        scale = math.log if self.loguniform else float
        return (scale(value) - scale(low)) / (scale(high) - scale(low)) if high > low else 0.5

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


Space = dict[str, Range]
Point = dict[str, Any]  # a value for each key of a space


def describe(point: Point) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def space_size(space: Space) -> float:
    """How many different points it has."""
    sizes = [values.size for values in space.values()]
    return math.inf if math.inf in sizes else math.prod(sizes)


def grid_size(space: Space) -> int:
    return math.prod(len(values.grid) for values in space.values() if values.grid)

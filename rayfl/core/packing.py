"""How several inputs, and sequences of unequal length, lie in the one row of numbers that a sample has.

A row begins with the inputs of a fixed size and with each sequence's length. The sequences follow, position
by position, padded with zeros. So a batch is cut to its longest sequence by dropping the end of its rows.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

IGNORED = -100  # the label of a position that counts in no loss and no score, as in PyTorch
LARGEST_ID = 2**24  # that float32 holds exactly
UNKNOWN_ID = 1  # in a vocabulary that rayfl has made. 0 is the padding
TABLE = "features"  # the name of the input that has a table's encoded columns
TOKEN_NAMES = re.compile(r"(?i)(input|token|word)[ _]?ids|tokens")

NumberKind = Literal["float32", "int64", "bool"]


@dataclass(frozen=True)
class InputPart:
    name: str
    shape: tuple[int, ...]  # of one sample; for a sequence, of one position
    start: int  # in the row; for a sequence, in a position
    kind: NumberKind = "float32"  # as the source had it
    length_at: int | None = None  # where the row has the length, if this is a sequence

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Packing:
    parts: tuple[InputPart, ...]
    fixed: int  # the numbers before the first position
    step: int = 0  # the numbers of each position

    @property
    def length_columns(self) -> list[int]:
        return [part.length_at for part in self.parts if part.length_at is not None]

    def positions(self, width: int) -> int:
        return (width - self.fixed) // self.step

    def width(self, positions: int) -> int:
        return self.fixed + self.step * positions

    def sequence(self, x: NDArray[Any], part: InputPart) -> NDArray[Any]:
        """A view of that part of all rows, as (rows, positions, numbers)."""
        return x[:, self.fixed :].reshape(len(x), -1, self.step)[:, :, part.start : part.start + part.size]


def kind_of_numbers(dtype: np.dtype[Any]) -> NumberKind:
    if dtype.kind == "b":
        return "bool"
    return "int64" if dtype.kind in "iu" else "float32"


def packed_ids(name: str, ids: NDArray[Any], lengths: NDArray[Any]) -> tuple[NDArray[Any], Packing]:
    """Of one sequence of ids for each row. `ids` has them end to end."""
    x = np.zeros((len(lengths), 1 + lengths.max()), np.float32)
    x[:, 0] = lengths
    x[:, 1:][np.arange(lengths.max()) < lengths[:, None]] = ids
    return x, Packing((InputPart(name, (), 0, "int64", 0),), 1, 1)


def lengths_of(rows: NDArray[Any]) -> NDArray[np.int64]:
    return np.fromiter((len(row) if row.ndim else 0 for row in rows), np.int64, len(rows))


def packing_of(inputs: Mapping[str, NDArray[Any]]) -> tuple[Packing, int]:
    """The packing, and the width of a row. Each input is an array of numbers, or an array of arrays."""
    parts, fixed, step, longest = [], 0, 0, 0
    for name, rows in inputs.items():
        first = np.asarray(rows[0])
        dtypes = {row.dtype for row in rows} if rows.dtype.hasobject else {rows.dtype}
        kind = kind_of_numbers(np.result_type(*dtypes))
        if rows.dtype.hasobject and np.ptp(lengths := lengths_of(rows)):
            parts.append(InputPart(name, first.shape[1:], step, kind, fixed))
            fixed, step, longest = fixed + 1, step + parts[-1].size, max(longest, int(lengths.max()))
        else:
            parts.append(InputPart(name, first.shape, fixed, kind))
            fixed += parts[-1].size
    return Packing(tuple(parts), fixed, step), fixed + step * longest


def packed(inputs: Mapping[str, NDArray[Any]], packing: Packing, width: int) -> NDArray[np.float32]:
    x = np.zeros((len(next(iter(inputs.values()))), width), np.float32)
    for part in packing.parts:
        rows = inputs[part.name]
        if part.length_at is None:
            values = np.stack(list(rows)) if rows.dtype.hasobject else rows
            x[:, part.start : part.start + part.size] = values.reshape(len(x), -1)
        else:
            x[:, part.length_at] = lengths = lengths_of(rows)
            is_filled = np.arange(packing.positions(width)) < lengths[:, None]
            packing.sequence(x, part)[is_filled] = np.concatenate(list(rows)).reshape(-1, part.size)
    return x

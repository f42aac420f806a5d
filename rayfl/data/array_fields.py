"""Inputs that have an array for each sample, of any length, as fields of a table's records.

Such a field has a nested type of its own, which tells it from a column of text.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayfl.core.errors import InputError
from rayfl.core.packing import LARGEST_ID, TABLE, TOKEN_NAMES, Packing, lengths_of, packed, packing_of
from rayfl.data import limits

LISTS = np.dtype([("list", object)])  # a table's column of lists
ARRAYS = np.dtype([("array", object)])


def array_field(rows: Iterable[Any], kind: np.dtype[Any] = ARRAYS) -> NDArray[Any]:
    values = np.fromiter(map(np.asarray, rows), object)
    field = np.empty(len(values), kind)
    _rows_of(field)[:] = values
    return field


def _rows_of(field: NDArray[Any]) -> NDArray[Any]:
    return field[(field.dtype.names or ())[0]]


def array_fields(x: NDArray[Any]) -> dict[str, NDArray[Any]]:
    return {name: _rows_of(x[name]) for name in x.dtype.names or () if x.dtype[name].names}


def plain_columns(x: NDArray[Any]) -> tuple[str, ...]:
    """Those with a number or a word for each sample."""
    return tuple(name for name in x.dtype.names or () if not x.dtype[name].names)


def joined_fields(fields: Sequence[NDArray[Any]]) -> NDArray[Any]:
    kind = LISTS if all(field.dtype == LISTS for field in fields) else ARRAYS
    return array_field(np.concatenate([_rows_of(field) for field in fields]), kind)


def check_array_field(name: str, field: NDArray[Any], place: Callable[[int], str]) -> None:
    """A table's lists may have empty values, like its other cells."""
    rows = _rows_of(field)
    first = next((row for row in rows if row.size), rows[0])
    for number, row in enumerate(rows):
        if not row.size and row.ndim and first.ndim:
            rows[number] = row = np.zeros((0, *first.shape[1:]), first.dtype)
        if row.dtype.kind not in "biuf":
            raise InputError(
                f"{place(number)} has {row.dtype} in {name!r}, not numbers. For text, set data.text."
            )
        if (row.ndim, row.shape[1:]) != (first.ndim, first.shape[1:]):
            raise InputError(
                f"{place(number)} has the shape {row.shape} in {name!r}, but another sample has "
                f"{first.shape}. Only the first axis may differ."
            )
    with np.errstate(over="ignore"):
        numbers = np.concatenate([row.ravel() for row in rows])
        is_wrong = np.isinf(numbers.astype(np.float32)) | (np.isnan(numbers) & (field.dtype != LISTS))
    problem = "a NaN or an infinity in its input"
    if not is_wrong.any() and TOKEN_NAMES.fullmatch(name):
        is_wrong, problem = numbers >= LARGEST_ID, f"an id above the limit of {LARGEST_ID - 1:,}"
    if is_wrong.any():
        ends = np.cumsum([row.size for row in rows])
        raise InputError(f"{place(int(np.searchsorted(ends, is_wrong.argmax(), 'right')))} has {problem}")


def lists_as_columns(x: NDArray[Any]) -> dict[str, NDArray[Any]] | None:
    """The table with a column for each place in its lists. None unless they are vectors of measurements."""
    lists = {name: rows for name, rows in array_fields(x).items() if x.dtype[name] == LISTS}
    are_sequences = any(
        np.ptp(lengths_of(rows)) or (TOKEN_NAMES.fullmatch(name) and rows[0].dtype.kind in "iu")
        for name, rows in lists.items()
    )
    if not lists or are_sequences:
        return None
    columns: dict[str, NDArray[Any]] = {}
    for name in x.dtype.names or ():
        if name in lists:
            flat = np.stack(list(lists[name])).reshape(len(x), -1).astype(np.float64)
            columns |= {f"{name}[{k}]": column for k, column in enumerate(flat.T)}
        else:
            columns[name] = x[name]
        if len(columns) > limits.COLUMNS:
            raise InputError(f"data: there are {len(columns):,} input columns; give 1 to {limits.COLUMNS:,}")
    return columns


def pack(x: NDArray[Any], table: NDArray[Any] | None) -> tuple[NDArray[Any], Packing | None]:
    """One row of numbers for each sample. `table` has the plain columns of `x`, encoded."""
    inputs = array_fields(x)
    if table is not None:
        if TABLE in inputs:
            raise InputError(f"data: the plain columns together are called {TABLE!r}. Rename that column.")
        inputs[TABLE] = table
    for name, rows in inputs.items():
        if rows.dtype.hasobject and len({(row.ndim, row.shape[1:]) for row in rows}) > 1:
            raise InputError(f"data: the input {name!r} has another shape in one file than in another")
    packing, width = packing_of(inputs)
    limits.require_memory(4 * len(x) * width, f"{len(x):,} samples, each padded to {width:,} numbers,")
    rows = packed(inputs, packing, width)
    if np.isnan(rows).any():
        name = next(n for n, own in inputs.items() if any(np.isnan(row).any() for row in own))
        raise InputError(f"data: a list in {name!r} has an empty value, which a sequence cannot have")
    if len(packing.parts) == 1 and not packing.step:
        return rows.reshape(len(x), *(packing.parts[0].shape or (1,))), None
    return rows, packing


def padded_labels(rows: Iterable[Any]) -> NDArray[Any]:
    """Lists of labels, filled up to the longest with NaN."""
    arrays = [np.asarray(row, np.float64) for row in rows]
    if any(row.ndim != 1 for row in arrays):
        raise ValueError("only lists of single labels may differ in length")
    lengths = np.array([len(row) for row in arrays])
    limits.require_memory(8 * len(arrays) * int(lengths.max()), "The labels, each padded to the longest,")
    y = np.full((len(arrays), lengths.max()), np.nan)
    y[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(arrays)
    return y

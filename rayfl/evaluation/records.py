"""Named columns with a row for each client. An entry that is absent, or shorter than others, is NaN."""

from collections.abc import Sequence

import numpy as np

from rayfl.data.dataset import Array

ScoreColumns = dict[str, Array]


def put(sheet: ScoreColumns, length: int, positions: Sequence[int], part: ScoreColumns) -> None:
    """Write the rows of `part` at `positions` of a sheet that has `length` rows."""
    for name, values in part.items():
        old = sheet.get(name, values[:0])
        shape = (length, *np.maximum(old.shape[1:], values.shape[1:]).astype(int))
        if name not in sheet or old.shape != shape:
            sheet[name] = np.full(shape, np.nan if values.dtype.kind == "f" else 0, values.dtype)
            sheet[name][tuple(map(slice, old.shape))] = old
        sheet[name][(slice(None), *map(slice, values.shape[1:]))][list(positions)] = values


def sheet_of(rows: Sequence[ScoreColumns]) -> ScoreColumns:
    sheet: ScoreColumns = {}
    for position, row in enumerate(rows):
        put(sheet, len(rows), [position], {name: np.asarray(value)[None] for name, value in row.items()})
    return sheet


def under(sheet: ScoreColumns, prefix: str) -> ScoreColumns:
    return {name.removeprefix(prefix): sheet[name] for name in sorted(sheet) if name.startswith(prefix)}

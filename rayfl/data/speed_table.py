"""Reads the table of `clock.table`: each client's speed and bandwidth."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from rayfl.core.errors import InputError
from rayfl.data.dataset import Array
from rayfl.data.parts import Part, checked_column
from rayfl.data.sources.delimited import read_csv
from rayfl.data.sources.files import read_parquet
from rayfl.data.sources.layouts import TEXT_SUFFIXES, WORKBOOK_SUFFIXES, suffix_of
from rayfl.data.sources.source import Columns
from rayfl.data.sources.workbook import read_workbook
from rayfl.data.wording import short_list

_COLUMNS = Columns(input=("bandwidth_mb",), label="sample_seconds", client="client", targets=True)
_FORM = "clock.table needs the columns client, sample_seconds and bandwidth_mb, with a row for each client."
# The readers' messages speak of the samples' table, and of the keys under `data`.
_REWORDINGS = {
    r" for data\.\w+": "",
    r", or list the column in data\..*| List it in data\..*": ".",
    r"regression needs numbers as labels": "it must be a number",
    r"and so no label": "and so no number",
    r"holds no samples": "has no rows",
}


def read_speeds(path: Path, names: Array, needed: Array) -> tuple[Array, Array, list[str]]:
    """`sample_seconds` and `bandwidth_mb` by client, and notices. The `needed` clients must have a row."""
    part = _read(path)
    ids = checked_column(part, "client").astype(str).tolist()
    if repeated := [name for name, count in Counter(ids).items() if count > 1]:
        raise InputError(f"clock.table: {path} has several rows for the client {repeated[0]!r}")
    seconds = _positive(part, part.y, "label")
    bandwidth = _positive(part, part.x[part.inputs[0]] if part.x.dtype.names else part.x, "input")
    row_of = {name: row for row, name in enumerate(ids)}
    rows = np.array([row_of.get(name, -1) for name in names.tolist()])
    if len(lacking := names[needed[rows[needed] < 0]]):
        raise InputError(
            f"clock.table: {path} has no row for these clients: {short_list(lacking.tolist())}. "
            f"Its own clients are {short_list(ids)}."
        )
    notices = list(part.notes)
    if strays := sorted(row_of.keys() - set(names.tolist())):
        notices.append(
            f"{path}: the data has no such clients, so their rows are not used: {short_list(strays)}."
        )
    return seconds[rows], bandwidth[rows], notices


def _read(path: Path) -> Part:
    suffix = suffix_of(path)
    if not path.is_file():
        raise InputError(f"clock.table: there is no file {path}")
    if suffix not in (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet"):
        raise InputError(f"clock.table: {path} is of an unknown type. Save it as CSV, .xlsx or Parquet.")
    try:
        if suffix in TEXT_SUFFIXES:
            return read_csv(path, _COLUMNS)
        return read_workbook(path, _COLUMNS) if suffix in WORKBOOK_SUFFIXES else read_parquet(path, _COLUMNS)
    except InputError as error:
        message = str(error)
        for about_samples, plain in _REWORDINGS.items():
            message = re.sub(about_samples, plain, message)
        raise InputError(f"{message}\n{_FORM}") from error


def _positive(part: Part, values: Array, role: str) -> Array:
    if values.dtype.kind not in "iuf" or values.ndim > 1:
        raise InputError(f"clock.table: {part.place(0, role)} does not hold a number")
    if (wrong := ~(np.isfinite(values) & (values > 0))).any():
        raise InputError(f"clock.table: {part.place(wrong.argmax(), role)} needs a number above 0")
    return values.astype(np.float64)

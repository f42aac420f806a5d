"""Reads a CSV or TSV file as people save it. Rows are numbered as a spreadsheet shows them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayfl.core.errors import InputError, reading
from rayfl.core.text import decode_text
from rayfl.data import limits
from rayfl.data.parts import Part
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.numerals import Decimal, with_numbers
from rayfl.data.sources.source import Columns
from rayfl.data.wording import normalize_name, short_list, short_repr

_HEADER_ROWS = 100  # the header is looked for in this many rows
_CHUNK_CELLS = 2**18  # Python's strings are large, so only this many are held at a time
_TOTAL = re.compile(r"(?i)((grand )?totals?|summe|sum|gesamt):?")


class _Header(NamedTuple):
    separator: str
    row: int
    line: int  # the line of text on which the header ends
    names: list[str]
    above: list[str]  # the rows above the header, shortened for a notice


def read_csv(path: Path, columns: Columns, decimal: Decimal | None = None) -> Part:
    content, notes = _read_as_utf8(path)
    place = content.find(b"\0")
    if place >= 0:
        raise InputError(
            f"{path}: line {len(content[: place + 1].splitlines())} has a NUL byte, so this is not plain "
            "text. Save it as CSV in UTF-8."
        )
    header = _find_header(content, columns.label or "label", path)
    if header.above:
        notes.append(
            f"{path}: the header is row {header.row}. Skipped above it: {short_list(header.above, 3)}."
        )
    table, rows = _read_table(content, header, path, notes)
    frame = Frame(table, str(path), columns, path.parent, np.array(rows), tuple(notes)).resolved()
    _refuse_totals(frame)
    return with_numbers(frame, header.separator, decimal).part()


def _read_as_utf8(path: Path) -> tuple[bytes, list[str]]:
    """The file in UTF-8 with its accents composed, and the notices about its encoding."""
    with reading(path, "text"):
        text, notes = decode_text(limits.read_text_file(path, "Save it as Parquet."), path)
    return unicodedata.normalize("NFC", text).encode(), notes


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _find_header(content: bytes, label: str, path: Path) -> _Header:
    """Tries each separator. The best row names the label, has the most filled cells, and comes first."""
    best = None
    best_rank = None
    wanted = normalize_name(label)
    for separator in ",;\t|":
        reader = csv.reader(_lines(content), delimiter=separator, skipinitialspace=True)
        above: list[str] = []
        with suppress(csv.Error):  # under the wrong separator, a long row is one cell that is too long
            for row, cells in enumerate(islice(reader, _HEADER_ROWS), 1):
                names = [cell.strip() for cell in cells]
                filled = [name for name in names if name]
                if not filled:
                    continue
                names_label = any(normalize_name(name) == wanted for name in filled)
                # A sample may have the label's name as a value, but then it usually has numbers too.
                has_numbers = any(name[0].isdigit() and name[-1].isdigit() for name in filled)
                looks_like_header = names_label and not has_numbers and len(filled) > 1
                rank = (names_label, looks_like_header, len(filled), -row)
                if best_rank is None or rank > best_rank:
                    best = _Header(separator, row, reader.line_num, names, above.copy())
                    best_rank = rank
                above.append(short_repr(separator.join(filled)))
    if best is None:
        raise InputError(f"{path} holds no table: it is empty, or its first cell never ends")
    while not best.names[-1]:
        best.names.pop()
    if len(best.names) > limits.COLUMNS:
        raise InputError(f"{path} has {len(best.names):,} columns, but the limit is {limits.COLUMNS:,}")
    return best


def _data_rows(
    content: bytes, header: _Header, path: Path, notes: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its number."""
    lines = islice(_lines(content), header.line, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    row = header.row
    line = 0
    spanning = []
    try:
        for cells in reader:
            row += 1
            if reader.line_num > line + 1:
                spanning.append(str(row))
            line = reader.line_num
            if "".join(cells).strip():
                yield row, cells
    except csv.Error as error:
        raise InputError(
            f"{path}: row {row + 1} has a quote that is not closed at the end of its cell, or a cell that is "
            f"too long ({error})"
        ) from None
    if spanning:  # two stray quotes would otherwise swallow the rows between them unnoticed
        notes.append(f"{path}: a quoted cell spans several lines in these rows: {short_list(spanning)}.")


def _read_table(content: bytes, header: _Header, path: Path, notes: list[str]) -> tuple[pa.Table, list[int]]:
    """The cells as a table of text, and the number of each of its rows in the file."""
    width = len(header.names)
    rows = []
    chunks = []
    pending: list[str] = []
    for row, cells in _data_rows(content, header, path, notes):
        if len(cells) != width:
            if len(cells) < width or "".join(cells[width:]).strip():
                if len(cells) < width:
                    problem = f"ends before the column {header.names[len(cells)]!r}"
                else:
                    problem = (
                        f"goes on after the column {header.names[-1]!r}. Put quotes around a cell that "
                        f"holds {header.separator!r}"
                    )
                raise InputError(
                    f"{path}: row {row} ({short_repr(header.separator.join(cells))}) has {len(cells)} cells, "
                    f"but the header in row {header.row} has {width}: it {problem}."
                )
            del cells[width:]
        if cells[-1].strip() == header.names[-1] and [cell.strip() for cell in cells] == header.names:
            raise InputError(f"{path}: row {row} repeats the header. Remove it.")
        rows.append(row)
        pending += cells
        if len(pending) >= _CHUNK_CELLS:
            chunks.append(pa.array(pending, pa.large_string()))
            pending.clear()
    flat = pa.concat_arrays([*chunks, pa.array(pending, pa.large_string())])
    columns = [pc.utf8_trim_whitespace(flat.take(np.arange(k, len(flat), width))) for k in range(width)]
    return pa.Table.from_arrays(columns, header.names), rows


def _refuse_totals(frame: Frame) -> None:
    """Refuses a last row whose first filled cell is a word such as `Total` that no other row has there."""
    table = frame.content
    last_row = len(table) - 1
    cells = [column[last_row].as_py() for column in table.columns]
    first_filled = next((index for index, cell in enumerate(cells) if cell), 0)
    cell = cells[first_filled]
    if _TOTAL.fullmatch(cell) and table.column(first_filled).index(cell).as_py() == last_row:
        raise InputError(
            f"{frame.place(last_row, table.column_names[first_filled])} has {cell!r}, so this last row looks "
            "like a sum. Remove it or, if it is a sample, move it up."
        )

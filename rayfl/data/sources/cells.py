"""Turns rows of cells into a table. Text files and workbooks both use it.

Rows are numbered as a spreadsheet shows them.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.data import limits
from rayfl.data.features import MISSING
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.source import Columns
from rayfl.data.wording import SUMMARY_WORDS, matching_names, normalize_name, short_list, short_repr

Row = list[str]
# The names of a file that has no header row, or whether it has one. None leaves that to its cells.
HeaderOption = bool | tuple[str, ...] | None
_HEADER_ROWS = 100  # the header is looked for in this many rows
FIRST_ROWS = 2 * _HEADER_ROWS  # and judged by this many
_CHUNK_CELLS = 2**18  # Python's strings are large, so only this many are held at a time
_TOTAL = re.compile(r"(?i)((grand )?totals?|summe|sum|gesamt):?")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Header:
    first_rows: Sequence[Row]
    row: int  # the samples begin after this row
    names: Row
    separator: str  # empty in a workbook
    is_given: bool = False  # whether the names come from the settings

    @property
    def above(self) -> list[Row]:
        """The filled cells of each row that is skipped."""
        rows = self.first_rows[: self.row if self.is_given else self.row - 1]
        return [filled(row) for row in rows if any(row)]

    @property
    def below(self) -> list[Row]:
        return [row for row in self.first_rows[self.row :] if any(row)]

    @property
    def is_first(self) -> bool:
        """Whether no row above it is as wide."""
        return all(len(row) < len(filled(self.names)) for row in self.above)

    def place_of(self, name: str) -> int | None:
        found = matching_names(name, filled(self.names))
        return self.names.index(found[0]) if found else None


def filled(row: Row) -> Row:
    return [cell for cell in row if cell]


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def candidates(first_rows: Sequence[Row], separator: str) -> list[Header]:
    rows = enumerate(first_rows[:_HEADER_ROWS], 1)
    return [Header(first_rows, row, names, separator) for row, names in rows if any(names)]


def best_header(headers: Sequence[Header], label: str) -> Header:
    """The best row names the label, has the most filled cells, and comes first."""

    def rank(header: Header) -> tuple[bool, bool, int, int]:
        names = filled(header.names)
        names_label = header.place_of(label) is not None
        # A sample may have the label's name as a value, but then it usually has numbers too.
        has_numbers = any(name[0].isdigit() and name[-1].isdigit() for name in names)
        return names_label, names_label and not has_numbers and len(names) > 1, len(names), -header.row

    return max(headers, key=rank)


def checked_header(headers: Sequence[Header], label: str, option: HeaderOption, origin: str) -> Header:
    """The best header that is not a sample."""
    best = best_header(headers, label)
    widest = best_header([header for header in headers if header.separator == best.separator], "")
    if option is True:
        return best if best.is_first else widest
    for header in (best, widest):
        if not _is_sample(header, label):
            return header
    shown = short_repr((widest.separator or ",").join(widest.names))
    raise InputError(
        f"{origin} seems to have no header row: row {widest.row} is {shown}. Name its {len(widest.names)} "
        "columns, as in source: {name: FILE, header: [age, sex, label]}. With header: false they are called "
        "1, 2 and so on. If that row is the header, set header: true."
    )


def _is_sample(header: Header, label: str) -> bool:
    names = header.names
    below = [row for row in header.below if len(row) >= len(names) and row != names]
    columns = list(zip(*below, strict=False)) or [()] * len(names)
    recurs = [bool(name) and name in cells for name, cells in zip(names, columns, strict=False)]
    numbers = [name for name in names if is_number(name)]
    place = header.place_of(label)
    if place is not None:
        is_a_name = not is_number(names[place]) and not (recurs[place] and (numbers or all(recurs)))
        if is_a_name or (header.is_first and _count_up(numbers)):
            return False
    if not numbers:
        return sum(recurs) > len(names) / 2
    if len(numbers) == len(filled(names)) and _count_up(numbers) and header.is_first:
        return False
    return not any(
        not is_number(name) and name.lower() not in MISSING and any(map(is_number, cells))
        for name, cells in zip(names, columns, strict=False)
    )


def _count_up(numbers: Row) -> bool:
    """Whether these could name columns, as years do, or pandas' 0, 1, 2."""
    if not all(number.isdecimal() and len(number) < 10 for number in numbers):
        return False
    steps = {int(second) - int(first) for first, second in pairwise(numbers)}
    return steps == {1} or (len(numbers) > 3 and len(steps) == 1 and min(steps) > 0)


def given_header(first_rows: Sequence[Row], names: Sequence[str], separator: str, origin: str) -> Header:
    """For a file with no header row. Without `names`, its columns are called 1, 2 and so on."""
    row = next((row for row, cells in enumerate(first_rows) if len(filled(cells)) > 1), None)
    if row is None:
        raise InputError(f"{origin} holds no table: none of its first rows has two cells")
    # A workbook's rows end at their last filled cell.
    cells = first_rows[row] if separator else max(first_rows, key=len)
    if not any(len(own) >= len(cells) and own[len(cells) - 1] for own in first_rows):
        cells = cells[: max(len(names), len(cells) - 1)]  # each line ends in a separator
    if names and len(names) != len(cells):
        raise InputError(
            f"{origin}: row {row + 1} has {len(cells)} cells, but data.source.header has {len(names)} names"
        )
    if list(map(normalize_name, first_rows[row])) == list(map(normalize_name, names)):
        return Header(first_rows, row + 1, list(names), separator)
    return Header(first_rows, row, list(names or map(str, range(1, len(cells) + 1))), separator, True)


def read_frame(
    rows: Iterable[tuple[int, Row]],
    header: Header,
    columns: Columns,
    path: Path,
    origin: str,
    notes: list[str],
) -> Frame:
    """A resolved frame of text. `rows` has each row below the header that is not blank, with its number."""
    if above := [short_repr((header.separator or ",").join(row)) for row in header.above]:
        start = (
            f"the samples begin in row {header.row + 1}"
            if header.is_given
            else f"the header is row {header.row}"
        )
        notice = f"{origin}: {start}. Skipped above it: {short_list(above, 3)}."
        skips_numbers = any(len(row) > 2 and any(map(is_number, row)) for row in header.above)
        notes.append(Caution(notice) if skips_numbers and not header.is_first else notice)
    table, numbers = _read_table(rows, header, origin)
    frame = Frame(table, origin, columns, path.parent, np.array(numbers), tuple(notes)).resolved()
    _refuse_totals(frame)
    return replace(frame, notes=(*frame.notes, *_summary_row_cautions(frame)))


def _read_table(rows: Iterable[tuple[int, Row]], header: Header, origin: str) -> tuple[pa.Table, list[int]]:
    """The cells as a table of text, and the number of each of its rows in the file."""
    names = list(header.names)
    while not names[-1]:
        names.pop()
    width = len(names)
    if width > limits.COLUMNS:
        raise InputError(f"{origin} has {width:,} columns, but the limit is {limits.COLUMNS:,}")
    numbers = []
    chunks = []
    pending: list[str] = []
    for row, cells in rows:
        if len(cells) != width:
            if len(cells) < width or "".join(cells[width:]).strip():
                raise _wrong_width(row, cells, header, names, origin)
            del cells[width:]
        if cells[-1].strip() == names[-1] and [cell.strip() for cell in cells] == names:
            raise InputError(f"{origin}: row {row} repeats the header. Remove it.")
        numbers.append(row)
        pending += cells
        if len(pending) >= _CHUNK_CELLS:
            chunks.append(pa.array(pending, pa.large_string()))
            pending.clear()
            limits.require_memory(sum(chunk.nbytes for chunk in chunks), f"The cells of {origin}")
    flat = pa.concat_arrays([*chunks, pa.array(pending, pa.large_string())])
    columns = [pc.utf8_trim_whitespace(flat.take(np.arange(k, len(flat), width))) for k in range(width)]
    return pa.Table.from_arrays(columns, names), numbers


def _wrong_width(row: int, cells: Row, header: Header, names: Row, origin: str) -> InputError:
    if len(cells) < len(names):
        problem = f"ends before the column {names[len(cells)]!r}"
    else:
        problem = (
            f"goes on after the column {names[-1]!r}. Name every column, and put quotes around a cell that "
            f"holds {header.separator!r}"
        )
    other = "the first sample" if header.is_given else f"the header in row {header.row}"
    return InputError(
        f"{origin}: row {row} ({short_repr(header.separator.join(cells))}) has {len(cells)} cells, "
        f"but {other} has {len(names)}: it {problem}."
    )


def _refuse_totals(frame: Frame) -> None:
    """Refuses a last row whose first filled cell is a word such as `Total` that no other row has there."""
    last_row = len(frame.content) - 1
    found = _lone_summary_word(frame, last_row)
    if found and _TOTAL.fullmatch(found[1]):
        raise InputError(
            f"{frame.place(last_row, found[0])} has {found[1]!r}, so this last row looks like a sum. "
            "Remove it or, if it is a sample, move it up."
        )


def _summary_row_cautions(frame: Frame) -> list[str]:
    """Words such as `Mean` may be real values, so a row at either end that has one is not refused."""
    rows = len(frame.content)
    for row in (0, *range(max(rows - 5, 1), rows)):
        if rows >= 10 and (found := _lone_summary_word(frame, row)):
            place = frame.place(row, found[0])
            return [Caution(f"{place} has {found[1]!r}. If this row sums up others, remove it.")]
    return []


def _lone_summary_word(frame: Frame, row: int) -> tuple[str, str] | None:
    """The column and text of the row's first filled cell, if it has a summary word that no other row has."""
    for name, column in zip(frame.content.column_names, frame.content.columns, strict=True):
        if cell := column[row].as_py():
            is_lone = SUMMARY_WORDS.fullmatch(cell) and pc.sum(pc.equal(column, cell)).as_py() == 1
            return (name, cell) if is_lone else None
    return None

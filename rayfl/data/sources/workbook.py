"""Reads one sheet of an Excel workbook. Its cells become text, and then go the way of a CSV file's."""

import datetime
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile, is_zipfile

import pyarrow as pa
import pyarrow.compute as pc

from rayfl.core.errors import InputError, reading, suggest
from rayfl.core.notices import Caution
from rayfl.data import limits
from rayfl.data.parts import Part
from rayfl.data.sources.cells import (
    FIRST_ROWS,
    Header,
    HeaderOption,
    Row,
    best_header,
    candidates,
    checked_header,
    filled,
    given_header,
    read_frame,
)
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.numerals import Decimal, with_numbers
from rayfl.data.sources.source import Columns
from rayfl.data.wording import matching_names, short_list

_LAST_ROW = 2**20  # of any sheet
_NOT_COMPUTED = "#(not computed)"
_ERRORS = ("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!")


@dataclass
class _SheetLayout:
    """What openpyxl does not tell when it streams a sheet's values. Rows and columns count from 1."""

    merged: dict[int, dict[int, int]] = field(default_factory=dict)  # first row -> column -> last row
    not_computed: set[str] = field(default_factory=set)  # formulas without a stored result, as `B2`
    hidden_rows: int = 0


def read_workbook(
    path: Path,
    columns: Columns,
    decimal: Decimal | None = None,
    header: HeaderOption = None,
    sheet: str | None = None,
) -> Part:
    from openpyxl import load_workbook  # a slow import, which most runs never need

    label = columns.landmark
    with reading(path, "an Excel workbook"), path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions that openpyxl would not save again
        _check_archive(path)
        with closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
            chosen, notes = _choose_sheet(book.worksheets, sheet, label, path)
            origin = f"{path}, sheet {chosen.title!r}"
            layout = _read_layout(chosen)
            if layout.hidden_rows:
                notes.append(Caution(f"{origin}: {layout.hidden_rows:,} hidden rows are read too."))
            rows = _rows(chosen, layout, decimal or ".", origin)
            first_rows = list(islice(rows, FIRST_ROWS))
            if not candidates(first_rows, ""):
                raise InputError(f"{origin} holds no table in its first rows")
            if header is None or header is True:
                found = checked_header(candidates(first_rows, ""), label, header, origin)
            else:
                found = given_header(first_rows, header or (), "", origin)
            below = _data_rows(chain(first_rows, rows), found, origin, notes)
            frame = read_frame(below, found, columns, path, origin, notes)
    _refuse_failed_formulas(frame)
    return with_numbers(frame, "", decimal).part()


def _check_archive(path: Path) -> None:
    if not is_zipfile(path):
        raise InputError(
            f"{path} is not an .xlsx workbook. It may be cut short, have a password, or be of another type. "
            "Open it, and save it as .xlsx without a password, or as CSV."
        )
    with ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist() if "/media/" not in member.filename)
    limits.require_text_size(size, f"{path}, unpacked,", "Save it as Parquet.")


def _choose_sheet(sheets: list[Any], name: str | None, label: str, path: Path) -> tuple[Any, list[str]]:
    """The named sheet, or else the visible one whose header names the label."""
    by_title = {sheet.title: sheet for sheet in sheets}
    if name is not None:
        if not (found := matching_names(name, by_title)):
            raise InputError(f"data.source.sheet: {path} has no sheet {name!r}. {suggest(name, by_title)}")
        return by_title[found[0]], []
    ranks = {}
    for title, sheet in by_title.items():
        first_rows = list(islice(_rows(sheet, _SheetLayout(), ".", str(path)), FIRST_ROWS))
        if headers := candidates(first_rows, ""):
            header = best_header(headers, label)
            names_label = header.place_of(label) is not None and len(filled(header.names)) > 1
            # A sheet that explains the columns has the label's name too, but not in its first full row.
            is_table = names_label and header.is_first and bool(header.below)
            ranks[title] = (names_label, sheet.sheet_state == "visible", is_table)
    if not ranks:
        raise InputError(f"{path} holds no table: its sheets are empty")
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        problem = "each have" if ranks[best[0]][0] else "do not have"
        raise InputError(
            f"{path}: the sheets {short_list(map(repr, best))} {problem} a column {label!r} for data.label. "
            f"Name the sheet, as in source: {{name: FILE, sheet: {best[0]!r}}}. For one sheet for each "
            "client, list them so as the members of a join."
        )
    notes = []
    if others := [repr(title) for title in ranks if title != best[0]]:
        notes.append(f"{path}: the sheet {best[0]!r} is read, and not {short_list(others)}.")
    return by_title[best[0]], notes


def _read_layout(sheet: Any) -> _SheetLayout:
    from openpyxl.utils import range_boundaries

    merged: dict[int, dict[int, int]] = defaultdict(dict)
    results = {}  # of each formula; None if there is none
    hidden_rows = 0
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                if column and first_row and last_row:
                    merged[first_row][column] = last_row
            elif tag == "row":
                has_values = element.find("*/{*}v") is not None or element.find("*/{*}is") is not None
                hidden_rows += has_values and element.get("hidden") in ("1", "true")
                for cell in element.iterfind("*[{*}f]"):
                    text = cell.findtext("{*}v")
                    results[cell.get("r", "")] = text if text or cell.get("t") == "str" else None
                element.clear()
    # XlsxWriter, and so pandas, stores 0 as the result of every formula.
    are_placeholders = len(results) > 1 and set(results.values()) == {"0"}
    not_computed = {place for place, text in results.items() if text is None or are_placeholders}
    return _SheetLayout(merged, not_computed, hidden_rows)


def _rows(sheet: Any, layout: _SheetLayout, mark: Decimal, origin: str) -> Iterator[Row]:
    """Each row up to its last filled cell. Cells that are merged downwards all get the first one's text."""
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table short
    repeated: dict[int, tuple[int, str]] = {}  # column -> last row, text
    cells = characters = 0
    for number, own in enumerate(sheet.iter_rows(), 1):
        cells += len(own)
        if cells > limits.SHEET_CELLS or number > _LAST_ROW:
            raise InputError(f"{origin} is above the limit of {limits.SHEET_CELLS:,} cells. Save it as CSV.")
        row = ["" if cell.value is None else _text(cell, mark) for cell in own]
        if layout.not_computed:
            for place, cell in enumerate(own):
                if getattr(cell, "coordinate", None) in layout.not_computed:
                    row[place] = _NOT_COMPUTED
        for column, last_row in layout.merged.get(number, {}).items():
            repeated[column] = (last_row, row[column - 1] if column <= len(row) else "")
        repeated = {column: span for column, span in repeated.items() if span[0] >= number}
        if any(row):
            for column, (_, text) in repeated.items():
                row += [""] * (column - len(row))
                row[column - 1] = text
        while row and not row[-1]:
            row.pop()
        characters += sum(map(len, row))
        if characters > limits.TEXT_BYTES:  # a workbook stores a repeated text only once
            limits.require_text_size(characters, f"The text of {origin}", "Save it as Parquet.")
        yield row


def _text(cell: Any, mark: Decimal) -> str:
    value = cell.value
    if isinstance(value, str):
        # Excel stores the carriage return of a line break in this form.
        return unicodedata.normalize("NFC", value.replace("_x000D_", "\r")).strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if value % 1:
            return repr(value).replace(".", mark)
        is_padded = re.fullmatch("00+", cell.number_format or "")  # an id that is shown as 007
        return str(int(value)).zfill(len(cell.number_format) if is_padded else 0)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _data_rows(
    rows: Iterator[Row], header: Header, origin: str, notes: list[str]
) -> Iterator[tuple[int, Row]]:
    """Each row below the header that is not blank, with its number, and with a cell for each name."""
    width = len(header.names)
    beyond = []
    for number, row in islice(enumerate(rows, 1), header.row, None):
        if len(row) > width:
            beyond.append(str(number))
        if any(row[:width]):
            yield number, row[:width] + [""] * (width - len(row))
    if beyond:
        notes.append(
            f"{origin}: cells beyond the last named column are left out, in rows {short_list(beyond)}."
        )


def _refuse_failed_formulas(frame: Frame) -> None:
    for key, name in frame.columns.named():
        column = frame.content[name]
        row = pc.is_in(column, pa.array((_NOT_COMPUTED, *_ERRORS), column.type)).index(True).as_py()
        if key == "ignore" or row < 0:
            continue
        if column[row].as_py() == _NOT_COMPUTED:
            problem = "a formula whose result is not stored. Open the workbook in a spreadsheet and save it"
        else:
            problem = f"the error {column[row].as_py()}. Correct or empty the cell"
        raise InputError(f"{frame.place(row, name)} has {problem}, or list the column in data.ignore.")

"""Reads a CSV, TSV or other text table as people and programs save it."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from rayfl.core.errors import InputError, reading
from rayfl.core.notices import Caution
from rayfl.core.text import decode_text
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
    is_number,
    read_frame,
)
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.numerals import Decimal, with_numbers
from rayfl.data.sources.source import Columns
from rayfl.data.wording import short_list


def read_csv(
    path: Path, columns: Columns, decimal: Decimal | None = None, header: HeaderOption = None
) -> Part:
    content, notes = _read_as_utf8(path)
    place = content.find(b"\0")
    if place >= 0:
        raise InputError(
            f"{path}: line {len(content[: place + 1].splitlines())} has a NUL byte, so this is not plain "
            "text. Save it as CSV in UTF-8."
        )
    if header is None or header is True:
        found = _find_header(content, columns.landmark, header, path)
    else:
        separator = _separator_without_header(content)
        found = given_header(_first_rows(content, separator), header or (), separator, str(path))
    line = _last_line(content, found)
    if _has_row_names(found, next(islice(_lines(content), line, None), "")):
        found = replace(found, names=["", *found.names])
        notes.append(f"{path}: each row has one cell more than the header. The first is taken as its name.")
    rows = _data_rows(content, found, line, path, notes)
    frame = read_frame(rows, found, columns, path, str(path), notes)
    _refuse_unquoted_na(frame, content)
    return with_numbers(frame, found.separator, decimal).part()


def _read_as_utf8(path: Path) -> tuple[bytes, list[str]]:
    """The file in UTF-8 with its accents composed, and the notices about its encoding."""
    with reading(path, "text"):
        text, notes = decode_text(limits.read_text_file(path, "Save it as Parquet."), path)
    return unicodedata.normalize("NFC", text).encode(), notes


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _first_rows(content: bytes, separator: str) -> list[Row]:
    rows = []
    reader = csv.reader(_lines(content), delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):  # under the wrong separator, a long row is one cell that is too long
        for cells in islice(reader, FIRST_ROWS):
            if separator == " " and cells[-1:] == [""]:
                cells.pop()
            if separator == " " and cells[:1] == ["#"]:  # NumPy starts a header so
                cells.pop(0)
            rows.append([cell.strip() for cell in cells])
    return rows


def _last_line(content: bytes, header: Header) -> int:
    """The line of text on which the header ends."""
    reader = csv.reader(_lines(content), delimiter=header.separator, skipinitialspace=True)
    for _ in islice(reader, header.row):
        pass
    return reader.line_num


def _find_header(content: bytes, label: str, option: HeaderOption, path: Path) -> Header:
    headers = [one for mark in ",;\t|" for one in candidates(_first_rows(content, mark), mark)]
    if not headers:
        raise InputError(f"{path} holds no table: it is empty, or its first cell never ends")
    best = best_header(headers, label)
    is_one_cell = len(filled(best.names)) == 1
    # Titles and names have spaces too, so spaces separate cells only where nothing else does.
    if is_one_cell or best.place_of(label) is None:
        spaced = candidates(_first_rows(content, " "), " ")
        other = best_header(spaced or headers, label)
        fitting = sum(len(row) - len(other.names) in (0, 1) for row in other.below)
        if fitting > len(other.below) / 2 and (is_one_cell or other.place_of(label) is not None):
            headers = spaced or headers
    return checked_header(headers, label, option, str(path))


def _separator_without_header(content: bytes) -> str:
    """The first that cuts most rows into one number of cells. Commas come late, since numbers have them."""
    for separator in "\t;|,":
        widths = Counter(len(row) for row in _first_rows(content, separator) if any(row))
        if any(width > 1 and rows > widths.total() / 2 for width, rows in widths.items()):
            return separator
    return " "


def _has_row_names(header: Header, first_line: str) -> bool:
    """R's write.table starts each row with its name, and gives that column no cell in the header."""
    below = header.below
    if header.is_given or {len(row) for row in below} != {len(header.names) + 1}:
        return False
    names = [row[0] for row in below]
    if not any(row[-1] for row in below) or len(set(filled(names))) < len(names):
        return False
    if first_line.startswith('"') or not any(map(is_number, names)):
        return True
    has_points = any("." in cell and is_number(cell) for row in below for cell in row)
    if header.separator == "," and not has_points:  # a decimal comma in each row would add a cell too
        return any(names == [str(start + row) for row in range(len(names))] for start in (0, 1))
    return all(name.isdecimal() for name in names)


def _data_rows(
    content: bytes, header: Header, header_line: int, path: Path, notes: list[str]
) -> Iterator[tuple[int, Row]]:
    """Each row that is not blank, with its number."""
    lines = islice(_lines(content), header_line, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    row = header.row
    line = 0
    spanning = []
    swallows_rows = False
    try:
        for cells in reader:
            row += 1
            if reader.line_num > line + 1:
                spanning.append(str(row))
                swallows_rows |= any(cell.count(header.separator) >= len(cells) - 1 for cell in cells)
            line = reader.line_num
            if "".join(cells).strip():
                yield row, cells
    except csv.Error as error:
        raise InputError(
            f"{path}: row {row + 1} has a quote that is not closed at the end of its cell, or a cell that is "
            f"too long ({error})"
        ) from None
    if spanning:  # two stray quotes would otherwise swallow the rows between them unnoticed
        notice = f"{path}: a quoted cell spans several lines in these rows: {short_list(spanning)}."
        notes.append(Caution(notice) if swallows_rows else notice)


def _refuse_unquoted_na(frame: Frame, content: bytes) -> None:
    """R puts quotes around all text, so a bare NA beside quoted words is certainly an empty cell."""
    for role in ("label", "client", "group"):
        name = getattr(frame.columns, role)
        row = frame.content[name].index("NA").as_py() if name else -1
        if row < 0 or name in frame.columns.categorical or b'"NA"' in content:
            continue
        words = [word for word in frame.content[name].unique()[:20].to_pylist() if word.isalnum()]
        if len(words) > 1 and all(word == "NA" or f'"{word}"'.encode() in content for word in words):
            raise InputError(
                f"{frame.place(row, name)} has no {role}: its NA has no quotes, unlike the other {role}s. "
                "Fill it in, or remove the row."
            )

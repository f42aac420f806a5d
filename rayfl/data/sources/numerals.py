"""Decides which of a CSV file's columns hold numbers, and how the file writes them.

A column that mixes numbers and text is refused, however few of its cells differ.
"""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.data.dataset import Array
from rayfl.data.features import MISSING
from rayfl.data.sources.frame import Frame
from rayfl.data.wording import short_repr

Decimal = Literal[".", ","]
_SPACES = " \u00a0\u202f'’"
_GROUPING: dict[Decimal, str] = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_NUMBER = {
    mark: rf"^[-+−]?((\d+|[1-9]\d?\d?({grouping}\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    for mark, grouping in _GROUPING.items()
}
# These are refused: read as categories, they would lose their order and their size.
_ALMOST_NUMBERS = {
    "a number with a unit": r"^-?[$€£¥] ?-?\d[\d.,]*$|^-?\d[\d.,]*\pZ?[%$€£¥]$",
    "a date": r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ]\d{4}|\d\d?/\d\d?/\d\d)($|[ T])",
}


class _Column:
    """A column's distinct cells. Each boolean array here has one value for each distinct cell."""

    def __init__(self, frame: Frame, name: str) -> None:
        self.frame = frame
        self.name = name
        encoded = frame.content[name].combine_chunks().dictionary_encode()
        self.cells = encoded.dictionary
        self.codes = encoded.indices.to_numpy()  # each row's index into `cells`
        self.fits = {mark: self.has(pattern) for mark, pattern in _NUMBER.items()}
        self.is_number = self.fits["."] | self.fits[","]

    def has(self, pattern: str) -> Array:
        return pc.match_substring_regex(self.cells, pattern).to_numpy(zero_copy_only=False)

    @cached_property
    def is_text(self) -> Array:
        """The cells that are neither a number nor empty."""
        missing = pc.is_in(pc.utf8_lower(self.cells), pa.array(MISSING, self.cells.type))
        return ~self.is_number & ~missing.to_numpy(zero_copy_only=False)

    def describe_first(self, chosen: Array) -> str:
        """The place and the content of the first row that has a chosen cell, for a message."""
        row = chosen[self.codes].argmax()
        return f"{self.frame.place(row, self.name)} has {short_repr(self.cells[self.codes[row]].as_py())}"

    def numbers(self, mark: Decimal) -> Array:
        wrong = self.is_number & ~self.fits[mark]
        if wrong.any():
            raise InputError(f"{self.describe_first(wrong)}, but the file's decimal mark is {mark!r}")
        cells = pc.replace_substring_regex(pc.if_else(self.is_number, self.cells, None), _GROUPING[mark], "")
        cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)[self.codes]


def with_numbers(frame: Frame, separator: str, decimal: Decimal | None) -> Frame:
    """The frame with its numeric inputs as float64. Ids stay text, as do labels unless they are numbers."""
    named = frame.columns
    if named.further_labels:
        frame = _with_truths_as_numbers(frame)
    roles = (named.client, named.group, named.attribute)
    columns = []
    for name in named.input:
        if name not in named.categorical and name not in roles:
            column = _Column(frame, name)
            if _is_numeric(column):
                columns.append(column)
    notes = list(frame.notes)
    # Months and hours have two digits, and are fair numbers. Longer ones with a zero in front are codes.
    decision = "read as a number. List codes in data.categorical."
    codes = _notice_on_first_match(columns, r"^0\d\d+$", decision)
    notes += map(Caution, codes) if codes else _notice_on_first_match(columns, r"^0\d$", decision)
    if named.order and named.order not in (*named.input, *named.text, *named.labels, *roles):
        order = _Column(frame, named.order)
        if order.is_number.any() and not order.is_text.any():
            columns.append(order)
    for name in named.labels:
        if name not in named.categorical:
            label = _Column(frame, name)
            if _label_is_numeric(label):
                columns.append(label)

    mark = decimal or _decimal_mark(columns, separator)
    arrays = frame.content.columns
    places = {name: place for place, name in enumerate(frame.content.column_names)}
    for column in columns:
        values = column.numbers(mark)
        is_class = column.name == named.label and not named.targets
        if is_class and ((values == values.round()) & (abs(values) < 2**53)).all():
            # `1.0` becomes the class "1", so that it matches `1` in the source's other files.
            values = values.astype(np.int64).astype(str)
        arrays[places[column.name]] = pa.array(values)
    if not decimal:
        if mark == ",":
            notes.append(f"{frame.origin} is read with decimal commas.")
        grouped = _notice_on_first_match(
            columns, rf"^[^.,]*{_GROUPING[mark]}\d+$", "whose mark is taken to set off thousands."
        )
        # A workbook has no separator, and its true numbers say nothing of how its texts were typed.
        notes += grouped if separator else map(Caution, grouped)
    content = pa.Table.from_arrays(arrays, frame.content.column_names)
    return replace(frame, content=content, notes=tuple(notes))


def _notice_on_first_match(columns: list[_Column], pattern: str, decision: str) -> list[str]:
    """A notice on the first cell that has the pattern, if any has."""
    for column in columns:
        found = column.has(pattern)
        if found.any():
            return [f"{column.describe_first(found)}, {decision}"]
    return []


def _is_numeric(column: _Column) -> bool:
    advice = "or list the column in data.categorical or data.ignore."
    if not column.is_number.any():
        for kind, pattern in _ALMOST_NUMBERS.items():
            found = column.has(pattern)
            if found.any():
                raise InputError(f"{column.describe_first(found)}, {kind}. Write plain numbers, {advice}")
        return False
    if column.is_text.any():
        if column.is_text[column.codes].sum() > column.is_number[column.codes].sum():
            raise InputError(
                f"{column.describe_first(column.is_number)}, a number among text. Correct it, {advice}"
            )
        raise InputError(
            f"{column.describe_first(column.is_text)}, which is text among numbers. Correct it, {advice}"
        )
    return True


def _with_truths_as_numbers(frame: Frame) -> Frame:
    """Columns of labels that pandas, R or Excel wrote as True and False."""
    content = frame.content
    for name in frame.columns.labels:
        values = pc.index_in(pc.utf8_lower(content[name]), pa.array(["false", "true"], content[name].type))
        if not values.null_count:
            content = content.set_column(
                content.column_names.index(name), name, values.cast(pa.large_string())
            )
    return replace(frame, content=content)


def _label_is_numeric(label: _Column) -> bool:
    if label.frame.columns.targets and label.is_text.any():
        subject = "a list in data.label" if label.frame.columns.further_labels else "regression"
        raise InputError(f"{label.describe_first(label.is_text)}, but {subject} needs numbers as labels")
    if label.is_text.any() or not label.is_number.any():
        return False
    if not label.is_number.all():
        raise InputError(
            f"{label.describe_first(~label.is_number)}, and so no label. Fill it in, or remove the row."
        )
    return label.frame.columns.targets or bool(label.has("[.,]").any())


def _decimal_mark(columns: list[_Column], separator: str) -> Decimal:
    """The decimal mark that the cells show. `1.234` and `1,234` fit both marks, so they may not decide."""
    needs: dict[Decimal, str] = {}  # for each mark, the first cell that fits only that mark
    ambiguous = None
    for column in columns:
        point, comma = column.fits["."], column.fits[","]
        only: dict[Decimal, Array] = {".": point & ~comma, ",": comma & ~point}
        either = point & comma & column.has("[.,]")
        if separator != ";":  # `1.234` is likely to mean 1234 only in a file with semicolons
            only["."] |= either & column.has("[.]")
        for mark, chosen in only.items():
            if mark not in needs and chosen.any():
                needs[mark] = column.describe_first(chosen)
        if ambiguous is None and either.any():
            ambiguous = column.describe_first(either)
    advice = "Say which is the decimal mark, as in source: {name: FILE, decimal: ','}"
    if len(needs) > 1:
        raise InputError(f"{needs[',']}, but {needs['.']}. Write the numbers in one way.")
    if ambiguous and not needs:
        raise InputError(f"{ambiguous}, whose mark may set off decimals or thousands. {advice}")
    return next(iter(needs), ".")

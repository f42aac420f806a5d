"""Decides which of a CSV file's columns hold numbers, and how the file writes them.

A column is never typed by a majority: one that mixes numbers and text is refused.
"""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayfl.core.errors import InputError
from rayfl.data.dataset import Array
from rayfl.data.features import MISSING
from rayfl.data.sources.frame import Frame
from rayfl.data.wording import shortened

Decimal = Literal[".", ","]
_SPACES = " \u00a0\u202f'’"
_GROUPING: dict[Decimal, str] = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_NUMBER = {
    mark: rf"^[-+−]?((\d+|[1-9]\d?\d?({grouping}\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    for mark, grouping in _GROUPING.items()
}
# As categories, these would lose their order and their size.
_ALMOST_NUMBERS = {
    "a number with a unit": r"^-?[$€£¥] ?-?\d[\d.,]*$|^-?\d[\d.,]*\pZ?[%$€£¥]$",
    "a date": r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ]\d{4}|\d\d?/\d\d?/\d\d)($|[ T])",
}


class _Column:
    """Each distinct cell is looked at once."""

    def __init__(self, frame: Frame, name: str) -> None:
        self.frame, self.name = frame, name
        encoded = frame.content[name].combine_chunks().dictionary_encode()
        self.cells, self.codes = encoded.dictionary, encoded.indices.to_numpy()
        self.fits = {mark: self.has(pattern) for mark, pattern in _NUMBER.items()}
        self.numeric = self.fits["."] | self.fits[","]

    def has(self, pattern: str) -> Array:
        return pc.match_substring_regex(self.cells, pattern).to_numpy(zero_copy_only=False)

    @cached_property
    def other(self) -> Array:
        """The cells that are neither a number nor empty."""
        missing = pc.is_in(pc.utf8_lower(self.cells), pa.array(MISSING, self.cells.type))
        return ~self.numeric & ~missing.to_numpy(zero_copy_only=False)

    def first(self, chosen: Array) -> str:
        row = chosen[self.codes].argmax()
        return f"{self.frame.place(row, self.name)} has {shortened(self.cells[self.codes[row]].as_py())}"

    def numbers(self, mark: Decimal) -> Array:
        if (wrong := self.numeric & ~self.fits[mark]).any():
            raise InputError(f"{self.first(wrong)}, but the file's decimal mark is {mark!r}")
        cells = pc.replace_substring_regex(pc.if_else(self.numeric, self.cells, None), _GROUPING[mark], "")
        cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)[self.codes]


def with_numbers(frame: Frame, separator: str, decimal: Decimal | None) -> Frame:
    """The frame with its numeric inputs as float64. Ids stay text, as do labels unless they are numbers."""
    named, notes = frame.columns, list(frame.notes)
    roles = (named.client, named.group, named.attribute)
    inputs = [name for name in named.input if name not in named.categorical and name not in roles]
    columns = [column for name in inputs if _is_numeric(column := _Column(frame, name))]
    notes += _example(columns, r"^0\d+$", "read as a number. List codes in data.categorical.")
    cells = dict(enumerate(frame.content.columns))
    places = {name: place for place, name in enumerate(frame.content.column_names)}
    if (
        named.label
        and named.label not in named.categorical
        and _label_is_numeric(label := _Column(frame, named.label))
    ):
        columns.append(label)
    mark = decimal or _decimal_mark(columns, separator)
    for column in columns:
        numbers = column.numbers(mark)
        is_class = column.name == named.label and not named.targets
        # Classes are text in every file, however this one writes them.
        is_whole = is_class and bool(((numbers == numbers.round()) & (abs(numbers) < 2**53)).all())
        cells[places[column.name]] = pa.array(numbers.astype(np.int64).astype(str) if is_whole else numbers)
    if not decimal:
        notes += [f"{frame.origin} is read with decimal commas."] * (mark == ",")
        notes += _example(
            columns, rf"^[^.,]*{_GROUPING[mark]}\d+$", "whose mark is taken to set off thousands."
        )
    content = pa.Table.from_arrays(list(cells.values()), frame.content.column_names)
    return replace(frame, content=content, notes=tuple(notes))


def _example(columns: list[_Column], pattern: str, decision: str) -> list[str]:
    """A notice on the first cell that has the pattern, if any has."""
    for column in columns:
        if (found := column.has(pattern)).any():
            return [f"{column.first(found)}, {decision}"]
    return []


def _is_numeric(column: _Column) -> bool:
    advice = "or list the column in data.categorical or data.ignore."
    if not column.numeric.any():
        for kind, pattern in _ALMOST_NUMBERS.items():
            if (found := column.has(pattern)).any():
                raise InputError(f"{column.first(found)}, {kind}. Write plain numbers, {advice}")
        return False
    if column.other.any():
        if column.other[column.codes].sum() > column.numeric[column.codes].sum():
            raise InputError(f"{column.first(column.numeric)}, a number among text. Correct it, {advice}")
        raise InputError(f"{column.first(column.other)}, which is text among numbers. Correct it, {advice}")
    return True


def _label_is_numeric(label: _Column) -> bool:
    if label.frame.columns.targets and label.other.any():
        raise InputError(f"{label.first(label.other)}, but regression needs numbers as labels")
    if label.other.any() or not label.numeric.any():
        return False
    if not label.numeric.all():
        raise InputError(f"{label.first(~label.numeric)}, and so no label. Fill it in, or remove the row.")
    return label.frame.columns.targets or bool(label.has("[.,]").any())


def _decimal_mark(columns: list[_Column], separator: str) -> Decimal:
    """The one that some cell needs. `1.234` and `1,234` fit both, with a mark between the thousands."""
    needs: dict[Decimal, str] = {}
    doubt = None
    for column in columns:
        point, comma = column.fits["."], column.fits[","]
        only: dict[Decimal, Array] = {".": point & ~comma, ",": comma & ~point}
        either = point & comma & column.has("[.,]")
        if separator != ";":  # only where semicolons separate is a lone point likely to mark thousands
            only["."] |= either & column.has("[.]")
        for mark, chosen in only.items():
            if mark not in needs and chosen.any():
                needs[mark] = column.first(chosen)
        doubt = doubt or (column.first(either) if either.any() else None)
    advice = "Say which is the decimal mark, as in source: {name: FILE, decimal: ','}"
    if len(needs) > 1:
        raise InputError(f"{needs[',']}, but {needs['.']}. Write the numbers in one way.")
    if doubt and not needs:
        raise InputError(f"{doubt}, whose mark may set off decimals or thousands. {advice}")
    return next(iter(needs), ".")

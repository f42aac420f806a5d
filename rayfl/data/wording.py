"""Helpers that word the notices about a source, and that match the names that people type."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayfl.core.notices import Caution

# What a spreadsheet writes at the start of a row that sums up others.
SUMMARY_WORDS = re.compile(
    r"(?i)((.+ |sub-?)?totals?|sum|summe|gesamt(summe|ergebnis)?|mean|average|mittelwert):?"
)
_PLAIN_NUMBER = re.compile(r"\+?(-?)0*(\d+?)(\.0*)?")
# What word processors make of quotes and hyphens, and the invisible characters that come with pasted text.
_PLAIN_MARKS = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---", "\u00ad\u200b\u200e\u200f\u2060\ufeff"
)


def short_list(items: Iterable[str], most: int = 5) -> str:
    """The first `most` items with commas between them, and a count of the rest."""
    words = list(items)
    if len(words) <= most:
        return ", ".join(words)
    return f"{', '.join(words[:most])} and {len(words) - most:,} more"


def short_repr(text: str) -> str:
    """The text in quotes, cut to 60 characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def normalize_name(name: str) -> str:
    """The name in a form that ignores case, spacing, underscores and how accents are composed."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def matching_names(name: str, present: Collection[str]) -> list[str]:
    """The names that equal `name`, or else those that differ from it only in case and spaces.

    NumPy starts a header with `# `, which is not part of the first name.
    """
    if exact := [other for other in present if other == name]:
        return exact
    wanted = normalize_name(name)
    found = [other for other in present if normalize_name(other) == wanted]
    return found or [other for other in present if normalize_name(other) == f"# {wanted}"]


def is_integer(word: str) -> bool:
    return bool(re.fullmatch("-?[0-9]+", word))


def with_one_spelling(columns: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """The same column of text from several files, with `1.0` as `1` where files differ in that as a whole.

    pandas writes a column of integers so once it has an empty cell.
    """
    if len(columns) < 2:
        return list(columns)
    numbers = [[word for word in set(column.tolist()) if word[-1:].isdigit()] for column in columns]
    if not any(words and all(map(is_integer, words)) for words in numbers):
        return list(columns)
    return [
        np.array([word.removesuffix(".0") for word in column.tolist()], column.dtype)
        if words and all(re.fullmatch(r"-?[0-9]+\.0", word) for word in words)
        else column
        for column, words in zip(columns, numbers, strict=True)
    ]


def similar_name_notices(words: Iterable[str], what: str) -> list[str]:
    """A caution, if two of the words look like two spellings of the same word."""
    seen: dict[str, str] = {}
    for word in words:
        number = _PLAIN_NUMBER.fullmatch(word)
        plain = number[1] + number[2] if number else normalize_name(word).translate(_PLAIN_MARKS).rstrip(".")
        other = seen.setdefault(plain, word)
        if other != word:
            return [
                Caution(
                    f"{other!r} and {word!r} are kept apart as {what}. If they are one, spell them alike."
                )
            ]
    return []


listed = short_list  # its name in release 1
shortened = short_repr  # its name in release 1
folded = normalize_name  # its name in release 1
matches = matching_names  # its name in release 1
look_alikes = similar_name_notices  # its name in release 1

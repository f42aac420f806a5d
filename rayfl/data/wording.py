"""Helpers that word the notices about a source, and that match the names that people type."""

import re
import unicodedata
from collections.abc import Collection, Iterable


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
    """The names that equal `name`, or else those that differ from it only in case and spaces."""
    if exact := [other for other in present if other == name]:
        return exact
    wanted = normalize_name(name)
    return [other for other in present if normalize_name(other) == wanted]


def similar_name_notices(words: Iterable[str], what: str) -> list[str]:
    """A notice, if two of the words look like two spellings of the same word."""
    seen: dict[str, str] = {}
    for word in words:
        other = seen.setdefault(normalize_name(word).rstrip("."), word)
        if other != word:
            return [f"{other!r} and {word!r} are kept apart as {what}."]
    return []


listed = short_list  # its name in release 1
shortened = short_repr  # its name in release 1
folded = normalize_name  # its name in release 1
matches = matching_names  # its name in release 1
look_alikes = similar_name_notices  # its name in release 1

"""Help with the notices about a source, and with matching the names that people type."""

import re
import unicodedata
from collections.abc import Collection, Iterable


def listed(items: Iterable[str], most: int = 5) -> str:
    words = list(items)
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def shortened(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def matches(name: str, present: Collection[str]) -> list[str]:
    """The names that are `name`, or else those that differ from it only in case and spaces."""
    key = folded(name)
    return [other for other in present if other == name] or [o for o in present if folded(o) == key]


def look_alikes(words: Iterable[str], what: str) -> list[str]:
    """A notice, if two of the words may be one that was typed in two ways."""
    seen: dict[str, str] = {}
    for word in words:
        if (other := seen.setdefault(folded(word).rstrip("."), word)) != word:
            return [f"{other!r} and {word!r} are kept apart as {what}."]
    return []

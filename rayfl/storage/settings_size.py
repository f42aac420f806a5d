"""Bounds the size of settings before anything copies, checks or prints them. docs/limits.md states these."""

from collections.abc import Callable, Iterable
from typing import Any

from rayfl.core.errors import InputError

MOST_BYTES = 2_000_000  # of a file
MOST_VALUES = 500_000
MOST_CHARACTERS = 10_000_000
MOST_LEVELS = 50
MOST_DIGITS = 100  # a seed may be a hash of 256 bits, which has 78
_TOO_LARGE = 10**MOST_DIGITS

TOO_DEEP = f"lists and mappings are nested more than {MOST_LEVELS} levels deep, or one contains itself"
TOO_MANY_DIGITS = f"a whole number has more than {MOST_DIGITS} digits"


def over_limit(problem: str) -> InputError:
    return InputError(f"{problem} (see docs/limits.md).")


def check_size(root: Any, parts_of: Callable[[Any], Iterable[Any]], origin: str) -> None:
    """A part that is used several times, as by a YAML alias, counts each time. The count stops at a limit."""
    values = characters = 0

    def count(node: Any, level: int) -> None:
        nonlocal values, characters
        values += 1
        if isinstance(node, str):
            characters += len(node)
        if level > MOST_LEVELS:
            raise over_limit(f"{origin}: {TOO_DEEP}")
        if isinstance(node, int) and abs(node) >= _TOO_LARGE:
            raise over_limit(f"{origin}: {TOO_MANY_DIGITS}")
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            raise over_limit(
                f"{origin}: with every alias written out, there are more than {MOST_VALUES:,} values or "
                f"{MOST_CHARACTERS:,} characters. Keep data in a file of its own"
            )
        if isinstance(node, str | int | float):
            return
        for part in parts_of(node):
            count(part, level + 1)

    count(root, 0)

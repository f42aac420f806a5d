"""Notices are sentences for the user. Most are routine; a `Caution` is not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[str], None]] = []


class Caution(str):
    """A notice of something suspect, which may make a score misleading.

    It stands out in the terminal and the report, and it is written into the table files.
    """

    __slots__ = ()


def prefixed(prefix: str, notice: str) -> str:
    """A notice of the same kind, with `prefix` before it."""
    return type(notice)(prefix + notice)


def announce(text: str) -> None:
    """Tell whoever is watching something about this machine. No folder records it."""
    if _listeners:
        _listeners[-1](text)


@contextmanager
def announcements_to(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()

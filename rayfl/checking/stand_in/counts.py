"""Counts of what would cost time on a GPU. They are no measure of speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Counts:
    launches: int = 0  # of kernels
    copies: int = 0  # to or from the device. The host waits for each, and so for all the kernels before it


_open: list[Counts] = []


@contextmanager
def counting() -> Iterator[Counts]:
    _open.append(Counts())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def note(launches: int = 0, copies: int = 0) -> None:
    for counts in _open:
        counts.launches += launches
        counts.copies += copies

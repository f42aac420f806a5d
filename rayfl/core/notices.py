"""Notices are sentences for the user. Most are routine; a `Caution` is not."""


class Caution(str):
    """A notice of something suspect, which may make a score misleading.

    It stands out in the terminal and the report, and it is written into the table files.
    """

    __slots__ = ()


def prefixed(prefix: str, notice: str) -> str:
    """A notice of the same kind, with `prefix` before it."""
    return type(notice)(prefix + notice)

"""Files that are either whole or absent, whenever the process dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The version of everything in a run folder. Raise it, with a migration, for any change to what is stored.
FORMAT = 1
PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path to write to. It takes the place of `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")

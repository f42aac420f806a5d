"""Files that are either whole or absent, whenever the process dies."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rayfl.core.errors import InputError, RunError

# The version of everything in a run folder. Raise it, with a migration, for any change to what is stored.
FORMAT = 1
PARTIAL_SUFFIX = ".partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class DamagedFileError(RunError):
    pass


class DiskFullError(RunError, OSError):
    pass


class DiskTooSmallError(InputError):
    """A run is refused before it starts."""


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a full disk as such, however the library that met it words it."""
    try:
        yield
    except Exception as error:
        is_full = getattr(error, "errno", None) in _NO_ROOM
        if is_full or any(f"(os error {number})" in str(error) for number in _NO_ROOM):
            raise DiskFullError(
                f"there is no room left on the disk that holds {folder}. What was saved before is whole: "
                "free some space, and give the command again. With the same folder as --out, a run resumes."
            ) from error
        raise


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path to write to. It takes the place of `path` once it is safely on disk."""
    scratch = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.touch()
            mode = scratch.stat().st_mode
            yield scratch
            if scratch.stat().st_mode != mode:  # safetensors makes files that only their owner can read
                scratch.chmod(mode)
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")

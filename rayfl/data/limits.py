"""Limits on the size of a source. They are checked before any time or memory is spent on it."""

import os
from pathlib import Path

from rich.filesize import decimal

from rayfl.core.errors import InputError

TEXT_BYTES = 2**30
COLUMNS = 10_000
CATEGORIES = 1_000
CLASSES = 50_000
NAME_CHARACTERS = 256  # of a label or an id
# Building a federation copies its samples once. Windows has no sysconf, and so no limit.
MEMORY_BYTES = (
    os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2 if hasattr(os, "sysconf") else 2**63
)


def require_memory(size: int, what: object, advice: str = "Use a part of the data.") -> None:
    if size > MEMORY_BYTES:
        raise InputError(
            f"{what} would take {decimal(size)}, but the limit is half of this machine's memory, "
            f"{decimal(MEMORY_BYTES)}. {advice}"
        )


def read_text_file(path: Path, advice: str) -> bytes:
    size = path.stat().st_size
    if size > TEXT_BYTES:
        raise InputError(f"{path} has {size:,} bytes, but the limit for a text file is 1 GiB. {advice}")
    return path.read_bytes()


require_room = require_memory  # its name in release 1

"""Limits on the size of a source. They are checked before any time or memory is spent on it."""

import gzip
from pathlib import Path

from rich.filesize import decimal

from rayfl.core.errors import InputError
from rayfl.core.machine import usable_memory

TEXT_BYTES = 2**30
SHEET_CELLS = 20_000_000
COLUMNS = 10_000
CATEGORIES = 1_000
CLASSES = 50_000
NAME_CHARACTERS = 256  # of a label or an id
MEMORY_BYTES = usable_memory() // 2  # building a federation copies its samples once
ROW_BYTES = 40  # beside its input, a sample has a label, an owner and places in several orders


def require_memory(size: int, what: object, advice: str = "Use a part of the data.") -> None:
    if size > MEMORY_BYTES:
        amount = decimal(size) if size < 10**24 else "more than any machine has"
        raise InputError(
            f"{what} would take {amount}, but the limit is half of the memory that this process may use, "
            f"{decimal(MEMORY_BYTES)}. {advice}"
        )


def require_text_size(size: int, what: object, advice: str) -> None:
    if size > TEXT_BYTES:
        raise InputError(
            f"{what} has over {TEXT_BYTES:,} bytes, but the limit for a text file is 1 GiB. {advice}"
        )
    require_memory(2 * size, what, advice)  # as bytes and as text


def read_text_file(path: Path, advice: str) -> bytes:
    """The file's bytes, unpacked if its name ends in .gz."""
    require_text_size(path.stat().st_size, path, advice)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        # The size that a gzip file states is only the lowest 32 bits, so it is measured first.
        while file.read(2**24):
            require_text_size(file.tell(), f"{path}, unpacked,", advice)
        file.seek(0)
        return file.read()


require_room = require_memory  # its name in release 1

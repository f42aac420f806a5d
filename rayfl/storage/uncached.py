"""Appends to a file past the system's cache, where that is possible.

Filling the cache takes several times the CPU time of the write itself, and the actors need those cores.
"""

import mmap
import os
from contextlib import suppress
from typing import BinaryIO

BLOCK_BYTES = 2**22  # a multiple of any disk's sector


class UncachedWriter:
    """The file's whole blocks go straight to the disk, and the rest is written as usual."""

    def __init__(self, file: BinaryIO) -> None:
        """`file` is open for appending."""
        self._file, self._block = file, memoryview(mmap.mmap(-1, BLOCK_BYTES))  # it has to begin on a page
        self._start = self._end = file.tell() % BLOCK_BYTES

    def write(self, content: bytes | memoryview) -> int:
        left = memoryview(content)
        while left:
            size = min(len(left), BLOCK_BYTES - self._end)
            self._block[self._end : self._end + size], left = left[:size], left[size:]
            self._end += size
            if self._end == BLOCK_BYTES:
                self.flush()
        return len(content)

    def flush(self) -> None:
        if self._end - self._start == BLOCK_BYTES and hasattr(os, "O_DIRECT"):
            # Some file systems refuse. Any other fault comes up again below.
            with suppress(OSError), open(self._file.name, "ab", 0, opener=_open_direct) as direct:
                self._start += direct.write(self._block)
        self._file.write(self._block[self._start : self._end])
        self._file.flush()
        self._start = self._end = self._end % BLOCK_BYTES


def _open_direct(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_DIRECT)

"""Memory that the processes of one Linux machine share, for large states, models and sums.

As Ray objects, these cost several messages each, which takes longer than a small client's training. Here the
driver owns files that exist only in memory, and that go when the driver does. It lends slots of them to the
client actors. The files are sparse, so only what is written takes room.
"""

import mmap
import os
import sys
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil

from rayfl.data.dataset import Array

_HEADROOM = 8  # a new slot has room for so many times what is expected
_FIRST_SLOTS = 32
_POPULATE_READ = 22  # for `madvise`, since Linux 5.14. Python has no name for it


class SharedFile(NamedTuple):
    """A file or a pipe that has no name, as another process can find it."""

    path: str
    inode: int  # once the file is gone, its path may lead to another

    @classmethod
    def of(cls, descriptor: int) -> "SharedFile":
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino)

    def open(self, flags: int) -> int:
        descriptor = os.open(self.path, flags)
        if os.fstat(descriptor).st_ino != self.inode:
            os.close(descriptor)
            raise FileNotFoundError(self.path)
        return descriptor


class _Mapping:
    def __init__(self, file: SharedFile) -> None:
        with os.fdopen(file.open(os.O_RDWR), "r+b") as opened:
            self._memory = mmap.mmap(opened.fileno(), 0)
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self._touched: dict[int, int] = {}  # how many bytes, by their start

    def block(self, start: int, size: int) -> Array:
        if size > self._touched.get(start, 0):
            self._touched[start] = size
            with suppress(OSError):  # without it, each page faults by itself
                self._memory.madvise(_POPULATE_READ, start, size)
        return self._bytes[start : start + size]


_mappings: dict[SharedFile, _Mapping] = {}


def forget_shared_files() -> None:
    """A file keeps its memory for as long as any process has it mapped."""
    _mappings.clear()


class SharedSlot(NamedTuple):
    file: SharedFile
    start: int
    room: int

    def block(self, size: int) -> Array:
        """Its first bytes. It raises `OSError` if the file is out of this process's reach."""
        assert size <= self.room
        if self.file not in _mappings:
            _mappings[self.file] = _Mapping(self.file)
        return _mappings[self.file].block(self.start, size)

    def block_to_fill(self, size: int) -> Array | None:
        """None if that is too large, or the file is out of reach."""
        try:
            return self.block(size) if size <= self.room else None
        except OSError:
            return None


_NO_ROOM = SharedSlot(SharedFile("", 0), 0, 0)


class SharedMemory:
    """The driver's end. A slot that is not released is never lent again, as its actor may still write."""

    def __init__(self) -> None:
        self._free: list[SharedSlot] = []
        self._lent = 0  # of new slots
        self._unused = _NO_ROOM  # the rest of the newest file

    @classmethod
    def create(cls) -> "SharedMemory | None":
        """None on a system that has no such files, or where the unused room would count towards a limit."""
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            return None
        return cls() if psutil.Process().rlimit(psutil.RLIMIT_AS)[0] == psutil.RLIM_INFINITY else None

    def lend(self, expected_bytes: int) -> SharedSlot:
        while self._free:
            if (slot := self._free.pop()).room >= expected_bytes:
                return slot
        room = (_HEADROOM * expected_bytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        if self._unused.room < room:
            try:
                self._unused = self._new_file(room * max(self._lent, _FIRST_SLOTS))
            except OSError:  # as under a limit on the size of files
                return _NO_ROOM
        file, start, left = self._unused
        self._unused, self._lent = SharedSlot(file, start + room, left - room), self._lent + 1
        return SharedSlot(file, start, room)

    def release(self, slot: SharedSlot) -> None:
        self._free.append(slot)

    def release_with(self, holder: object, slot: SharedSlot) -> None:
        """Once nothing refers to `holder`. Until then, the files stay open."""
        weakref.finalize(holder, self.release, slot)

    def _new_file(self, size: int) -> SharedSlot:
        descriptor = os.memfd_create("rayfl")
        file = SharedFile.of(descriptor)
        try:
            os.ftruncate(descriptor, size)
            _mappings[file] = _Mapping(file)
        except OSError:
            os.close(descriptor)
            raise
        weakref.finalize(self, _close, descriptor, file)
        return SharedSlot(file, 0, size)


def _close(descriptor: int, file: SharedFile) -> None:
    _mappings.pop(file, None)
    os.close(descriptor)

"""Large client states in memory that the processes of one Linux machine share.

As Ray objects, states cost several messages each, which takes longer than a small client's training. Here the
driver owns files that exist only in memory, and that go when the driver does. A client actor writes each
state into the slot that the driver has lent it. The files are sparse, so only what is written takes room.
"""

import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rayfl.core.tensors import Tensors
from rayfl.storage.saved_states import (
    LEAST_STORED_BYTES,
    SavedState,
    StateReference,
    StatesLostError,
    memory_of,
)
from rayfl.storage.segments import read_record, record_parts

_SLOT_BYTES = 2**36
_FILES = 32  # only one process at a time can write to each


class StateSlot(NamedTuple):
    path: str
    inode: int  # once the file is gone, its path may lead to another
    number: int

    def put(self, tensors: Tensors) -> "SharedState | None":
        """For CPU tensors. None if the state is too small or too large, or the file is out of reach."""
        memory = memory_of(tensors)
        if not LEAST_STORED_BYTES <= memory < _SLOT_BYTES:
            return None
        try:
            with self.opened("r+b") as file:
                file.writelines(record_parts(dict(sorted(tensors.items()))))
        except OSError:
            return None
        return SharedState(self, memory)

    @contextmanager
    def opened(self, mode: str) -> Iterator[BinaryIO]:
        with Path(self.path).open(mode) as file:
            if os.fstat(file.fileno()).st_ino != self.inode:
                raise FileNotFoundError(self.path)
            file.seek(self.number * _SLOT_BYTES)
            yield file  # type: ignore[misc]


@dataclass
class SharedState(StateReference):
    slot: StateSlot
    memory: int

    def load(self) -> Tensors:
        try:
            with self.slot.opened("rb") as file:
                return read_record(file)
        except OSError as error:
            raise StatesLostError from error

    def copy(self) -> Tensors:
        return self.load()


class StateFiles:
    """The driver's end. A slot that is not taken back is never lent again, as its actor may still write."""

    def __init__(self, descriptors: list[int]) -> None:
        self._files = [(f"/proc/{os.getpid()}/fd/{one}", os.fstat(one).st_ino) for one in descriptors]
        for descriptor in descriptors:
            weakref.finalize(self, os.close, descriptor)
        self._memory: dict[StateSlot, int] = {}  # a slot keeps the room of the largest state that it has held
        self._free: list[StateSlot] = []

    @classmethod
    def create(cls) -> "StateFiles | None":
        """None on a system that has no such files."""
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            return cls([os.memfd_create("rayfl-states") for _ in range(_FILES)])
        return None

    def lend(self) -> StateSlot:
        if self._free:
            return self._free.pop()
        number, file = divmod(len(self._memory), len(self._files))
        slot = StateSlot(*self._files[file], number)
        self._memory[slot] = 0
        return slot

    def take_back(self, slots: Mapping[int, StateSlot], states: Mapping[int, SavedState]) -> None:
        """Both are by client. A slot that holds a state is free again once nothing refers to that state."""
        for client, slot in slots.items():
            if isinstance(state := states.get(client), SharedState):
                state.memory = self._memory[slot] = max(self._memory[slot], state.memory)
                weakref.finalize(state, self._release, slot)
            else:
                self._release(slot)

    def _release(self, slot: StateSlot) -> None:
        """A state's finalizer holds this method, and so keeps the files open."""
        self._free.append(slot)

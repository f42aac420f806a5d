"""Binds memory to a program's slots, and calls the kernels.

A program names its memory by slots, such as a tensor's weights. Each call binds the slots anew, so one
program serves every client. What a program needs only while it runs is scratch memory, which is one more
slot.
"""

import ctypes
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayfl.core.heartbeat import beat
from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels.kernel import KERNELS, STEP_SLOT, STEP_WORDS
from rayfl.engine.compiled.kernels.library import Run, host_kernels

Bound = dict[Any, Tensor | Array]  # by the slots' keys

SCRATCH = "scratch"
WIDTHS = {"float32": 4, "uint8": 1, "bool": 1, "int64": 8, "int32": 4}
_TORCH_TYPES = {kind: getattr(torch, kind) for kind in WIDTHS}


class ProgramError(Exception):
    """A fault of rayfl's own, which was caught before it could touch the wrong memory."""


class Slot(NamedTuple):
    key: Hashable  # a role, or a role and the name of a tensor
    kind: str
    size: int  # the fewest numbers that may be bound to it
    succeeds: Hashable = None  # the key of a slot that gets this one's memory after a call's first step


STEP_RECORD = Slot("step", "int64", STEP_WORDS)


@dataclass(slots=True)
class _Need:
    """What a slot asks of its memory, in the form that is quickest to check."""

    slot: Slot
    key: Hashable
    dtype: torch.dtype
    size: int  # in bytes
    array: Array | None = None  # the last one that was bound, which cannot have moved
    words: tuple[int, int] = (0, 0)  # its address and its size


@dataclass(slots=True)
class KernelCall:
    """A call that is ready to be made."""

    run: Run
    steps: int
    records: int
    tables: "array[int]"  # the slots of the first step, and then those of the later ones
    memory: object  # which has to live as long as these addresses
    places: Mapping[Hashable, list[tuple[int, Slot]]]  # of each key's slots in the first step's table

    def rebound(self, changes: Mapping[Any, Array]) -> "KernelCall":
        """The same call with other arrays, each of the old one's size. No slot may succeed theirs."""
        tables, later = self.tables[:], len(self.tables) // 2
        for key, value in changes.items():
            for place, slot in self.places.get(key, ()):
                address, size = _words_of_array(slot, value)
                if size != tables[place + 1]:
                    raise _misfit(slot, value)
                tables[place] = tables[later + place] = address
        return KernelCall(self.run, self.steps, self.records, tables, (self, changes), self.places)

    def __call__(self) -> None:
        beat()
        first, words = self.tables.buffer_info()
        if failed := self.run(self.steps, self.records, first, first + words // 2 * self.tables.itemsize):
            [name] = (kernel.emit.__name__ for kernel in KERNELS if kernel.number == failed)
            raise ProgramError(f"the kernel {name} reached outside a buffer")


class Slots:
    """The slots that some programs share, which are bound together."""

    def __init__(self) -> None:
        self._numbers: dict[Slot, int] = {}
        self._successions: list[tuple[int, int]] = []
        self._needs: list[_Need] = []  # in the order of the numbers
        self._places: dict[Hashable, list[tuple[int, Slot]]] = {}
        self._run = host_kernels()

    def number(self, slot: Slot) -> int:
        if slot == STEP_RECORD:
            return STEP_SLOT
        if slot not in self._numbers:
            self._numbers[slot] = number = STEP_SLOT + 1 + len(self._numbers)
            self._needs.append(_Need(slot, slot.key, _TORCH_TYPES[slot.kind], slot.size * WIDTHS[slot.kind]))
            # A new dict, since earlier calls have no place for this slot.
            self._places = self._places | {slot.key: [*self._places.get(slot.key, ()), (2 * number, slot)]}
            if slot.succeeds:
                self._successions.append((self.number(Slot(slot.succeeds, slot.kind, slot.size)), number))
        return self._numbers[slot]

    def bind(
        self, steps: int, count: int, bound: Mapping[Any, Tensor | Array], owner: object
    ) -> "KernelCall":
        """`steps` is the address of `count` records in `owner`. The caller has checked the rows."""
        words = [0, 0, 0, STEP_WORDS * WIDTHS["int64"]]
        for need in self._needs:
            value = bound[need.key]
            if value is need.array:
                words += need.words
            elif isinstance(value, np.ndarray):
                need.array, need.words = value, _words_of_array(need.slot, value)
                words += need.words
            elif (
                value.dtype is need.dtype
                and (size := value.nbytes) >= need.size
                and value.is_contiguous()
                and value.is_cpu
            ):
                words += value.data_ptr(), size
            else:
                raise _misfit(need.slot, value)
        later = words.copy()
        for old, new in self._successions:
            later[2 * old] = words[2 * new]
        memory = list(bound.values()), owner
        return KernelCall(self._run, steps, count, array("q", words + later), memory, self._places)


def _words_of_array(slot: Slot, value: Array) -> tuple[int, int]:
    if value.dtype != slot.kind or not value.flags.c_contiguous or value.size < slot.size:
        raise _misfit(slot, value)
    if value.flags.writeable and value.size:  # several times as quick as `value.ctypes`
        return ctypes.addressof(ctypes.c_char.from_buffer(value.data)), value.nbytes
    return value.ctypes.data, value.nbytes


def _misfit(slot: Slot, value: Tensor | Array) -> ProgramError:
    return ProgramError(
        f"{slot.key} needs {slot.size} contiguous numbers of {slot.kind}, "
        f"but got the shape {tuple(value.shape)} of {value.dtype}"
    )

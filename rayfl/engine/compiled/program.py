"""Assembles calls of kernels into programs, and runs them. No kernel gets an offset that was not checked here.

A program names its memory by slots, such as a tensor's weights. Each call binds the slots anew, so one program
serves every client. What a program needs only while it runs is scratch memory, which is one more slot.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels.kernel import KERNELS, STEP_SLOT, STEP_WORDS, WHOLE_SLOT, Kernel
from rayfl.engine.compiled.kernels.library import host_kernels
from rayfl.engine.compiled.scratch import Scratch, Use, place_scratch

SCRATCH = "scratch"
_TORCH_TYPES = {"float32": torch.float32, "uint8": torch.uint8, "int64": torch.int64}
_WIDTHS = {"float32": 4, "uint8": 1, "int64": 8, "int32": 4}


class ProgramError(Exception):
    """A fault of rayfl's own, which was caught before it could touch the wrong memory."""


class Slot(NamedTuple):
    key: Hashable  # a role, or a role and the name of a tensor
    kind: str
    size: int  # the fewest numbers that may be bound to it


class Buffer(NamedTuple):
    memory: Slot | Scratch
    offset: int = 0

    def at(self, offset: int) -> "Buffer":
        return Buffer(self.memory, self.offset + offset)


def slot(key: Hashable, size: int = 0, kind: str = "float32") -> Buffer:
    return Buffer(Slot(key, kind, size))


STEP = slot("step", STEP_WORDS, "int64")
ROWS = slot("rows", kind="int64")


class Slots:
    """The slots that some programs share, which are bound together."""

    def __init__(self) -> None:
        self._numbers: dict[Slot, int] = {}
        self._run = host_kernels()

    def number(self, slot: Slot) -> int:
        if slot == STEP.memory:
            return STEP_SLOT
        return self._numbers.setdefault(slot, STEP_SLOT + 1 + len(self._numbers))

    def run(self, steps: Array, bound: Mapping[Any, Tensor | Array]) -> None:
        """`steps` has a record for each step. The caller has checked the rows, labels and scratch memory."""
        words = [0, 0, 0, 8 * STEP_WORDS]
        for key, kind, size in self._numbers:
            value = bound[key]
            if isinstance(value, Tensor):
                is_fit = value.dtype is _TORCH_TYPES[kind] and value.is_contiguous() and value.is_cpu
                words += value.data_ptr(), value.nbytes
            else:
                is_fit = value.dtype == kind and value.flags.c_contiguous
                words += value.ctypes.data, value.nbytes
            if not is_fit or words[-1] < size * _WIDTHS[kind]:
                raise ProgramError(
                    f"{key} must have {size} contiguous {kind}, not {value.shape} {value.dtype}"
                )
        table = np.array(words, np.int64)
        if failed := self._run(steps.ctypes.data, len(steps), table.ctypes.data):
            [name] = (kernel.emit.__name__ for kernel in KERNELS if kernel.number == failed)
            raise ProgramError(f"the kernel {name} reached outside a buffer")


@dataclass(frozen=True)
class Program:
    addresses: list[int]  # of its parts, for a step's record
    scratch_size: int
    _arrays: list[Array] = field(repr=False)  # the memory behind those addresses


class _Pointer(NamedTuple):
    target: Buffer | Array | None
    kind: str
    reach: int


class Assembler:
    def __init__(self) -> None:
        self._instructions: list[tuple[Kernel, list[int | _Pointer]]] = []
        self._uses: list[Use] = []
        self._starts = [0]

    def emit(self, kernel: Kernel, **given: Any) -> None:
        """A pointer is a `Buffer`, an array of constants, or is left out."""
        for name, kind in kernel.parameters.items():
            if kind == "int32":
                given[name] = _table(given[name])
                given[f"{name}_length"] = len(given[name])
        if unknown := given.keys() - kernel.parameters.keys():
            raise ProgramError(f"{kernel.emit.__name__} takes no {min(unknown)}")
        reach = kernel.reach(SimpleNamespace(**given))
        arguments: list[int | _Pointer] = []
        for name, kind in kernel.parameters.items():
            value = given.get(name)
            if kind == "int":
                if value is None or value < 0:
                    raise ProgramError(f"{kernel.emit.__name__} got {value} for {name}")
                arguments.append(int(value))
            elif value is None:
                arguments.append(_Pointer(None, kind, 0))
            else:
                pointer = _Pointer(value, kind, len(value) if kind == "int32" else int(reach[name]))
                arguments.append(_checked(pointer, f"{name} of {kernel.emit.__name__}"))
        self._instructions.append((kernel, arguments))
        scratch = {
            n: v.memory for n, v in given.items() if isinstance(v, Buffer) and isinstance(v.memory, Scratch)
        }
        self._uses.append(
            Use(tuple(scratch.values()), scratch.get("out"), scratch.get(kernel.may_overwrite or ""))
        )

    def begin_part(self) -> None:
        """What follows is a second part. It runs separately, after the first, and any number of times."""
        self._starts.append(len(self._instructions))

    def finish(self, slots_by_part: Sequence[Slots]) -> Program:
        offsets, scratch_size = place_scratch(self._uses, self._starts[-1])
        constants: list[Array] = []

        def words_of(argument: int | _Pointer, slots: Slots) -> Sequence[int]:
            if isinstance(argument, int):
                return (argument,)
            target, kind, reach = argument
            if target is None:
                return 0, 0, 0
            if not isinstance(target, Buffer):
                constants.append(target)
                return 0, target.ctypes.data, reach
            if isinstance(target.memory, Slot):
                return slots.number(target.memory), target.offset * _WIDTHS[kind], reach
            offset = offsets[target.memory] + target.offset
            return slots.number(Slot(SCRATCH, kind, 0)), offset * _WIDTHS[kind], reach

        parts = []
        for slots, (start, stop) in zip(
            slots_by_part, pairwise([*self._starts, len(self._uses)]), strict=False
        ):
            words = [stop - start]
            for kernel, arguments in self._instructions[start:stop]:
                words.append(kernel.number)
                for argument in arguments:
                    words += words_of(argument, slots)
            parts.append(np.array(words, np.int64))
        return Program([part.ctypes.data for part in parts], scratch_size, [*parts, *constants])


def constants(*values: float) -> Array:
    return np.array(values, np.float32)


def _table(offsets: Array) -> Array:
    if not offsets.size or offsets.min() < 0 or offsets.max() >= 2**31:
        raise ProgramError("a table is empty, or has an offset that is negative or too large")
    return np.ascontiguousarray(offsets, np.int32).ravel()


def _checked(pointer: _Pointer, name: str) -> _Pointer:
    target, kind, reach = pointer
    assert target is not None
    if isinstance(target, Buffer):
        is_fit = target.memory.kind == kind and target.offset >= 0
        room = target.memory.size - target.offset
    else:
        is_fit, room = target.dtype == kind and target.flags.c_contiguous, target.size
    if not is_fit or not WHOLE_SLOT <= reach <= room:
        raise ProgramError(f"{name} needs {reach} numbers of {kind}, which its buffer does not have")
    return pointer

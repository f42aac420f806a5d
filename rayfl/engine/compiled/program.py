"""Assembles calls of kernels into programs. No kernel gets an offset that was not checked here."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels.kernel import WHOLE_SLOT, Kernel
from rayfl.engine.compiled.scratch import Scratch, Use, place_scratch
from rayfl.engine.compiled.slots import SCRATCH, STEP_RECORD, WIDTHS, ProgramError, Slot, Slots


class Buffer(NamedTuple):
    memory: Slot | Scratch
    offset: int = 0

    def at(self, offset: int) -> "Buffer":
        return Buffer(self.memory, self.offset + offset)


def slot(key: Hashable, size: int = 0, kind: str = "float32", succeeds: Hashable = None) -> Buffer:
    return Buffer(Slot(key, kind, size, succeeds))


STEP = Buffer(STEP_RECORD)
ROWS = slot("rows", kind="int64")


@dataclass(frozen=True)
class AssembledProgram:
    addresses: list[int]  # of its parts, for a step's record
    scratch_size: int
    _arrays: list[Array] = field(repr=False)  # the memory behind those addresses


class _Operand(NamedTuple):
    target: Buffer | Array | None
    kind: str
    reach: int


_Argument = int | _Operand | list[_Operand]


class Assembler:
    def __init__(self) -> None:
        self._instructions: list[tuple[Kernel, list[_Argument]]] = []
        self._uses: list[Use] = []
        self._starts = [0]

    def emit(self, kernel: Kernel, **given: Any) -> None:
        """A pointer is a `Buffer`, an array of constants, or is left out. A list holds only slots."""
        for name, kind in kernel.parameters.items():
            if kind == "int32":
                given[name] = _table(given[name])
                given[f"{name}_length"] = len(given[name])
        if unknown := given.keys() - kernel.parameters.keys():
            raise ProgramError(f"{kernel.emit.__name__} takes no {min(unknown)}")
        reach = kernel.reach(SimpleNamespace(**given))
        arguments: list[_Argument] = []
        for name, kind in kernel.parameters.items():
            value = given.get(name)
            if kind == "int":
                if value is None or value < 0:
                    raise ProgramError(f"{kernel.emit.__name__} got {value} for {name}")
                arguments.append(int(value))
            elif kind == "buffers":
                listed = (
                    _Operand(one, "float32", size) for one, size in zip(given[name], reach[name], strict=True)
                )
                arguments.append([_checked(one, f"{name} of {kernel.emit.__name__}") for one in listed])
            elif value is None:
                arguments.append(_Operand(None, kind, 0))
            else:
                pointer = _Operand(value, kind, len(value) if kind == "int32" else int(reach[name]))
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

    def finish(self, slots_by_part: Sequence[Slots]) -> AssembledProgram:
        offsets, scratch_size = place_scratch(self._uses, self._starts[-1])
        constants: list[Array] = []

        def words_of(argument: _Argument, slots: Slots) -> Sequence[int]:
            if isinstance(argument, int):
                return (argument,)
            if isinstance(argument, list):
                constants.append(np.array([words_of(one, slots) for one in argument], np.int64))
                return (constants[-1].ctypes.data,)
            target, kind, reach = argument
            if target is None:
                return 0, 0, 0
            if not isinstance(target, Buffer):
                constants.append(target)
                return 0, target.ctypes.data, reach
            if isinstance(target.memory, Slot):
                return slots.number(target.memory), target.offset * WIDTHS[kind], reach
            offset = offsets[target.memory] + target.offset
            return slots.number(Slot(SCRATCH, kind, 0)), offset * WIDTHS[kind], reach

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
        return AssembledProgram([part.ctypes.data for part in parts], scratch_size, [*parts, *constants])


@lru_cache(256)
def constants(*values: float) -> Array:
    return np.array(values, np.float32)


def pairs(first: Array, second: Array) -> Array:
    return np.stack([np.ravel(first), np.ravel(second)], axis=1)


def _table(offsets: Array) -> Array:
    if not offsets.size or offsets.min() < 0 or offsets.max() >= 2**31:
        raise ProgramError("a table is empty, or has an offset that is negative or too large")
    return np.ascontiguousarray(offsets, np.int32).ravel()


def _checked(pointer: _Operand, name: str) -> _Operand:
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

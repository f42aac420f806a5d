"""A kernel's declaration: what it takes, and how far it reaches into each buffer.

An instruction is a kernel's number followed by its arguments, in 64-bit words. A number takes one word. A
pointer takes three: a slot, an offset in bytes from that slot's address, and how many numbers it may reach.
A table `NAME` comes with its length, as the number `NAME_length`. A list of buffers takes one word, which is
the address of their pointers.
"""

import inspect
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from rayfl.engine.compiled.kernels.language import Pointer, Value

Int = Annotated[Value, "int"]
Floats = Annotated[Pointer, "float32"]
Bytes = Annotated[Pointer, "uint8"]
Flags = Annotated[Pointer, "bool"]
Longs = Annotated[Pointer, "int64"]
Table = Annotated[Pointer, "int32"]  # of offsets, none of them negative
Buffers = Annotated[Callable[[Value], Pointer], "buffers"]  # of floats, by their position in a list

POINTER_WORDS = 3
# The reach into a buffer that is indexed by row number or by step. Those are checked for each call.
WHOLE_SLOT = -1
# The places in a step's record: its program's address, the position of its batch among the call's rows, its
# number in the fit from 0, and its number in the call.
PROGRAM, FIRST_ROW, FIT_STEP, CALL_STEP = range(4)
STEP_WORDS = 4
STEP_SLOT = 1


@dataclass(frozen=True)
class Processor:
    """What a kernel may adapt to. None of it changes the order of a sum."""

    registers: int  # how many vectors of 16 floats fit into them


@dataclass(frozen=True, eq=False)
class Kernel:
    number: int
    emit: Callable[..., None]
    parameters: Mapping[str, str]  # their kinds, by name
    # From an instruction's arguments, how many numbers it touches behind each pointer that is not a table.
    # For a list of buffers, it is a list.
    reach: Callable[[Any], Mapping[str, Any]]
    may_overwrite: str | None  # the input that `out` may share its memory with


KERNELS: list[Kernel] = []


def kernel(
    reach: Callable[[Any], Mapping[str, Any]], may_overwrite: str | None = None
) -> Callable[[Callable[..., None]], Kernel]:
    def declare(emit: Callable[..., None]) -> Kernel:
        annotations = inspect.get_annotations(emit)
        kinds = {name: get_args(kind)[1] for name, kind in annotations.items() if get_args(kind)}
        number = zlib.crc32(emit.__name__.encode())  # the same in whatever order the modules are imported
        KERNELS.append(Kernel(number, emit, kinds, reach, may_overwrite))
        return KERNELS[-1]

    return declare


def span(rows: int, pitch: int, length: int) -> int:
    """The reach of `rows` rows of `length` numbers, which begin `pitch` apart."""
    return (rows - 1) * pitch + length

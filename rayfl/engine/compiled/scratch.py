"""Places a program's temporary buffers. A finished one leaves its memory, still in cache, to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rayfl.engine.compiled.kernels.language import LANES


@dataclass(frozen=True, eq=False)
class Scratch:
    size: int
    kind: ClassVar[str] = "float32"


class Use(NamedTuple):
    """The buffers of one instruction."""

    buffers: tuple[Scratch, ...]
    out: Scratch | None
    overwritable: Scratch | None  # the input that `out` may replace


def place_scratch(uses: Sequence[Use], repeated: int) -> tuple[dict[Scratch, int], int]:
    """Each buffer's offset, and the size of them all.

    The instructions from `repeated` on may run again, so what they take from earlier ones is never reused.
    """
    last = {buffer: position for position, use in enumerate(uses) for buffer in use.buffers}
    for use in uses[:repeated]:
        last |= {buffer: len(uses) for buffer in use.buffers if last[buffer] >= repeated}
    offsets: dict[Scratch, int] = {}
    live: set[Scratch] = set()
    for position, (buffers, out, old) in enumerate(uses):
        is_dying = old in live and old is not None and last[old] == position and buffers.count(old) == 1
        if is_dying and out and old and out not in offsets and out.size == old.size:
            offsets[out] = offsets[old]
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = _first_gap(sorted((offsets[b], b.size) for b in live), buffer.size)
            live.add(buffer)
        live -= {buffer for buffer in buffers if last[buffer] == position}
    return offsets, max((offset + buffer.size for buffer, offset in offsets.items()), default=0)


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, length in taken:
        if offset + size <= start:
            break
        offset = max(offset, whole_vectors(start + length))
    return offset


def whole_vectors(length: int) -> int:
    return -(-length // LANES) * LANES

"""Large arrays, which are read in blocks and only when their rows have been chosen."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rayfl.data.cache import PendingSamples, SamplesLayout

LEAST_CACHED_BYTES = 2**26
_BLOCK_BYTES = 2**24

Blocks = Iterator[NDArray[Any]]


@dataclass(frozen=True)
class Stream:
    """Rows that can be read from first to last, any number of times."""

    length: int
    blocks: Callable[[], Blocks]
    identity: Callable[[], str]  # differs whenever the rows do


@dataclass(frozen=True)
class UnreadArray:
    """Stands in for an array of samples until `decode`. Whatever needs its values at once gets a copy."""

    sample_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    streams: tuple[Stream, ...]
    rows: NDArray[Any] | None = None  # the chosen ones of all the streams' rows, end to end

    @classmethod
    def of(cls, x: "NDArray[Any] | UnreadArray") -> "UnreadArray":
        if isinstance(x, UnreadArray):
            return x
        step = block_rows(x.shape[1:], x.dtype)

        def blocks() -> Blocks:
            return (x[first : first + step] for first in range(0, len(x), step))

        def identity() -> str:
            contents = hashlib.sha256(f"{x.shape} {x.dtype}".encode())
            for block in blocks():
                contents.update(np.ascontiguousarray(block).data)
            return contents.hexdigest()

        return cls(x.shape[1:], x.dtype, (Stream(len(x), blocks, identity),))

    @classmethod
    def joined(cls, arrays: Sequence["NDArray[Any] | UnreadArray"]) -> "UnreadArray":
        parts = list(map(cls.of, arrays))
        whole = replace(parts[0], streams=tuple(one for part in parts for one in part.streams), rows=None)
        if all(part.rows is None for part in parts):
            return whole
        starts = np.cumsum([0, *(part._length for part in parts)])
        return whole[
            np.concatenate([start + part._chosen for start, part in zip(starts, parts, strict=False)])
        ]

    def __len__(self) -> int:
        return self._length if self.rows is None else len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.sample_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, rows: NDArray[Any] | slice) -> "UnreadArray":
        return replace(self, rows=self._chosen[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.samples().in_memory(f"{len(self):,} samples", "Use a part of the data.")

    def converted(self, convert: Callable[[NDArray[Any], int], NDArray[Any]], how: str) -> "UnreadArray":
        """`convert` takes a block, and its first row's number in its stream. `how` tells it from others."""

        like = convert(np.zeros((1, *self.sample_shape), self.dtype), 0)
        step = block_rows(like.shape[1:], like.dtype)

        def own(stream: Stream) -> Stream:
            def blocks() -> Blocks:
                first = 0
                for block in stream.blocks():
                    yield from (
                        convert(block[at : at + step], first + at) for at in range(0, len(block), step)
                    )
                    first += len(block)

            return Stream(stream.length, blocks, lambda: f"{stream.identity()} {how}")

        return UnreadArray(like.shape[1:], like.dtype, tuple(map(own, self.streams)), self.rows)

    def stand_in(self) -> NDArray[Any]:
        """Itself, for the places that are annotated as arrays."""
        return cast("NDArray[Any]", self)

    def key(self) -> str:
        key = hashlib.sha256(repr([stream.identity() for stream in self.streams]).encode())
        key.update(np.ascontiguousarray(self._chosen, np.int64).data)
        return key.hexdigest()

    def samples(self) -> PendingSamples:
        return PendingSamples(SamplesLayout(self.shape, self.dtype), self._runs(), [])

    @property
    def _length(self) -> int:
        return sum(stream.length for stream in self.streams)

    @property
    def _chosen(self) -> NDArray[Any]:
        return np.arange(self._length) if self.rows is None else self.rows

    def _runs(self) -> Iterator[tuple[int, NDArray[Any]]]:
        chosen, first = self._chosen, 0
        places = np.argsort(chosen, kind="stable")
        in_order = chosen[places]
        for block in (block for stream in self.streams for block in stream.blocks()):
            own = np.sort(places[slice(*in_order.searchsorted([first, first + len(block)]))])
            for run in np.split(own, np.flatnonzero(np.diff(own) != 1) + 1) if len(own) else ():
                yield int(run[0]), block[chosen[run] - first]
            first += len(block)


def block_rows(sample_shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return max(_BLOCK_BYTES // max(math.prod(sample_shape) * dtype.itemsize, 1), 1)


def is_large(x: NDArray[Any] | UnreadArray) -> bool:
    """Whether the samples go to the cache, and so never have to be in memory all at once."""
    return isinstance(x, UnreadArray) or (x.dtype.kind in "biuf" and x.nbytes >= LEAST_CACHED_BYTES)


def memory_of_inputs(x: NDArray[Any] | UnreadArray) -> int:
    """A large array that a user's Python holds is not copied, so it takes no further memory."""
    return 0 if is_large(x) else x.nbytes

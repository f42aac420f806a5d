"""Where named tensors lie in one block of bytes."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from rayfl.core.tensors import Tensors

Entries = tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]  # each tensor's name, type and shape

_ALIGNMENT = 64  # bytes, as of PyTorch's own memory


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class FlatLayout:
    """The tensors are in name order. Equal layouts are usually one object, also after pickling."""

    def __init__(self, entries: Entries) -> None:
        self.entries, self.nbytes = entries, 0
        self.spans: dict[str, slice] = {}  # in bytes
        for name, dtype, shape in entries:
            self.spans[name] = slice(self.nbytes, self.nbytes + math.prod(shape) * dtype.itemsize)
            self.nbytes = aligned(self.spans[name].stop)

    def __reduce__(self) -> tuple[Callable[[Entries], "FlatLayout"], tuple[Entries]]:
        return _layout, (self.entries,)

    def views(self, block: NDArray[np.uint8]) -> Tensors:
        return {
            name: torch.frombuffer(part, dtype=dtype).view(shape)
            if len(part := block[self.spans[name]])
            else torch.empty(shape, dtype=dtype)
            for name, dtype, shape in self.entries
        }

    def write(self, tensors: Tensors, block: NDArray[np.uint8]) -> None:
        for name, view in self.views(block).items():
            view.copy_(tensors[name].detach())


def layout_of(tensors: Tensors) -> FlatLayout:
    return _layout(tuple((name, tensors[name].dtype, tuple(tensors[name].shape)) for name in sorted(tensors)))


@lru_cache(256)
def _layout(entries: Entries) -> FlatLayout:
    return FlatLayout(entries)

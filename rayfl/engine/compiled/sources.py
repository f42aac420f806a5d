"""Where a program reads its samples: in the federation's arrays if it can, or else in converted copies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rayfl.core.model import Shape
from rayfl.data.cache import prefetch
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch
from rayfl.engine.compiled.slots import Bound, ProgramError
from rayfl.engine.contract import Samples

_COPY_NUMBERS = 2**18  # so many inputs are converted at a time


class Form(NamedTuple):
    """How the samples are stored, as `Passes.read` takes it."""

    kind: str = "float32"
    is_scaled: bool = False


class SampleSource(ABC):
    form = Form()
    most_rows: float = math.inf  # in one call, unless a single batch has more

    @abstractmethod
    def bind(self, batches: Sequence[Batch]) -> Bound:
        """The slots of the inputs, the labels and the rows, all checked against each other."""


class Stored(SampleSource):
    def __init__(
        self, x: Array, y: Array, classes: int, scale: Array | None = None, offset: Array | None = None
    ) -> None:
        """`classes` is how many outputs a label may choose among, or 0 if no kernel reads the labels."""
        _check_labels(y, classes)
        self.form = Form(x.dtype.name, scale is not None)
        self._x, self._rows = x, min(len(x), len(y))
        self.arrays: Bound = {"x": x, "labels": y}
        for name, values in (("scale", scale), ("offset", offset)):
            if values is not None:
                self.arrays[name] = np.ascontiguousarray(np.broadcast_to(values, x.shape[1:]), np.float32)

    def bind(self, batches: Sequence[Batch]) -> Bound:
        return self.arrays | {"rows": self.checked(np.concatenate([batch.rows for batch in batches]))}

    def checked(self, rows: Array) -> Array:
        """The rows, as a kernel takes them."""
        rows = rows.astype(np.int64, copy=False)
        if rows.view(np.uint64).max() >= self._rows:  # a negative number is a large one here
            raise ProgramError(f"a row number lies outside the {self._rows} rows of the data")
        prefetch(self._x, rows)
        return rows


class Converted(SampleSource):
    """For samples that are augmented, or of a type that no kernel reads."""

    def __init__(self, samples: Samples, shape: Shape, classes: int) -> None:
        self._samples, self._shape, self._classes = samples, shape, classes
        self.most_rows = _COPY_NUMBERS // math.prod(shape)

    def bind(self, batches: Sequence[Batch]) -> Bound:
        x, y = self._samples(batch := _joined(batches))
        rows = batch.rows
        if x.shape != (len(rows), *self._shape) or len(y) != len(rows):
            raise ProgramError(f"{len(rows)} samples of the shape {self._shape} came as {tuple(x.shape)}")
        _check_labels(y.numpy(), self._classes)
        return {"x": x.contiguous(), "labels": y.contiguous(), "rows": np.arange(len(rows))}

    def each(self, batches: Sequence[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's inputs and labels. Converting several at a time is quicker."""
        step = max(int(self.most_rows) // len(batches[0].rows), 1)
        for first in range(0, len(batches), step):
            (x, y), start = self._samples(_joined(batches[first : first + step])), 0
            for batch in batches[first : first + step]:
                rows = slice(start, start := start + len(batch.rows))
                yield x[rows], y[rows]


def _joined(batches: Sequence[Batch]) -> Batch:
    draws = [batch.uniform for batch in batches if batch.uniform is not None]
    return Batch(np.concatenate([batch.rows for batch in batches]), np.concatenate(draws) if draws else None)


def stored_source(federation: Federation, classes: int) -> Stored | None:
    """For batches that are not augmented."""
    x, y = federation.x, federation.y
    if x.dtype not in (np.uint8, np.float32) or not x.flags.c_contiguous:
        return None
    return Stored(x, np.ascontiguousarray(y), classes, federation.scale, federation.offset)


def _check_labels(y: Array, classes: int) -> None:
    if y.dtype.kind == "i" and classes and not 0 <= y.min() <= y.max() < classes:
        raise ProgramError(f"a label lies outside the model's {classes} outputs")

"""Emits the forward and the backward pass of a graph of layers, for one batch size.

A batch of vectors has a row for each sample. A batch of images has a row for each channel, with the samples
innermost: (channel, y, x, sample). So a convolution fills all the lanes of a vector, however few its
channels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from rayfl.core.model import Shape
from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels.copies import read_rows, write_rows
from rayfl.engine.compiled.kernels.elementwise import add
from rayfl.engine.compiled.kernels.kernel import Kernel
from rayfl.engine.compiled.kernels.language import LANES
from rayfl.engine.compiled.program import ROWS, STEP, Assembler, Buffer, slot
from rayfl.engine.compiled.scratch import Scratch, whole_vectors


@dataclass(frozen=True)
class Values:
    """A layer's output, or its gradient."""

    buffer: Buffer
    shape: Shape  # of one sample
    rows: int
    length: int
    pitch: int  # from one row to the next
    needs_gradient: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.pitch

    def alike(self) -> "Values":
        return replace(self, buffer=Buffer(Scratch(self.size)), needs_gradient=False)


# From the gradient of a layer's output to those of its inputs; None for one that needs none.
Backward = Callable[[Values], Sequence[Values | None]]


class Layer(ABC):
    @property
    def tensors(self) -> tuple[str, ...]:
        """The parameters that it reads."""
        return ()

    @abstractmethod
    def emit(self, passes: "Passes", *inputs: Any) -> tuple[Values, Backward]: ...


@dataclass(frozen=True, eq=False)
class Node:
    layer: Layer | None  # None for the model's input
    inputs: tuple["Node", ...]
    shape: Shape
    is_image: bool


class RowBlock(NamedTuple):
    """Some rows of a matrix's gradient.

    With a `factor`, `out` is to get weight + factor·(gradient + multiple·offset), if there is an offset.
    """

    rows: range
    out: Buffer
    factor: Buffer | Array | None = None
    offset: Buffer | None = None
    multiple: Buffer | Array | None = None


class Gradients(Protocol):
    """What becomes of the parameters' gradients. A parameter may change once its gradient is written."""

    def wants(self, name: str | None) -> bool: ...

    def whole(self, name: str | None) -> AbstractContextManager[Buffer | None]:
        """Where to write the gradient, if it is wanted."""

    def by_rows(self, name: str, rows: int) -> Iterator[RowBlock]: ...


class Passes:
    gradients: Gradients

    def __init__(self, sizes: Mapping[str, int], batch: int) -> None:
        """`sizes` are those of the model's tensors."""
        self.assembler = Assembler()
        self.batch = batch
        self.sizes = sizes
        self._backward: list[tuple[Node, Backward]] = []

    def emit(self, kernel: Kernel, **given: Any) -> None:
        """`Values` stand for their buffer, and also give the kernel's `NAME_pitch` or `pitch`."""
        for name, values in list(given.items()):
            if isinstance(values, Values):
                given[name] = values.buffer
                pitch = f"{name}_pitch" if f"{name}_pitch" in kernel.parameters else "pitch"
                if pitch in kernel.parameters:
                    given.setdefault(pitch, values.pitch)
        self.assembler.emit(kernel, **given)

    def tensor(self, name: str | None) -> Buffer | None:
        return None if name is None else slot(("weight", name), self.sizes[name])

    def new(self, shape: Shape, is_image: bool) -> Values:
        rows = shape[0] if is_image else self.batch
        length = math.prod(shape) * self.batch // rows
        # Rows that are an odd number of cache lines apart do not crowd into a few of the cache's sets.
        pitch = whole_vectors(length) | LANES
        return Values(Buffer(Scratch(rows * pitch)), shape, rows, length, pitch)

    def read(
        self,
        role: str,
        shape: Shape,
        kind: str = "float32",
        is_scaled: bool = False,
        into: Values | None = None,
    ) -> Values:
        """The step's rows of the slot `role`."""
        x = into or self.new(shape, is_image=False)
        source = {"floats" if kind == "float32" else "pixels": slot(role, kind=kind)}
        if is_scaled:
            source |= {name: slot(name, x.length) for name in ("scale", "offset")}
        self.emit(read_rows, out=x, rows=ROWS, step=STEP, batch=x.rows, length=x.length, **source)
        return x

    def write(self, key: Hashable, x: Values) -> None:
        self.emit(write_rows, out=slot(key), x=x, step=STEP, batch=x.rows, length=x.length)

    def sum_of(self, x: Values, other: Values) -> Values:
        total = x.alike()
        self.emit(add, out=total, x=x, other=other, length=x.size)
        return total

    def forward(self, nodes: Sequence[Node], x: Values) -> dict[Node, Values]:
        """`x` is the value of the first node."""
        values = {nodes[0]: x}
        for node in nodes[1:]:
            assert node.layer is not None
            inputs = [values[one] for one in node.inputs]
            needs_gradient = any(one.needs_gradient for one in inputs)
            needs_gradient |= any(map(self.gradients.wants, node.layer.tensors))
            out, backward = node.layer.emit(self, *inputs)
            values[node] = replace(out, needs_gradient=needs_gradient)
            if needs_gradient:
                self._backward.append((node, backward))
        return values

    def backward(self, last: Node, gradient: Values) -> dict[Node, Values]:
        """From the gradient of the last node. It gives that of the first, if that needs one."""
        found = {last: gradient}
        for node, backward in reversed(self._backward):
            for source, part in zip(node.inputs, backward(found.pop(node)), strict=True):
                if part is not None:
                    found[source] = self.sum_of(found[source], part) if source in found else part
        return found

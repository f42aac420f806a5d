"""A Linear layer, as three products. Its weight stays in PyTorch's layout."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels import products, statistics
from rayfl.engine.compiled.kernels.language import LANES
from rayfl.engine.compiled.passes import Backward, Layer, Passes, RowBlock, Values
from rayfl.engine.compiled.program import Buffer, pairs

_BLOCK_ROWS, _BLOCK_TERMS = 12, 64


@dataclass(frozen=True)
class Linear(Layer):
    weight: str
    bias: str | None
    outputs: int

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.weight, self.bias)))

    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        y, weight = passes.new((self.outputs,), is_image=False), passes.tensor(self.weight)
        emit_dot_products(passes, y, x, weight, x.length, passes.tensor(self.bias))

        def backward(dy: Values) -> list[Values | None]:
            dx = self._input_gradient(passes, x, dy) if x.needs_gradient else None
            emit_outer_products(passes, passes.gradients.by_rows(self.weight, self.outputs), dy, x, weight)
            self.emit_bias_gradient(passes, dy)
            return [dx]

        return y, backward

    def emit_bias_gradient(self, passes: Passes, dy: Values) -> None:
        with passes.gradients.whole(self.bias) as out:
            if out:
                passes.emit(statistics.column_sums, out=out, x=dy, rows=dy.rows, length=dy.length)

    def _input_gradient(self, passes: Passes, x: Values, dy: Values) -> Values:
        dx, outputs = x.alike(), np.arange(self.outputs)
        for columns, lanes in _row_vectors(x.length):
            passes.emit(
                products.scaled_sums,
                out=dx,
                numbers=dy,
                vectors=passes.tensor(self.weight),
                terms=pairs(outputs, outputs * x.length),
                columns=columns,
                lanes=lanes,
                rows=x.rows,
                block_rows=x.rows,
                block_terms=_BLOCK_TERMS,
            )
        return dx


class Offsets(NamedTuple):
    """For each group of a product's rows, a multiple of `matrix` is added to the product's matrix."""

    matrix: Buffer
    multiples: Buffer
    rows: tuple[int, ...]  # of each group


def emit_dot_products(
    passes: Passes,
    y: Values,
    x: Values,
    matrix: Buffer | None,
    pitch: int,
    bias: Buffer | None = None,
    offsets: Offsets | None = None,
) -> None:
    """y = x·matrixᵀ + bias, for a matrix whose rows begin `pitch` apart."""
    starts = np.arange(0, x.length, LANES)
    passes.emit(
        products.dot_products,
        out=y,
        left=x,
        right=matrix,
        terms=pairs(starts, starts),
        whole=x.length // LANES,
        lanes=x.length % LANES,
        columns=np.arange(y.length) * pitch,
        ends=np.cumsum(offsets.rows if offsets else [x.rows]),
        offset=offsets and offsets.matrix,
        multiples=offsets and offsets.multiples,
        addend=bias,
        addend_pitch=0,
    )


def emit_outer_products(
    passes: Passes, blocks: Iterable[RowBlock], dy: Values, x: Values, weight: Buffer | None
) -> None:
    """dyᵀ·x, which has the shape of `weight`."""
    samples, row_vectors = np.arange(x.rows), _row_vectors(x.length)
    terms = pairs(samples * dy.pitch, samples * x.pitch)
    for rows, out, factor, offset, multiple in blocks:
        for columns, lanes in row_vectors:
            passes.emit(
                products.scaled_sums,
                out=out,
                out_pitch=x.length,
                numbers=dy.buffer.at(rows.start),
                numbers_pitch=1,
                vectors=x,
                terms=terms,
                columns=columns,
                lanes=lanes,
                rows=len(rows),
                factor=factor,
                base=None if factor is None else weight,
                offset=offset,
                multiple=multiple,
                block_rows=_BLOCK_ROWS * math.ceil(x.rows / LANES),
                block_terms=_BLOCK_TERMS,
            )


def _row_vectors(length: int) -> list[tuple[Array, int]]:
    """The offsets of a row's whole vectors, and then of any partial one; each with its lanes."""
    whole = length - length % LANES
    parts = (np.arange(0, whole, LANES), LANES), (np.arange(whole, length, LANES), length - whole)
    return [(pairs(offsets, offsets), lanes) for offsets, lanes in parts if len(offsets)]

"""The instructions of each layer, forward and backward. Convolutions have a file of their own."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rayfl.core.model import Shape
from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels import copies, elementwise, losses, pooling, products, statistics
from rayfl.engine.compiled.kernels.language import LANES
from rayfl.engine.compiled.passes import Backward, Layer, Passes, Values
from rayfl.engine.compiled.program import STEP, Buffer, constants, slot
from rayfl.engine.compiled.scratch import Scratch

# So many vectors of a Linear layer's inputs are taken at a time, to keep a batch of them in the nearest cache.
_INPUT_VECTORS = 64
_BLOCK_ROWS, _BLOCK_TERMS = 6, 64


def pairs(first: Array, second: Array) -> Array:
    return np.stack([np.ravel(first), np.ravel(second)], axis=1)


def _row_vectors(length: int) -> list[tuple[Array, int]]:
    """The offsets of a row's whole vectors, and then of any partial one; each with its lanes."""
    whole = length - length % LANES
    parts = (np.arange(0, whole, LANES), LANES), (np.arange(whole, length, LANES), length - whole)
    return [(pairs(offsets, offsets), lanes) for offsets, lanes in parts if len(offsets)]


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
        offsets = np.arange(0, x.length, LANES)
        addend = {"addend": passes.tensor(self.bias), "addend_pitch": 0}
        for part in np.array_split(offsets, math.ceil(len(offsets) / _INPUT_VECTORS)):
            passes.emit(
                products.dot_products,
                out=y,
                left=x,
                right=weight,
                terms=pairs(part, part),
                whole=np.count_nonzero(part + LANES <= x.length),
                lanes=x.length % LANES,
                columns=np.arange(self.outputs) * x.length,
                rows=x.rows,
                **addend,
            )
            addend = {"addend": y}

        def backward(dy: Values) -> list[Values | None]:
            dx = self._input_gradient(passes, x, dy) if x.needs_gradient else None
            self._weight_gradient(passes, x, dy)
            with passes.gradients.whole(self.bias) as out:
                if out:
                    passes.emit(statistics.column_sums, out=out, x=dy, rows=dy.rows, length=dy.length)
            return [dx]

        return y, backward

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

    def _weight_gradient(self, passes: Passes, x: Values, dy: Values) -> None:
        samples, row_vectors = np.arange(x.rows), _row_vectors(x.length)
        terms = pairs(samples * dy.pitch, samples * x.pitch)
        for rows, out, factor in passes.gradients.by_rows(self.weight, self.outputs):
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
                    base=factor and passes.tensor(self.weight),
                    block_rows=_BLOCK_ROWS * math.ceil(x.rows / LANES),
                    block_terms=_BLOCK_TERMS,
                )


@dataclass(frozen=True)
class BatchNorm(Layer):
    weight: str | None
    bias: str | None
    running_mean: str | None
    running_var: str | None
    counter: str | None  # of the batches so far; None unless the layer updates its statistics
    uses_batch: bool
    eps: float
    momentum: float

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.weight, self.bias)))

    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        if self.uses_batch and x.length == 1:
            raise ValueError("BatchNorm needs more than one value for each channel in training mode")
        y, saved = x.alike(), Buffer(Scratch(2 * x.rows))
        common = {"x": x, "channels": x.rows, "length": x.length, "saved": saved}
        common |= {"weight": passes.tensor(self.weight), "uses_batch": self.uses_batch}
        passes.emit(
            statistics.batch_norm,
            out=y,
            bias=passes.tensor(self.bias),
            running_mean=passes.tensor(self.running_mean),
            running_var=passes.tensor(self.running_var),
            constants=constants(self.eps, self.momentum),
            **common,
        )

        def backward(dy: Values) -> list[Values | None]:
            dx = x.alike() if x.needs_gradient else None
            with (
                passes.gradients.whole(self.weight) as of_weight,
                passes.gradients.whole(self.bias) as of_bias,
            ):
                passes.emit(
                    statistics.batch_norm_gradient,
                    out=dx,
                    weight_gradient=of_weight,
                    bias_gradient=of_bias,
                    gradient=dy,
                    **common,
                )
            return [dx]

        return y, backward


@dataclass(frozen=True, eq=False)
class Pool(Layer):
    shape: Shape
    windows: Array  # (output pixel, member): the numbers of input pixels
    shares: Array | None  # of each member in an average; None for a maximum

    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        y = passes.new(self.shape, is_image=True)
        common = {"pitch": x.pitch, "pooled_pitch": y.pitch, "channels": x.rows, "batch": passes.batch}
        common |= {"windows": self.windows * passes.batch, "size": self.windows.shape[1]}
        if self.shares is None:
            common["choices"] = y.alike() if x.needs_gradient else None
            passes.emit(pooling.max_pool, out=y, x=x, **common)
        else:
            common["shares"] = self.shares
            passes.emit(pooling.average_pool, out=y, x=x, **common)

        def backward(dy: Values) -> list[Values | None]:
            dx, visits = x.alike(), np.bincount(self.windows.ravel(), minlength=math.prod(x.shape[1:]))
            if (visits != 1).any():
                passes.emit(copies.clear, out=dx, length=dx.size)
            passes.emit(pooling.pool_gradient, out=dx, gradient=dy, adds=visits.max() > 1, **common)
            return [dx]

        return y, backward


@dataclass(frozen=True)
class Activate(Layer):
    name: str
    first: float = 0.0
    second: float = 0.0

    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        y = x.alike()
        common = {"length": x.size, "constants": constants(self.first, self.second)}
        common["activation"] = list(elementwise.ACTIVATIONS).index(self.name)
        passes.emit(elementwise.activate, out=y, x=x, **common)

        def backward(dy: Values) -> list[Values | None]:
            dx, kept = x.alike(), y if elementwise.ACTIVATIONS[self.name].keeps_output else x
            passes.emit(elementwise.activation_gradient, out=dx, gradient=dy, kept=kept, **common)
            return [dx]

        return y, backward


@dataclass(frozen=True)
class Dropout(Layer):
    rate: float
    drops_channels: bool
    number: int = 0  # which no other dropout of the model has

    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        length = passes.batch if self.drops_channels else x.length

        def dropped(values: Values) -> Values:
            out = x.alike()
            passes.emit(
                elementwise.dropout,
                out=out,
                x=values,
                rows=x.rows,
                repeats=x.length // length,
                length=length,
                layer=self.number,
                constants=constants(self.rate, 1 / (1 - self.rate) if self.rate < 1 else 0),
                seed=slot("seed", 1, "int64"),
                step=STEP,
            )
            return out

        return dropped(x), lambda dy: [dropped(dy)]


class Add(Layer):
    def emit(self, passes: Passes, x: Values, other: Values) -> tuple[Values, Backward]:
        return passes.sum_of(x, other), lambda dy: [dy if one.needs_gradient else None for one in (x, other)]


class LogSoftmax(Layer):
    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        y, common = x.alike(), {"batch": x.rows, "length": x.length}
        passes.emit(losses.log_softmax, out=y, x=x, **common)

        def backward(dy: Values) -> list[Values | None]:
            dx = x.alike()
            passes.emit(losses.log_softmax_gradient, out=dx, gradient=dy, kept=y, **common)
            return [dx]

        return y, backward


@dataclass(frozen=True)
class Reshape(Layer):
    """Of a batch with a row for each sample, in which nothing has to move."""

    shape: Shape

    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        return replace(x, shape=self.shape), lambda dy: [replace(dy, shape=x.shape)]


@dataclass(frozen=True)
class Transpose(Layer):
    """From a row for each sample to a row for each channel, or back."""

    to_image: bool

    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        return _transposed(passes, x, self.to_image), lambda dy: [_transposed(passes, dy, not self.to_image)]


def _transposed(passes: Passes, x: Values, to_image: bool) -> Values:
    y = passes.new(x.shape, to_image)
    image, rows = (y, x) if to_image else (x, y)
    pixels = np.add.outer(np.arange(image.rows) * image.pitch, np.arange(0, image.length, passes.batch))
    samples = np.arange(rows.rows) * rows.pitch
    out_rows, x_rows = (pixels, samples) if to_image else (samples, pixels)
    passes.emit(copies.transpose, out=y, out_rows=out_rows, x=x, x_rows=x_rows)
    return y

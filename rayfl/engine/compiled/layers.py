"""The instructions of each layer, forward and backward. Linear and Conv2d have files of their own."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rayfl.core.model import Shape
from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels import copies, elementwise, losses, pooling, statistics
from rayfl.engine.compiled.passes import Backward, Layer, Passes, Values
from rayfl.engine.compiled.program import STEP, Buffer, constants, slot
from rayfl.engine.compiled.scratch import Scratch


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
        common: dict[str, Any] = {
            "pitch": x.pitch,
            "pooled_pitch": y.pitch,
            "channels": x.rows,
            "batch": passes.batch,
        }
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
    number: int = 0  # how many dropouts the forward pass runs before this one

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

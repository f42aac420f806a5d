"""Kernels that add up over a batch: BatchNorm, whose rows are channels, and the gradients of biases."""

from typing import Any

from rayfl.engine.compiled.kernels.kernel import Floats, Int, kernel, span
from rayfl.engine.compiled.kernels.language import Pointer, Value, Variable, fma, loop, sqrt, vector, when
from rayfl.engine.compiled.kernels.vectors import Lanes, along, totals


def _reach(k: Any, images: tuple[str, ...], by_channel: tuple[str, ...]) -> dict[str, int]:
    whole = dict.fromkeys(images, span(k.channels, k.pitch, k.length))
    return whole | dict.fromkeys(by_channel, k.channels) | {"saved": 2 * k.channels, "constants": 2}


def _or_default(values: Pointer, index: Value, default: float) -> Value:
    found = Variable(default)
    with when(values.exists):
        found.set(values[index])
    return found


def _row_sum(row: Pointer, length: Value) -> Value:
    return totals(length, 1, lambda i, lanes: [row.load(i, lanes)])[0]


@kernel(lambda k: _reach(k, ("out", "x"), ("weight", "bias", "running_mean", "running_var")), "x")
def batch_norm(
    out: Floats,
    x: Floats,
    pitch: Int,
    channels: Int,
    length: Int,
    weight: Floats,
    bias: Floats,
    running_mean: Floats,
    running_var: Floats,
    saved: Floats,
    uses_batch: Int,
    constants: Floats,
) -> None:
    """The constants are ε and the momentum. `saved` gets each channel's mean, and 1 / its deviation."""
    epsilon, momentum, count = constants[0], constants[1], length.to_float()
    for channel in loop(channels):
        source, mean, variance = x.at(channel * pitch), Variable(0.0), Variable(0.0)
        with when(uses_batch.equals(0)):
            mean.set(running_mean[channel])
            variance.set(running_var[channel])
        with when(uses_batch > 0):
            mean.set(_row_sum(source, length) / count)

            def squares(i: Value, lanes: Lanes, source: Pointer = source, mean: Value = mean) -> list[Value]:
                centred = source.load(i, lanes) - mean
                return [centred * centred]

            [spread] = totals(length, 1, squares)
            variance.set(spread / count)
            with when(running_mean.exists):
                for running, new in ((running_mean, mean), (running_var, spread / (count - 1.0))):
                    running[channel] = fma(momentum, new, (1.0 - momentum) * running[channel])
        inverse = 1.0 / sqrt(variance + epsilon)
        saved[2 * channel], saved[2 * channel + 1] = mean, inverse
        scale, shift = inverse * _or_default(weight, channel, 1.0), _or_default(bias, channel, 0.0)
        for i, lanes in along(length):
            out.store(channel * pitch + i, fma(source.load(i, lanes) - mean, scale, shift), lanes)


@kernel(
    lambda k: _reach(k, ("out", "gradient", "x"), ("weight", "weight_gradient", "bias_gradient")), "gradient"
)
def batch_norm_gradient(
    out: Floats,
    weight_gradient: Floats,
    bias_gradient: Floats,
    gradient: Floats,
    x: Floats,
    pitch: Int,
    channels: Int,
    length: Int,
    weight: Floats,
    saved: Floats,
    uses_batch: Int,
) -> None:
    """With n the normalized x, and g the gradient: out = weight / deviation · (g − mean(g) − n·mean(g·n))."""
    count = length.to_float()
    for channel in loop(channels):
        start, mean, inverse = channel * pitch, saved[2 * channel], saved[2 * channel + 1]

        def terms(i: Value, lanes: Lanes, start: Value = start, mean: Value = mean) -> list[Value]:
            values = gradient.load(start + i, lanes)
            return [values, values * (x.load(start + i, lanes) - mean)]

        plain, weighted = totals(length, 2, terms)
        with when(weight_gradient.exists):
            weight_gradient[channel] = weighted * inverse
        with when(bias_gradient.exists):
            bias_gradient[channel] = plain
        with when(out.exists):
            scale, shift, slope = inverse * _or_default(weight, channel, 1.0), Variable(0.0), Variable(0.0)
            with when(uses_batch > 0):
                shift.set(plain / count)
                slope.set(-(weighted * inverse * inverse / count))
            for i, lanes in along(length):
                centred = x.load(start + i, lanes) - mean
                out.store(
                    start + i, fma(centred, slope, gradient.load(start + i, lanes) - shift) * scale, lanes
                )


@kernel(lambda k: {"out": k.rows, "x": span(k.rows, k.pitch, k.length)})
def row_sums(out: Floats, x: Floats, pitch: Int, rows: Int, length: Int) -> None:
    for row in loop(rows):
        out[row] = _row_sum(x.at(row * pitch), length)


@kernel(lambda k: {"out": k.length, "x": span(k.rows, k.pitch, k.length)})
def column_sums(out: Floats, x: Floats, pitch: Int, rows: Int, length: Int) -> None:
    for i, lanes in along(length):
        total = Variable(vector(0.0))
        for row in loop(rows):
            total.set(total + x.load(row * pitch + i, lanes))
        out.store(i, total, lanes)

"""Activations, sums and dropout. The first two treat a buffer as one long row, gaps included."""

import math
from collections.abc import Callable
from typing import NamedTuple

from rayfl.engine.compiled.kernels.functions import exp, normal_cdf, sigmoid, tanh
from rayfl.engine.compiled.kernels.kernel import FIT_STEP, STEP_WORDS, Floats, Int, Longs, kernel, span
from rayfl.engine.compiled.kernels.language import (
    Value,
    cases,
    fma,
    lane_numbers,
    larger,
    loop,
    smaller,
    vector,
    where,
)
from rayfl.engine.compiled.kernels.vectors import along


class Activation(NamedTuple):
    """Both functions end with the activation's two constants."""

    value: Callable[[Value, Value, Value], Value]
    gradient: Callable[[Value, Value, Value, Value], Value]  # from that of the output, and the kept value
    keeps_output: bool = False  # whether the kept value is the output, and not the input


def _tanh_gelu_argument(x: Value) -> Value:
    return math.sqrt(2 / math.pi) * fma(0.044715 * x * x, x, x)


def _tanh_gelu_slope(x: Value) -> Value:
    inner = tanh(_tanh_gelu_argument(x))
    inner_slope = math.sqrt(2 / math.pi) * fma(3 * 0.044715 * x, x, 1.0)
    return 0.5 * (1.0 + inner + x * (1.0 - inner * inner) * inner_slope)


def _silu_slope(x: Value) -> Value:
    gate = sigmoid(x)
    return gate * fma(x, 1.0 - gate, 1.0)


ACTIVATIONS = {
    "relu": Activation(lambda x, *_: larger(x, 0.0), lambda g, y, *_: where(y <= 0.0, 0.0, g), True),
    "leaky_relu": Activation(
        lambda x, slope, _: where(x > 0.0, x, x * slope), lambda g, x, slope, _: where(x > 0.0, g, g * slope)
    ),
    "hardtanh": Activation(
        lambda x, low, high: smaller(larger(x, low), high),
        lambda g, y, low, high: where((y <= low) | (y >= high), 0.0, g),
        True,
    ),
    "elu": Activation(
        lambda x, alpha, _: where(x > 0.0, x, alpha * (exp(x) - 1.0)),
        lambda g, x, alpha, _: where(x > 0.0, g, g * alpha * exp(x)),
    ),
    "gelu": Activation(
        lambda x, *_: x * normal_cdf(x),
        lambda g, x, *_: g * fma(x * (1 / math.sqrt(2 * math.pi)), exp(-0.5 * x * x), normal_cdf(x)),
    ),
    "tanh_gelu": Activation(
        lambda x, *_: 0.5 * x * (1.0 + tanh(_tanh_gelu_argument(x))), lambda g, x, *_: g * _tanh_gelu_slope(x)
    ),
    "silu": Activation(lambda x, *_: x * sigmoid(x), lambda g, x, *_: g * _silu_slope(x)),
    "hardswish": Activation(
        lambda x, *_: x * smaller(larger(x + 3.0, 0.0), 6.0) / 6.0,
        lambda g, x, *_: where(x <= -3.0, 0.0, where(x >= 3.0, g, g * (x / 3.0 + 0.5))),
    ),
    "tanh": Activation(lambda x, *_: tanh(x), lambda g, y, *_: g * (1.0 - y * y), True),
    "sigmoid": Activation(lambda x, *_: sigmoid(x), lambda g, y, *_: g * y * (1.0 - y), True),
    "affine": Activation(
        lambda x, scale, shift: fma(x, scale, shift), lambda g, _, scale, __: g * scale, True
    ),
}
_NUMBERED = list(ACTIVATIONS.values())


@kernel(lambda k: {"out": k.length, "x": k.length, "constants": 2}, may_overwrite="x")
def activate(out: Floats, x: Floats, length: Int, activation: Int, constants: Floats) -> None:
    """`activation` is a position in `ACTIVATIONS`."""
    first, second = vector(constants[0]), vector(constants[1])
    for number in cases(activation, range(len(_NUMBERED))):
        for i, lanes in along(length):
            out.store(i, _NUMBERED[number].value(x.load(i, lanes), first, second), lanes)


@kernel(lambda k: dict.fromkeys(("out", "gradient", "kept"), k.length) | {"constants": 2}, "gradient")
def activation_gradient(
    out: Floats, gradient: Floats, kept: Floats, length: Int, activation: Int, constants: Floats
) -> None:
    first, second = vector(constants[0]), vector(constants[1])
    for number in cases(activation, range(len(_NUMBERED))):
        for i, lanes in along(length):
            found = _NUMBERED[number].gradient(gradient.load(i, lanes), kept.load(i, lanes), first, second)
            out.store(i, found, lanes)


@kernel(lambda k: dict.fromkeys(("out", "x", "other"), k.length), may_overwrite="x")
def add(out: Floats, x: Floats, other: Floats, length: Int) -> None:
    for i, lanes in along(length):
        out.store(i, x.load(i, lanes) + other.load(i, lanes), lanes)


def _scrambled(bits: Value) -> Value:
    """MurmurHash3's last step, after which each bit depends on all the others."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@kernel(
    lambda k: (
        dict.fromkeys(("out", "x"), span(k.rows, k.pitch, k.repeats * k.length))
        | {"constants": 2, "seed": 1, "step": STEP_WORDS}
    ),
    may_overwrite="x",
)
def dropout(
    out: Floats,
    x: Floats,
    pitch: Int,
    rows: Int,
    repeats: Int,
    length: Int,
    constants: Floats,
    seed: Longs,
    step: Longs,
    layer: Int,
) -> None:
    """Each row has `length` draws, used `repeats` times over. The constants are the rate, and 1 / (1 − rate).

    A draw is a hash of the seed, the step, the layer and the position. So the backward pass can make it
    again.
    """
    key = vector(seed[0])
    for part in (step[FIT_STEP], layer):
        key = _scrambled(key) + part
    key, other_key = _scrambled(key), _scrambled(key ^ (seed[0] >> 32))
    for row in loop(rows):
        for i, lanes in along(length):
            bits = _scrambled(_scrambled((lane_numbers() + (row * length + i)) ^ key) + other_key)
            factors = where((bits >> 8).to_float() * 2.0**-24 < constants[0], 0.0, constants[1])
            for repeat in loop(repeats):
                place = row * pitch + repeat * length + i
                out.store(place, x.load(place, lanes) * factors, lanes)

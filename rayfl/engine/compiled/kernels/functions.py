"""exp, log, tanh and erf, from arithmetic alone. The C library's would round differently on each system."""

import math
from collections.abc import Sequence

from rayfl.engine.compiled.kernels.language import Value, absolute, fma, larger, smaller, vector, where

# ln 2 in two parts. The first is so short that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest whole number in the last bits
_MANTISSA_BITS, _EXPONENT_OF_ONE = 23, 127
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant comes first."""
    result = vector(float(coefficients[-1]))
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, float(coefficient))
    return result


def exp(x: Value) -> Value:
    """2ⁿ·e^r, with Taylor's series for the small r. It is 0 below e⁻⁸⁷, and stays at e⁸⁸ above that."""
    held = smaller(larger(x, -87.0), 88.0)
    rounded = fma(held, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, held))
    power = ((rounded.bits() + _EXPONENT_OF_ONE) << _MANTISSA_BITS).bits()
    return where(x < -87.0, 0.0, _polynomial(rest, [1 / math.factorial(k) for k in range(8)]) * power)


def log(x: Value) -> Value:
    """For x ≥ 1. With x = 2ⁿ·m, it is n·ln 2 + 2·artanh((m − 1) / (m + 1))."""
    n = (x.bits() - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    m = (x.bits() - (n << _MANTISSA_BITS)).bits()
    s = (m - 1.0) / (m + 1.0)
    result = fma(n.to_float(), math.log(2), s * _polynomial(s * s, [2 / k for k in range(1, 11, 2)]))
    return where(x < math.inf, result, x)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def tanh(x: Value) -> Value:
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return where(absolute(x) < 0.25, series, 1.0 - 2.0 / (exp(x + x) + 1.0))


def normal_cdf(x: Value) -> Value:
    """By formula 7.1.26 of Abramowitz and Stegun's handbook, which is right to 1.5e-7."""
    t = 1.0 / fma(absolute(x), 0.3275911 / math.sqrt(2), 1.0)
    series = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = 0.5 * series * exp(-0.5 * x * x)
    return where(x < 0.0, tail, 1.0 - tail)

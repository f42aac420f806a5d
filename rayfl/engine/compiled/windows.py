"""Which pixels each of PyTorch's kinds of pooling takes together."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rayfl.core.model import Shape
from rayfl.engine.compiled.layers import Pool


class Window(NamedTuple):
    """Along one axis."""

    pixels: Sequence[int]
    divisor: int  # of an average


def both_axes(value: Any) -> tuple[Any, Any]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values[0], values[-1]


def sliding_windows(
    ceil_mode: bool, counts_padding: bool, size: int, kernel: int, stride: int, padding: int, dilation: int
) -> list[Window]:
    extent = dilation * (kernel - 1) + 1
    count = (math.ceil if ceil_mode else math.floor)((size + 2 * padding - extent) / stride) + 1
    windows = []
    for start in range(-padding, min(count * stride - padding, size), stride):
        pixels = [pixel for pixel in range(start, start + extent, dilation) if 0 <= pixel < size]
        windows.append(Window(pixels, min(kernel, size + padding - start) if counts_padding else len(pixels)))
    return windows


def adaptive_windows(size: int, count: int | None) -> list[Window]:
    count = count or size
    spans = (range(place * size // count, -(-(place + 1) * size // count)) for place in range(count))
    return [Window(pixels, len(pixels)) for pixels in spans]


def pool_of(
    shape: Shape, down: list[Window], across: list[Window], is_maximum: bool, divisor: int | None = None
) -> Pool:
    (rows, in_rows), (columns, in_columns) = _filled(down), _filled(across)
    pixels = len(down) * len(across)
    windows = (rows[:, None, :, None] * shape[2] + columns[:, None]).reshape(pixels, -1)
    divisors = divisor or np.outer([one.divisor for one in down], [one.divisor for one in across]).reshape(
        -1, 1
    )
    shares = (in_rows[:, None, :, None] & in_columns[:, None]).reshape(pixels, -1) / divisors
    return Pool(
        (shape[0], len(down), len(across)), windows, None if is_maximum else shares.astype(np.float32)
    )


def _filled(windows: list[Window]) -> tuple[Any, Any]:
    """The windows at one width, a short one repeating its first pixel; and which members are no repeats."""
    width = max(len(window.pixels) for window in windows)
    filled = [[*pixels, *[pixels[0]] * (width - len(pixels))] for pixels, _ in windows]
    return np.array(filled), np.arange(width) < np.array([[len(window.pixels)] for window in windows])

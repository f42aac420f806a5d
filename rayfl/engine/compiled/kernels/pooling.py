"""Pooling of images that are stored as (channel, pixel, sample).

`windows` has, for each output pixel in turn, the offsets of `size` input pixels. A window with fewer pixels
repeats its first, and in an average gives the repeats a share of 0.
"""

from collections.abc import Iterator
from typing import Any

from rayfl.engine.compiled.kernels.kernel import Floats, Int, Table, kernel, span
from rayfl.engine.compiled.kernels.language import (
    Number,
    Value,
    Variable,
    cases,
    constant,
    fma,
    loop,
    vector,
    when,
    where,
)
from rayfl.engine.compiled.kernels.vectors import along, overlapping

_USUAL_SIZE = 4  # which gets unrolled code of its own


def _reach(k: Any, unpooled: str, *pooled: str) -> dict[str, int]:
    pixels = len(k.windows) // k.size
    return {
        unpooled: span(k.channels, k.pitch, k.windows.max() + k.batch),
        **dict.fromkeys(pooled, span(k.channels, k.pooled_pitch, pixels * k.batch)),
        "shares": len(k.windows),
    }


def _sizes(size: Value) -> Iterator[Value | int]:
    for known in cases(where(size.equals(_USUAL_SIZE), _USUAL_SIZE, 0), (0, _USUAL_SIZE)):
        yield known or size


def _members(size: Value | int, start: int = 0) -> Iterator[Number]:
    yield from range(start, size) if isinstance(size, int) else loop(size, start)


@kernel(lambda k: _reach(k, "x", "out", "choices"))
def max_pool(
    out: Floats,
    choices: Floats,
    pooled_pitch: Int,
    x: Floats,
    pitch: Int,
    channels: Int,
    batch: Int,
    windows: Table,
    windows_length: Int,
    size: Int,
) -> None:
    """`choices` gets the place of each maximum in its window: the first of equals, or a NaN."""
    pixels = windows_length // size
    for own_size in _sizes(size):
        for channel in loop(channels):
            for pixel in loop(pixels):
                source, window = x.at(channel * pitch), windows.at(pixel * own_size)
                place = channel * pooled_pitch + pixel * batch
                for i, lanes in overlapping(batch):
                    best, choice = Variable(source.load(window[0] + i, lanes)), Variable(vector(0.0))
                    for member in _members(own_size, 1):
                        values = source.load(window[member] + i, lanes)
                        is_better = (values > best) | ~values.equals(values)
                        best.set(where(is_better, values, best))
                        choice.set(where(is_better, constant(member).to_float(), choice))
                    out.store(place + i, best, lanes)
                    with when(choices.exists):
                        choices.store(place + i, choice, lanes)


@kernel(lambda k: _reach(k, "x", "out"))
def average_pool(
    out: Floats,
    pooled_pitch: Int,
    x: Floats,
    pitch: Int,
    channels: Int,
    batch: Int,
    windows: Table,
    windows_length: Int,
    size: Int,
    shares: Floats,
) -> None:
    for channel in loop(channels):
        for pixel in loop(windows_length // size):
            for i, lanes in overlapping(batch):
                total = Variable(vector(0.0))
                for member in loop((pixel + 1) * size, pixel * size):
                    total.set(
                        fma(shares[member], x.load(channel * pitch + windows[member] + i, lanes), total)
                    )
                out.store(channel * pooled_pitch + pixel * batch + i, total, lanes)


@kernel(lambda k: _reach(k, "out", "gradient", "choices"))
def pool_gradient(
    out: Floats,
    pitch: Int,
    gradient: Floats,
    choices: Floats,
    pooled_pitch: Int,
    channels: Int,
    batch: Int,
    windows: Table,
    windows_length: Int,
    size: Int,
    shares: Floats,
    adds: Int,
) -> None:
    """Of a maximum with `choices`, or of an average with `shares`. It `adds` where windows overlap."""
    pixels = windows_length // size
    for is_maximum in cases(where(choices.exists, 1, 0), (0, 1)):
        for is_adding in cases(adds, (0, 1)):
            for own_size in _sizes(size):
                for channel in loop(channels):
                    for pixel in loop(pixels):
                        target, first = out.at(channel * pitch), pixel * own_size
                        place = channel * pooled_pitch + pixel * batch
                        for i, lanes in (along if is_adding else overlapping)(batch):
                            values = gradient.load(place + i, lanes)
                            choice = choices.load(place + i, lanes) if is_maximum else values
                            for member in _members(own_size):
                                if is_maximum:
                                    part = where(choice.equals(constant(member).to_float()), values, 0.0)
                                else:
                                    part = values * shares[first + member]
                                offset = windows[first + member] + i
                                if is_adding:
                                    part += target.load(offset, lanes)
                                target.store(offset, part, lanes)

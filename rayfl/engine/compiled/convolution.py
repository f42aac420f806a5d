"""Conv2d as tables of offsets for the two product kernels, with no unfolded copy of the input.

A tap is one position (ky, kx) of the filter. Pixels that read the image through the same taps form a group,
and the group leaves out the taps that would meet only padding. Neighbouring pixels of a group are one run in
memory, which is cut into vectors. With small batches, the runs at an image's edges would be too short. Then
the image is copied into a padded one, so that each of its rows is one run.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rayfl.core.model import Shape
from rayfl.data.dataset import Array
from rayfl.engine.compiled.kernels import copies, products, statistics
from rayfl.engine.compiled.kernels.language import LANES
from rayfl.engine.compiled.passes import Backward, Layer, Passes, Values
from rayfl.engine.compiled.program import Buffer, pairs
from rayfl.engine.compiled.scratch import Scratch, whole_vectors

_FULL_ENOUGH = 0.85  # the share of its vectors' lanes that one pixel must fill to be a run by itself
_FEW_CHANNELS = 8  # below this, a weight's gradient needs all the taps together to fill its tiles
_BLOCK_TERMS, _BLOCK_VECTORS = 96, 64


class Axis(NamedTuple):
    """How the pixels along one axis of a result read those of an image."""

    reads: Array  # (pixel, tap): a pixel of the image, or a place outside it
    counts: Array  # (pixel, tap): whether that term is taken
    size: int  # of the image

    @classmethod
    def of(cls, reads: Array, size: int, exists: Array | bool = True) -> "Axis":
        return cls(reads, exists & (reads >= 0) & (reads < size), size)

    @property
    def margins(self) -> tuple[int, int]:
        return max(-int(self.reads.min()), 0), max(int(self.reads.max()) + 1 - self.size, 0)

    def padded(self) -> "Axis":
        return Axis(self.reads + self.margins[0], self.counts, self.size + sum(self.margins))

    def with_all_terms(self) -> "Axis":
        return self._replace(counts=np.ones_like(self.counts))


class _PixelGroup(NamedTuple):
    """A term reads the image at the sum of a pixel's offset and a tap's. All are counted in pixels."""

    pixels: Array  # their numbers in the result
    pixel_offsets: Array
    taps: Array  # their numbers in the filter
    tap_offsets: Array


@dataclass(frozen=True, eq=False)
class Convolution(Layer):
    weight: str
    bias: str | None
    shape: Shape  # of the output
    axes: tuple[Axis, Axis]
    stride: tuple[int, int]

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.weight, self.bias)))

    @property
    def taps(self) -> int:
        return self.axes[0].reads.shape[1] * self.axes[1].reads.shape[1]

    def emit(self, passes: Passes, x: Values) -> tuple[Values, Backward]:
        y, (down, across), image = passes.new(self.shape, is_image=True), self.axes, x
        has_short_runs = self.stride[1] == 1 and passes.batch < _FULL_ENOUGH * whole_vectors(passes.batch)
        if x.rows < _FEW_CHANNELS:
            image = _padded(passes, x, down.margins, across.margins)
            down, across = down.padded().with_all_terms(), across.padded().with_all_terms()
        elif has_short_runs:
            image, across = _padded(passes, x, (0, 0), across.margins), across.padded().with_all_terms()
        self._convolve(passes, y, image, down, across, (x.rows * self.taps, self.taps), self.bias)

        def backward(dy: Values) -> list[Values | None]:
            dx = self._input_gradient(passes, x, dy, has_short_runs) if x.needs_gradient else None
            with passes.gradients.whole(self.weight) as out:
                if out:
                    self._weight_gradient(passes, out, image, dy, down, across)
            with passes.gradients.whole(self.bias) as out:
                if out:
                    passes.emit(statistics.row_sums, out=out, x=dy, rows=dy.rows, length=dy.length)
            return [dx]

        return y, backward

    def _input_gradient(self, passes: Passes, x: Values, dy: Values, has_short_runs: bool) -> Values:
        """A convolution of the output's gradient, in which the weight's inputs and outputs swap."""
        dx, (down, across) = x.alike(), map(_reversed, self.axes, self.stride)
        if has_short_runs:
            dy, across = _padded(passes, dy, (0, 0), across.margins), across.padded().with_all_terms()
        if not (down.counts.any(1).all() and across.counts.any(1).all()):
            passes.emit(copies.clear, out=dx, length=dx.size)
        self._convolve(passes, dx, dy, down, across, (self.taps, x.rows * self.taps), None)
        return dx

    def _convolve(
        self,
        passes: Passes,
        result: Values,
        image: Values,
        down: Axis,
        across: Axis,
        pitches: tuple[int, int],
        bias: str | None,
    ) -> None:
        """`pitches` lead through the weight: to the result's next channel, and to the image's."""
        channels, batch = np.arange(image.rows)[:, None], passes.batch
        for group in _groups(down, across, by_taps=False):
            terms = pairs(
                channels * pitches[1] + group.taps, channels * image.pitch + group.tap_offsets * batch
            )
            columns, lanes = _vectors(group, batch, may_overlap=True)
            for own_lanes in np.unique(lanes):
                passes.emit(
                    products.scaled_sums,
                    out=result,
                    rows=result.rows,
                    numbers=passes.tensor(self.weight),
                    numbers_pitch=pitches[0],
                    vectors=image,
                    terms=terms,
                    bias=passes.tensor(bias),
                    columns=columns[lanes == own_lanes],
                    lanes=own_lanes,
                    block_rows=result.rows,
                    block_terms=math.ceil(len(terms) / math.ceil(len(terms) / _BLOCK_TERMS)),
                )

    def _weight_gradient(
        self, passes: Passes, out: Buffer, image: Values, dy: Values, down: Axis, across: Axis
    ) -> None:
        """Each group of taps writes its own columns. They are then put in the weight's order."""
        groups, width = list(_groups(down, across, by_taps=True)), image.rows * self.taps
        channels, batch = np.arange(image.rows)[:, None], passes.batch
        order = np.concatenate([(channels * self.taps + group.taps).ravel() for group in groups])
        is_in_order = np.array_equal(order, np.arange(width))
        sums = place = out if is_in_order else Buffer(Scratch(dy.rows * width))
        if len(order) < width:  # some taps never meet the image
            passes.emit(copies.clear, out=sums, length=dy.rows * width)
        for group in groups:
            columns, addend = channels * image.pitch + group.tap_offsets * batch, None
            for terms, whole, lanes in _blocks(*_vectors(group, batch, may_overlap=False)):
                passes.emit(
                    products.dot_products,
                    out=place,
                    out_pitch=width,
                    addend=addend,
                    addend_pitch=width,
                    left=dy,
                    ends=np.array([dy.rows]),
                    right=image,
                    columns=columns,
                    terms=terms[:, ::-1],
                    whole=whole,
                    lanes=lanes,
                )
                addend = place
            place = place.at(columns.size)
        if not is_in_order:
            order = np.concatenate([order, np.setdiff1d(np.arange(width), order)])
            passes.emit(copies.reorder_columns, out=out, x=sums, rows=dy.rows, order=order.argsort())


def _reversed(axis: Axis, stride: int) -> Axis:
    """How the image's pixels are read by those of the result."""
    distances = np.subtract.outer(np.arange(axis.size), axis.reads[0])
    return Axis.of(distances // stride, len(axis.reads), distances % stride == 0)


def _padded(passes: Passes, x: Values, above_below: tuple[int, int], left_right: tuple[int, int]) -> Values:
    if not any(above_below + left_right):
        return x
    channels, height, width = x.shape
    padded = passes.new((channels, height + sum(above_below), width + sum(left_right)), is_image=True)
    rows = np.arange(height)
    runs = pairs(rows * width, (rows + above_below[0]) * padded.shape[2] + left_right[0]) * passes.batch
    passes.emit(copies.clear, out=padded, length=padded.size)
    passes.emit(
        copies.copy_runs,
        out=padded,
        x=x,
        rows=channels,
        runs=runs,
        length=width * passes.batch,
    )
    return padded


def _alike_rows(counts: Array) -> list[tuple[Array, Array]]:
    """For each set of equal rows that are not all False: their numbers, and those of their true columns."""
    found: dict[bytes, list[int]] = {}
    for number, row in enumerate(counts):
        found.setdefault(row.tobytes(), []).append(number)
    return [
        (np.array(rows), np.flatnonzero(counts[rows[0]])) for rows in found.values() if counts[rows[0]].any()
    ]


def _groups(down: Axis, across: Axis, by_taps: bool) -> Iterator[_PixelGroup]:
    """Each pixel is in one group, with all its taps; or each tap, with all its pixels."""

    def classes(axis: Axis) -> list[tuple[Array, Array]]:
        return [found[::-1] for found in _alike_rows(axis.counts.T)] if by_taps else _alike_rows(axis.counts)

    columns = classes(across)
    for ys, kys in classes(down):
        for xs, kxs in columns:
            rows_read, columns_read = down.reads[ys][:, kys] * across.size, across.reads[xs][:, kxs]
            pixel_offsets = np.add.outer(rows_read.min(1), columns_read.min(1)).ravel()
            yield _PixelGroup(
                pixels=np.add.outer(ys * len(across.reads), xs).ravel(),
                pixel_offsets=pixel_offsets,
                taps=np.add.outer(kys * across.reads.shape[1], kxs).ravel(),
                tap_offsets=np.add.outer(rows_read[0], columns_read[0]).ravel() - pixel_offsets[0],
            )


def _vectors(group: _PixelGroup, batch: int, may_overlap: bool) -> tuple[Array, Array]:
    """The vectors that cover a group: their offsets in the image and in the result, and their lanes."""
    places = pairs(group.pixel_offsets, group.pixels)
    firsts = np.flatnonzero(np.concatenate([[True], (np.diff(places, axis=0) != 1).any(1)]))
    lengths = np.diff(firsts, append=len(places)) * batch
    counts = -(-lengths // LANES)
    runs = np.repeat(np.arange(len(firsts)), counts)
    offsets = (np.arange(len(runs)) - (counts.cumsum() - counts)[runs]) * LANES
    if may_overlap:  # a run's last vector steps back to be whole
        offsets = np.minimum(offsets, np.maximum(lengths[runs] - LANES, 0))
    return places[firsts[runs]] * batch + offsets[:, None], np.minimum(lengths[runs] - offsets, LANES)


def _blocks(vectors: Array, lanes: Array) -> Iterator[tuple[Array, int, int]]:
    """As `dot_products` takes them: some vectors at a time, the whole ones first, the others alike."""
    for block in np.array_split(np.arange(len(lanes)), math.ceil(len(lanes) / _BLOCK_VECTORS)):
        whole = block[lanes[block] == LANES]
        for own_lanes in sorted(set(lanes[block].tolist()) - {LANES}) or [0]:
            yield vectors[np.concatenate([whole, block[lanes[block] == own_lanes]])], len(whole), own_lanes
            whole = whole[:0]

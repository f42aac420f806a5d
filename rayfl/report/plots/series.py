"""A line through the seeds' mean, in a band from their lowest to their highest."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes

from rayfl.data.dataset import Array
from rayfl.report.canvas import Canvas, in_parts
from rayfl.report.figures import DrawOptions, MethodStyle

BAND_NOTE = " Lines are means over seeds, and bands span the lowest to the highest."


@dataclass(frozen=True)
class Series:
    x: Array
    y: Array  # by seed; NaN where a seed has no value

    @classmethod
    def of(cls, seeds: Iterable[tuple[Array, Array]]) -> "Series | None":
        """From each seed's x and y. None if no seed has a finite y."""
        kept = [(x[np.isfinite(y)], y[np.isfinite(y)]) for x, y in seeds if np.isfinite(y).any()]
        if not kept:
            return None
        places = np.unique(np.concatenate([x for x, _ in kept]))
        values = np.full((len(kept), len(places)), np.nan)
        for row, (x, y) in zip(values, kept, strict=True):
            row[np.searchsorted(places, x)] = y
        return cls(places, values)

    @property
    def mean(self) -> Array:
        return np.nanmean(self.y, axis=0)

    def draw(self, axes: Axes, label: str, style: MethodStyle, among: int = 1) -> None:
        """`among` is the number of lines on the axes. The more there are, the paler the band."""
        if len(self.y) > 1:
            low, high = np.nanmin(self.y, axis=0), np.nanmax(self.y, axis=0)
            axes.fill_between(
                self.x, low, high, color=style.colour, alpha=min(0.15, 0.7 / among), linewidth=0
            )
        # A few markers, staggered so that lines which coincide can still be told apart.
        step = math.ceil(len(self.x) / 10)
        marked: DrawOptions = {
            "markevery": (style.number % step, step),
            "linewidth": rcParams["lines.linewidth"] * (1 if len(self.x) < 60 else 0.7),
        }
        axes.plot(self.x, self.mean, label=label, **style.line | marked)


class Line(NamedTuple):
    label: str
    style: MethodStyle
    series: Series


def draw_lines(canvas: Canvas, grid: list[Axes], lines: Sequence[Line]) -> None:
    """Each panel has its part of the lines."""
    for part, (axes, own) in enumerate(zip(grid, in_parts(lines, len(grid)), strict=True)):
        if len(grid) > 1:
            draw_backdrop(axes, [line.series for line in lines])
        for line in own:
            line.series.draw(axes, line.label, line.style, len(own))
        canvas.explain([(line.label, line.style.line) for line in own], part)


def draw_backdrop(axes: Axes, lines: Iterable[Series]) -> None:
    """All the figure's lines in pale grey, so that its panels can be compared."""
    for series in lines:
        axes.plot(series.x, series.mean, color="#d5d9e0", linewidth=0.7, zorder=1)

"""A line through the seeds' mean, in a band from their lowest to their highest."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from rayfl.data.dataset import Array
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
            "linewidth": 1.6 if len(self.x) < 60 else 1.1,
        }
        axes.plot(self.x, self.mean, label=label, **style.line | marked)

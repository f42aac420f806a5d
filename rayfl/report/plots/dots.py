"""Two ways to show the methods' final numbers: a row for each method, and a plane."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rayfl.data.dataset import Array
from rayfl.report.canvas import legend, panel
from rayfl.report.labels import short
from rayfl.report.looks import GREY, Drawn
from rayfl.report.methods import Method, over_seeds
from rayfl.report.study_table import scale_of

# For the first, second and third column of a row.
_MARKS: tuple[Drawn, ...] = (
    {"marker": "o", "markersize": 7.5, "zorder": 4},
    {"marker": "o", "markersize": 7.5, "markerfacecolor": "white", "markeredgewidth": 1.4, "zorder": 3},
    {"marker": "|", "markersize": 12, "markeredgewidth": 2, "zorder": 5},
)


def rows_for(methods: Sequence[Method], xlabel: str) -> tuple[Figure, Axes]:
    figure, axes = panel(max(0.8 + 0.25 * len(methods), min(1.2 + 0.6 * len(methods), 3.3)), xlabel=xlabel)
    axes.set_yticks(range(len(methods)), [short(method.label, 30) for method in methods])
    axes.set_ylim(len(methods) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    return figure, axes


def rows(methods: Sequence[Method], columns: dict[str, str], xlabel: str, clients: bool = False) -> Figure:
    """A mark for each column's mean. Behind the first is its range over seeds, or else the `clients`."""
    figure, axes = rows_for(methods, xlabel)
    first = next(iter(columns))
    for row, method in enumerate(methods):
        colour, seeds = method.look.colour, _values(method, first)
        if clients and len(table := method.clients(first)):
            each = scale_of(first) * over_seeds(table)
            each = each[np.isfinite(each)]
            each = np.quantile(each, np.linspace(0, 1, 200)) if len(each) > 200 else each
            spread = row + np.random.default_rng(0).uniform(-0.25, 0.25, len(each))
            axes.plot(each, spread, ".", color=colour, alpha=0.5, markeredgewidth=0, markersize=7)
        elif len(seeds) > 1:
            axes.plot([seeds.min(), seeds.max()], [row, row], color=colour, alpha=0.3, linewidth=6)
        means = [values.mean() if len(values := _values(method, c)) else np.nan for c in columns]
        axes.plot([np.nanmin(means), np.nanmax(means)], [row, row], color=colour, linewidth=1)
        for column, mean, mark in zip(columns, means, _MARKS, strict=False):
            axes.plot(mean, row, color=colour, label=column, **mark)
    if len(columns) > 1:
        marks = [mark | {"color": GREY, "linestyle": "none"} for mark in _MARKS]
        legend(figure, list(zip(columns.values(), marks, strict=False)))
    return figure


def plane(methods: Sequence[Method], x: str, y: str, xlabel: str, ylabel: str) -> Figure:
    """A mark for each method's mean, with whiskers over its seeds."""
    figure, axes = panel(xlabel=xlabel, ylabel=ylabel)
    for method in methods:
        across, up = _values(method, x), _values(method, y)
        whisker: Drawn = {"color": method.look.colour, "alpha": 0.5, "linewidth": 1}
        if len(across) > 1:
            axes.plot([across.min(), across.max()], [up.mean()] * 2, **whisker)
            axes.plot([across.mean()] * 2, [up.min(), up.max()], **whisker)
        point: Drawn = method.look.point | {
            "markersize": 9,
            "markeredgecolor": "white",
            "markeredgewidth": 0.6,
        }
        axes.plot(across.mean(), up.mean(), label=method.label, zorder=3, **point)
    axes.margins(0.1)
    legend(figure, [(method.label, method.look.point | {"markersize": 7}) for method in methods])
    return figure


def seed_note(methods: Sequence[Method], marks: str = "Pale bars") -> str:
    return f" {marks} span the seeds." if any(len(method.scored) > 1 for method in methods) else ""


def _values(method: Method, column: str) -> Array:
    return scale_of(column) * method.values(column)

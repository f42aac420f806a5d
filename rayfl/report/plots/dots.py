"""Two ways to show the methods' final numbers: a dot plot with a row for each method, and a scatter plot."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from rayfl.data.dataset import Array
from rayfl.report.canvas import Canvas
from rayfl.report.figures import GREY, DrawOptions
from rayfl.report.methods import ReportedMethod
from rayfl.report.number_formats import scale_of
from rayfl.report.table import short

_MOST_DOTS = 200  # in a row; of more clients, evenly spaced quantiles are drawn
# For the first, second and third column of a row.
_MARKS: tuple[DrawOptions, ...] = (
    {"marker": "o", "markersize": 7.5, "zorder": 4},
    {"marker": "o", "markersize": 7.5, "markerfacecolor": "white", "markeredgewidth": 1.4, "zorder": 3},
    {"marker": "|", "markersize": 12, "markeredgewidth": 2, "zorder": 5},
)


def method_axes(canvas: Canvas, methods: Sequence[ReportedMethod], xlabel: str) -> Axes:
    """Empty axes with a labelled row for each method."""
    axes = canvas.panel(max(0.8 + 0.25 * len(methods), min(1.2 + 0.4 * len(methods), 3.2)), xlabel=xlabel)
    axes.set_yticks(range(len(methods)), [short(method.label, 30) for method in methods])
    axes.set_ylim(len(methods) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    return axes


def dot_plot(
    canvas: Canvas,
    methods: Sequence[ReportedMethod],
    columns: dict[str, str],
    xlabel: str,
    clients: bool = False,
) -> None:
    """A row for each method, with a mark for the mean of each column.

    A pale bar shows the first column's range over the seeds. With `clients`, small dots show each client's
    value instead.
    """
    axes = method_axes(canvas, methods, xlabel)
    first = next(iter(columns))
    for row, method in enumerate(methods):
        colour = method.style.colour
        seeds = _values(method, first)
        if not len(seeds):
            continue
        if clients and len(each := scale_of(first) * method.by_client(first)):
            each = each[np.isfinite(each)]
            if len(each) > _MOST_DOTS:
                each = np.quantile(each, np.linspace(0, 1, _MOST_DOTS))
            spread = row + np.random.default_rng(0).uniform(-0.25, 0.25, len(each))
            axes.plot(each, spread, ".", color=colour, alpha=0.5, markeredgewidth=0, markersize=7)
        elif len(seeds) > 1:
            axes.plot([seeds.min(), seeds.max()], [row, row], color=colour, alpha=0.3, linewidth=6)
        by_column = [_values(method, column) for column in columns]
        means = [values.mean() if len(values) else np.nan for values in by_column]
        axes.plot([np.nanmin(means), np.nanmax(means)], [row, row], color=colour, linewidth=1)
        for column, mean, mark in zip(columns, means, _MARKS, strict=False):
            axes.plot(mean, row, color=colour, label=column, **mark)
    if len(columns) > 1:
        marks = [mark | {"color": GREY, "linestyle": "none"} for mark in _MARKS]
        canvas.explain(list(zip(columns.values(), marks, strict=False)))


def scatter_plot(
    canvas: Canvas, methods: Sequence[ReportedMethod], x: str, y: str, xlabel: str, ylabel: str
) -> Axes:
    """A mark for each method's mean, with whiskers over its seeds."""
    axes = canvas.panel(xlabel=xlabel, ylabel=ylabel)
    for method in methods:
        across, up = _values(method, x), _values(method, y)
        whisker: DrawOptions = {"color": method.style.colour, "alpha": 0.5, "linewidth": 1}
        if len(across) > 1:
            axes.plot([across.min(), across.max()], [up.mean()] * 2, **whisker)
            axes.plot([across.mean()] * 2, [up.min(), up.max()], **whisker)
        point: DrawOptions = method.style.point | {
            "markersize": 9,
            "markeredgecolor": "white",
            "markeredgewidth": 0.6,
        }
        axes.plot(across.mean(), up.mean(), label=method.label, zorder=3, **point)
    axes.margins(0.1)
    canvas.explain([(method.label, method.style.point | {"markersize": 7}) for method in methods])
    return axes


def seed_note(methods: Sequence[ReportedMethod], marks: str = "Pale bars") -> str:
    return f" {marks} span the seeds." if any(len(method.scored_runs) > 1 for method in methods) else ""


def _values(method: ReportedMethod, column: str) -> Array:
    return scale_of(column) * method.values(column)

"""The methods' final scores, side by side."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from rayfl.report.canvas import Canvas
from rayfl.report.figures import TEXT_COLOUR, Plot
from rayfl.report.methods import ReportData, ReportedMethod
from rayfl.report.number_formats import scale_of
from rayfl.report.plots.dots import dot_plot, method_axes, scatter_plot, seed_note
from rayfl.report.study_statistics import MethodRow
from rayfl.report.table import short
from rayfl.report.titles import SPLIT_NAMES, column_title

_LEAST_SPAN = 5  # of an axis, in percentage points


def differences(rows: list[MethodRow], baseline: str, report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    """In the first column of the study's table."""
    table, column = {row.label: row for row in rows}, next(iter(rows[0].values))
    if not any(row.difference for row in rows):
        return
    methods, scale = [method for method in report.methods if method.label != baseline], scale_of(column)
    unit = " (points)" if scale == 100 else ""
    axes = method_axes(canvas, methods, f"Difference from {short(baseline, 24)}{unit}")
    axes.axvline(0, color=TEXT_COLOUR, linewidth=1)
    theirs = table[baseline].values[column]
    for row, method in enumerate(methods):
        ours = table[method.label]
        if not ours.difference:
            continue
        colour = method.style.colour
        mean, low, high = (scale * value for value in ours.difference)
        seeds = [scale * (v - theirs[seed]) for seed, v in ours.values[column].items() if seed in theirs]
        axes.plot([low, high], [row, row], color=colour, linewidth=2, label="interval")
        axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=9)
        axes.plot(mean, row, label=method.label, markersize=6.5, **method.style.point)
    caption = (
        f"{column_title(column, report.score_name)}: the mean difference from {baseline} on the same seed, "
        "and the table's 95% interval. Ticks are the seeds. Where an interval crosses zero, this study does "
        "not settle which is ahead."
    )
    yield Plot("paired_differences", f"Difference from {baseline}", caption, canvas.finish())


def local_vs_global(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    methods = _with_both_scores(report)
    # One model for all scores the same on both axes.
    if not any(method.is_personal for method in methods):
        return
    axes = _local_against_global(report, methods, canvas)
    # A tight axis would make a fraction of a point look like a finding.
    for axis in (axes.xaxis, axes.yaxis):
        middle = sum(axis.get_view_interval()) / 2
        axis.set_view_interval(middle - _LEAST_SPAN / 2, middle + _LEAST_SPAN / 2)  # it only widens
    split = SPLIT_NAMES[report.split]
    caption = f"Each client's model on its own {split} data (up), and on the other clients' (right)."
    caption += seed_note(methods, "Whiskers")
    yield Plot("local_vs_global", f"Local against global {report.score_name}", caption, canvas.finish())


def local_vs_global_close(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    methods = _with_both_scores(report)
    personal = [method for method in methods if method.is_personal]
    if len(personal) > 2 and _extent(personal) < _extent(methods) / 3:
        _local_against_global(report, personal, canvas)
        caption = "The same, without the methods that give all clients one model." + seed_note(
            methods, "Whiskers"
        )
        yield Plot("local_vs_global_close", "The personal models, closer", caption, canvas.finish())


def _with_both_scores(report: ReportData) -> list[ReportedMethod]:
    return [method for method in report.methods_with("global") if len(method.values("local"))]


def _local_against_global(report: ReportData, methods: list[ReportedMethod], canvas: Canvas) -> Axes:
    return scatter_plot(
        canvas, methods, "global", "local", report.score_label("global"), report.score_label()
    )


def _extent(methods: list[ReportedMethod]) -> float:
    return max(np.ptp([m.values(column).mean() for m in methods]) for column in ("local", "global"))


def worst_tenth(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if methods := report.methods_with("worst_tenth"):
        dot_plot(
            canvas,
            report.methods,
            {"worst_tenth": "worst tenth", "local": "all clients"},
            report.score_label(),
        )
        caption = "The mean of the tenth of clients that each method serves worst, beside the mean of all."
        yield Plot("worst_tenth", "The worst tenth of clients", caption + seed_note(methods), canvas.finish())


def new_clients(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if methods := report.methods_with("new/local"):
        columns = {"new/local": "new clients", "local": "clients that trained"}
        dot_plot(canvas, report.methods, columns, report.score_label())
        caption = "Clients that took no part in the rounds, beside those that did." + seed_note(methods)
        yield Plot("new_clients", "New clients", caption, canvas.finish())

"""The methods' final scores, side by side."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rayfl.report.figures import TEXT_COLOUR, Plot
from rayfl.report.methods import SPLIT_NAMES, ReportData, ReportedMethod
from rayfl.report.plots.dots import dot_plot, method_axes, scatter_plot, seed_note
from rayfl.report.study_table import baseline_of, heading_of, method_rows, scale_of, study_columns
from rayfl.report.table import short
from rayfl.storage.sweep_folder import SweepResult

_LEAST_SPAN = 5  # of an axis, in percentage points


def differences(study: SweepResult, report: ReportData) -> Iterator[Plot]:
    column = study_columns(study)[0]
    baseline = baseline_of(study)
    table = {row.label: row for row in method_rows(study)}
    if not (methods := [method for method in report.methods if table[method.label].difference]):
        return
    scale = scale_of(column)
    unit = " (points)" if scale == 100 else ""
    figure, axes = method_axes(methods, f"{heading_of(column)}, less {short(baseline, 24)}'s{unit}")
    axes.axvline(0, color=TEXT_COLOUR, linewidth=1)
    theirs = table[baseline].values[column]
    for row, method in enumerate(methods):
        ours = table[method.label]
        assert ours.difference
        colour = method.style.colour
        mean, low, high = (scale * value for value in ours.difference)
        seeds = [scale * (v - theirs[seed]) for seed, v in ours.values[column].items() if seed in theirs]
        axes.plot([low, high], [row, row], color=colour, linewidth=2, label="interval")
        axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=9)
        axes.plot(mean, row, label=method.label, markersize=6.5, **method.style.point)
    caption = (
        f"The mean difference from {baseline} on the same seed, and its 95% interval; ticks are the seeds. "
        "Where an interval crosses zero, these seeds do not settle which is ahead."
    )
    yield Plot("paired_differences", f"Difference from {baseline}", caption, figure)


def local_vs_global(report: ReportData) -> Iterator[Plot]:
    methods = [method for method in report.methods_with("global") if len(method.values("local"))]
    # One model for all scores the same on both axes.
    if not (personal := [method for method in methods if method.is_personal]):
        return
    draw = partial(
        scatter_plot, x="global", y="local", xlabel=report.score_label("global"), ylabel=report.score_label()
    )
    figure = draw(methods)
    note = seed_note(methods, "Whiskers")
    # A tight axis would make a fraction of a point look like a finding.
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        middle = sum(axis.get_view_interval()) / 2
        axis.set_view_interval(middle - _LEAST_SPAN / 2, middle + _LEAST_SPAN / 2)  # it only widens
    split = SPLIT_NAMES[report.split]
    caption = f"Each client's model on its own {split} data (up), and on the other clients' (right)."
    yield Plot("local_vs_global", f"Local against global {report.score_name}", caption + note, figure)
    if len(personal) > 2 and _extent(personal) < _extent(methods) / 3:
        caption = "The same, without the methods that give all clients one model." + note
        yield Plot("local_vs_global_close", "The personal models, closer", caption, draw(personal))


def _extent(methods: list[ReportedMethod]) -> float:
    return max(np.ptp([m.values(column).mean() for m in methods]) for column in ("local", "global"))


def worst_tenth(report: ReportData) -> Iterator[Plot]:
    if methods := report.methods_with("worst_tenth"):
        figure = dot_plot(
            methods, {"worst_tenth": "worst tenth", "local": "all clients"}, report.score_label()
        )
        caption = "The mean of the tenth of clients that each method serves worst, beside the mean of all."
        yield Plot("worst_tenth", "The worst tenth of clients", caption + seed_note(methods), figure)


def new_clients(report: ReportData) -> Iterator[Plot]:
    if methods := report.methods_with("new/local"):
        columns = {"new/local": "new clients", "local": "clients that trained"}
        figure = dot_plot(methods, columns, report.score_label())
        caption = "Clients that took no part in the rounds, beside those that did." + seed_note(methods)
        yield Plot("new_clients", "New clients", caption, figure)

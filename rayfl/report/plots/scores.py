"""The methods' final scores, side by side."""

from collections.abc import Iterator

import numpy as np

from rayfl.report.canvas import Plot
from rayfl.report.labels import short
from rayfl.report.looks import INK
from rayfl.report.methods import SPLIT_NAMES, Findings, Method
from rayfl.report.plots.dots import plane, rows, rows_for, seed_note
from rayfl.report.study_table import baseline_of, heading_of, method_rows, scale_of, study_columns
from rayfl.storage.sweep_folder import SweepResult

_LEAST_SPAN = 5  # points


def differences(study: SweepResult, findings: Findings) -> Iterator[Plot]:
    column, baseline = study_columns(study)[0], baseline_of(study)
    table = {row.label: row for row in method_rows(study)}
    if not (methods := [method for method in findings.methods if table[method.label].difference]):
        return
    scale = scale_of(column)
    unit = " (points)" * (scale == 100)
    figure, axes = rows_for(methods, f"{heading_of(column)}, less {short(baseline, 24)}'s{unit}")
    axes.axvline(0, color=INK, linewidth=1)
    theirs = table[baseline].values[column]
    for row, method in enumerate(methods):
        ours, colour = table[method.label], method.look.colour
        mean, low, high = (scale * value for value in ours.difference or ())
        seeds = [scale * (v - theirs[seed]) for seed, v in ours.values[column].items() if seed in theirs]
        axes.plot([low, high], [row, row], color=colour, linewidth=2, label="interval")
        axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=9)
        axes.plot(mean, row, label=method.label, markersize=6.5, **method.look.point)
    caption = (
        f"The mean difference from {baseline} on the same seed, and its 95% interval; ticks are the seeds. "
        "Where an interval crosses zero, these seeds do not settle which is ahead."
    )
    yield Plot("paired_differences", f"Difference from {baseline}", caption, figure)


def local_vs_global(findings: Findings) -> Iterator[Plot]:
    methods = [method for method in findings.having("global") if len(method.values("local"))]
    # One model for all scores the same on both axes.
    if not (personal := [method for method in methods if method.is_personal]):
        return
    axes = "global", "local", findings.accuracy("global"), findings.accuracy()
    figure, note = plane(methods, *axes), seed_note(methods, "Whiskers")
    # A tight axis would make a fraction of a point look like a finding.
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        middle = sum(axis.get_view_interval()) / 2
        axis.set_view_interval(middle - _LEAST_SPAN / 2, middle + _LEAST_SPAN / 2)  # it only widens
    split = SPLIT_NAMES[findings.split]
    caption = f"Each client's model on its own {split} data (up), and on the other clients' (right)."
    yield Plot("local_vs_global", f"Local against global {findings.score}", caption + note, figure)
    if len(personal) > 2 and _extent(personal) < _extent(methods) / 3:
        caption = "The same, without the methods that give all clients one model." + note
        yield Plot("local_vs_global_close", "The personal models, closer", caption, plane(personal, *axes))


def _extent(methods: list[Method]) -> float:
    return max(np.ptp([m.values(column).mean() for m in methods]) for column in ("local", "global"))


def worst_tenth(findings: Findings) -> Iterator[Plot]:
    if methods := findings.having("worst_tenth"):
        figure = rows(methods, {"worst_tenth": "worst tenth", "local": "all clients"}, findings.accuracy())
        caption = "The mean of the tenth of clients that each method serves worst, beside the mean of all."
        yield Plot("worst_tenth", "The worst tenth of clients", caption + seed_note(methods), figure)


def new_clients(findings: Findings) -> Iterator[Plot]:
    if methods := findings.having("new/local"):
        columns = {"new/local": "new clients", "local": "clients that trained"}
        figure = rows(methods, columns, findings.accuracy())
        caption = "Clients that took no part in the rounds, beside those that did." + seed_note(methods)
        yield Plot("new_clients", "New clients", caption, figure)

"""The score against what the rounds have spent: bytes, simulated time or ε."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from rayfl.data.dataset import Array
from rayfl.report.canvas import Canvas, parts_for
from rayfl.report.figures import (
    Plot,
    log_ticks,
)
from rayfl.report.methods import ReportData, float_column
from rayfl.report.plots.curves import THIN, Curves, band_note, curves_of, kept_scores, mark_targets
from rayfl.report.plots.series import Line, Series, draw_lines
from rayfl.report.table import capitalized


def against_bytes(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    score = capitalized(report.score_name)
    if curves := _draw_against_bytes(report, canvas, ("bytes_up", "bytes_down"), "Sent so far, up and down"):
        caption = f"{score} against all that the server and the participants have sent each other."
        title = f"{score} against communication"
        yield Plot("accuracy_vs_bytes", title, caption + band_note(curves), canvas.finish())


def against_uploads(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if not any(run.result.config.get("compression") for run in report.runs):
        return
    score = capitalized(report.score_name)
    if curves := _draw_against_bytes(report, canvas, ("bytes_up",), "Uploaded so far"):
        caption = f"{score} against all that the participants have sent to the server." + band_note(curves)
        yield Plot("accuracy_vs_uploads", f"{score} against uploads", caption, canvas.finish())


def against_time(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if curves := _draw_against_measure(report, canvas, "simulated_seconds", "Simulated time (s)"):
        score = capitalized(report.score_name)
        caption = f"{score} against the time on the simulated clock. A round stands at its mean time."
        title = f"{score} against simulated time"
        yield Plot("accuracy_vs_time", title, caption + band_note(curves), canvas.finish())


def against_epsilon(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if curves := _draw_against_measure(report, canvas, "epsilon", "ε spent so far"):
        score = capitalized(report.score_name)
        caption = f"{score} against the privacy budget that the rounds have spent." + band_note(curves)
        yield Plot("accuracy_vs_epsilon", f"{score} against ε", caption, canvas.finish())


def _scores_against(report: ReportData, spent: Callable[[pa.Table], Array]) -> Curves:
    """Each evaluated round stands at the seeds' mean of what `spent` gives for it."""
    curves = []
    for stage, series in curves_of(report, f"{report.split}/{report.metric}"):
        logs = [run.result.rounds for run in stage.runs]
        if so_far := Series.of((float_column(log, "round"), spent(log)) for log in logs):
            curves.append((stage, replace(series, x=np.interp(series.x, so_far.x, so_far.mean))))
    return curves


def _draw_against_measure(report: ReportData, canvas: Canvas, column: str, xlabel: str) -> Curves:
    """A method may log a column of the same name. That is no measure of the rounds."""
    curves = [
        (stage, series)
        for stage, series in _scores_against(report, partial(float_column, column=column))
        if not any(column in logged for run in stage.runs for logged in run.result.summary["logged"].values())
    ]
    if curves:
        grid = canvas.panels(parts_for(len(curves)), xlabel=xlabel, ylabel=report.score_label(report.metric))
        draw_lines(canvas, grid, [Line(stage.label, stage.style, series) for stage, series in curves])
        for part, axes in enumerate(grid):
            mark_targets(report, canvas, axes, part)
    return curves


def _draw_against_bytes(report: ReportData, canvas: Canvas, columns: Sequence[str], xlabel: str) -> Curves:
    curves = _scores_against(report, lambda log: np.cumsum(sum(float_column(log, one) for one in columns)))
    totals = [series.x[-1] for _, series in curves if series.x[-1]]
    if not totals:
        return []
    power = int(np.clip(np.log10(max(totals) / 3) // 3, 1, 4))
    unit = ("B", "kB", "MB", "GB", "TB")[power]
    lines = [
        Line(stage.label, stage.style, replace(series, x=series.x / 1000**power))
        for stage, series in curves
        if series.x[-1]
    ]
    xlabel = f"{xlabel} ({unit})"
    grid = canvas.panels(parts_for(len(lines)), xlabel=xlabel, ylabel=report.score_label(report.metric))
    draw_lines(canvas, grid, lines)
    for part, axes in enumerate(grid):
        for stage, series in curves:
            if not series.x[-1]:
                kept = kept_scores(report, stage.runs)
                axes.axhline(
                    100 * np.mean(kept) if kept else series.mean[-1], color=stage.style.colour, **THIN
                )
                canvas.explain(
                    [(f"{stage.label}, sending nothing", {"color": stage.style.colour} | THIN)], part
                )
        if max(totals) > 20 * min(totals):
            axes.set_xscale("log")
            log_ticks(axes.xaxis)
    return curves

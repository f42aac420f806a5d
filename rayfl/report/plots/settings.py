"""A study's main score across its settings."""

import json
from collections.abc import Iterator, Mapping

import numpy as np

from rayfl.report.canvas import Canvas, parts_for, side_by_side
from rayfl.report.figures import Plot
from rayfl.report.methods import ReportData
from rayfl.report.number_formats import scale_of
from rayfl.report.plots.dots import method_axes
from rayfl.report.plots.search_space import file_part, value_text
from rayfl.report.plots.series import BAND_NOTE, Line, Series, draw_lines
from rayfl.report.study_settings import flattened
from rayfl.report.study_statistics import study_columns
from rayfl.report.study_table import Rows
from rayfl.report.titles import column_title, key_title
from rayfl.runner.sweep_result import SweepResult


def scores(study: SweepResult, rows: Rows, reports: Mapping[str, ReportData]) -> Iterator[Plot]:
    column = study_columns(study)[0]

    def draw(setting: str, canvas: Canvas) -> Iterator[Plot]:
        report = reports[setting]
        if not any(row.values[column] for row in rows[setting]):
            return
        axes = method_axes(canvas, report.methods, column_title(column, report.score_name))
        for place, (method, row) in enumerate(zip(report.methods, rows[setting], strict=True)):
            if seeds := [scale_of(column) * value for value in row.values[column].values()]:
                axes.plot(seeds, [place] * len(seeds), "|", color=method.style.colour, markersize=9)
                axes.plot(np.mean(seeds), place, label=method.label, markersize=6.5, **method.style.point)
        caption = "Each method's mean, and a tick for each seed. Each panel has its own scale."
        yield Plot("scores_by_setting", "The methods in each setting", caption, canvas.finish())

    return side_by_side(draw, {setting: setting for setting in reports})


def sensitivity(study: SweepResult, rows: Rows, reports: Mapping[str, ReportData]) -> Iterator[Plot]:
    column, report = study_columns(study)[0], next(iter(reports.values()))
    counts: dict[str, int] = {}
    for key, steps in _steps(study.config["settings"]):
        lines = []
        for number, method in enumerate(report.methods):
            by_setting = [rows[setting][number].values[column] for setting in steps]
            seeds = (
                (
                    np.array(list(steps.values())),
                    scale_of(column) * np.array([one.get(seed, np.nan) for one in by_setting]),
                )
                for seed in study.config["seeds"]
            )
            if series := Series.of(seeds):
                lines.append(Line(method.label, method.style, series))
        if not lines:
            continue
        canvas, values = Canvas(), sorted(steps.values())
        grid = canvas.panels(
            parts_for(len(lines)), xlabel=key_title(key), ylabel=column_title(column, report.score_name)
        )
        draw_lines(canvas, grid, lines)
        for axes in grid:
            if values[0] > 0 and values[-1] >= 10 * values[0]:
                axes.set_xscale("log")
            if len(values) <= 8:
                axes.set_xticks(values, list(map(value_text, values)))
                axes.minorticks_off()
        counts[key] = counts.get(key, 0) + 1
        name = f"sensitivity_{file_part(key)}" + (f"_{counts[key]}" if counts[key] > 1 else "")
        caption = (
            f"The settings {', '.join(steps)}, which differ only in {key}. Each method is tuned in each."
        )
        yield Plot(name, f"Sensitivity to {key}", caption + BAND_NOTE, canvas.finish())


def _steps(settings: Mapping[str, Mapping[str, object]]) -> Iterator[tuple[str, dict[str, float]]]:
    """A key, and its value in each of some settings that differ only in that number."""
    groups: dict[tuple[str, str], dict[str, float]] = {}
    for setting, changes in settings.items():
        flat = dict(flattened(changes))
        for key, value in flat.items():
            if isinstance(value, int | float) and not isinstance(value, bool) and not key.endswith("seed"):
                others = json.dumps(flat | {key: None}, sort_keys=True, default=str)
                groups.setdefault((key, others), {})[setting] = value
    for (key, _), steps in groups.items():
        if len(set(steps.values())) == len(steps) > 1:
            yield key, steps

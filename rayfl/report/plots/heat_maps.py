"""A sweep's score over each pair of keys that a method searches together."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from rayfl.report.figures import GREY, SHADE, TEXT_COLOUR, Plot, hide_frame, panels, value_ticks
from rayfl.report.methods import ReportData
from rayfl.report.number_formats import format_value, scale_of
from rayfl.report.plots.search_space import Dimension, Trial, ended_trials, file_part, objective, space_of
from rayfl.report.table import short
from rayfl.report.titles import key_title
from rayfl.runner.sweep_result import SweepResult

_MOST_WRITTEN = 8  # with more cells on a side, the scores do not fit in them

Cells = dict[tuple[int, int], Trial]  # the best trial in each cell, by column and row


def heat_maps(sweep: SweepResult, report: ReportData) -> Iterator[Plot]:
    pairs: dict[tuple[str, str], list[str]] = {}
    for label in sweep.config["methods"]:
        if any(row["score"] is not None for row in ended_trials(sweep, label)):
            for pair in combinations(sorted(space_of(sweep, label)), 2):
                pairs.setdefault(pair, []).append(label)
    name, scale = objective(sweep, report.score_name)
    for pair, labels in pairs.items():
        figure, grid = panels(len(labels), across=3, height=3)
        maps = {label: _cells(sweep, label, pair) for label in labels}
        trials = [trial for _, _, cells in maps.values() for trial in cells.values()]
        scores = [scale * trial["score"] for trial in trials if trial["score"] is not None]
        margin = 0.5 if min(scores) == max(scores) else 0.0
        colours = Normalize(min(scores) - margin, max(scores) + margin)
        for axes, label in zip(grid, labels, strict=True):
            across, up, cells = maps[label]
            image = _draw(sweep, axes, across, up, cells, colours)
            axes.set_title(short(label))
        figure.colorbar(image, ax=grid, label=name, pad=0.02, aspect=25)
        caption = "The best trial in each cell. The winner's cell is outlined."
        yield Plot(
            "heat_map_" + "-".join(map(file_part, pair)), f"Score by {pair[0]} and {pair[1]}", caption, figure
        )


def _cells(sweep: SweepResult, label: str, pair: tuple[str, str]) -> tuple[Dimension, Dimension, Cells]:
    across, up = (Dimension.of(key, [space_of(sweep, label)[key]]) for key in pair)
    sign = 1 if sweep.config["mode"] == "max" else -1
    worst_first = sorted(
        ended_trials(sweep, label),
        key=lambda row: (row["score"] is not None, sign * (row["score"] or 0), row["best"]),
    )
    return across, up, {(across.bin_of(row), up.bin_of(row)): row for row in worst_first}


def _draw(
    sweep: SweepResult, axes: Axes, across: Dimension, up: Dimension, cells: Cells, colours: Normalize
) -> AxesImage:
    is_max = sweep.config["mode"] == "max"
    scale = scale_of(sweep.config["metric"])
    columns, rows = across.bins(), up.bins()
    values = np.full((len(rows), len(columns)), np.nan)
    for (x, y), trial in cells.items():
        has_room = max(values.shape) <= _MOST_WRITTEN
        if trial["score"] is None:
            text = trial["status"] if has_room else "×"
            colour = GREY
            size = "small"
        else:
            values[y, x] = scale * trial["score"]
            text = format_value(sweep.config["metric"], trial["score"]) if has_room else ""
            colour = TEXT_COLOUR if (colours(values[y, x]) > 0.55) == is_max else "white"
            size = "medium"
        axes.text(x, y, text, color=colour, ha="center", va="center", fontsize=size)
        if trial["best"]:
            axes.add_patch(
                Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, ec=TEXT_COLOUR, lw=2.2, clip_on=False)
            )
    palette = "viridis" if is_max else "viridis_r"  # brighter is better
    image = axes.imshow(values, palette, colours, aspect="auto", interpolation="none", origin="lower")
    value_ticks(axes, [short(text, 18) for text in columns], room=32)
    axes.set_yticks(range(len(rows)), [short(text, 18) for text in rows])
    axes.set(xlabel=short(key_title(across.key)), ylabel=short(key_title(up.key)), facecolor=SHADE)
    axes.tick_params(length=0)
    hide_frame(axes)
    return image

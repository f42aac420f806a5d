"""A sweep's score against each key that it searches."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from rayfl.report.figures import (
    SHADE,
    TEXT_COLOUR,
    DrawOptions,
    LegendEntry,
    Plot,
    integer_ticks,
    legend,
    log_ticks,
    new_figure,
    value_ticks,
)
from rayfl.report.methods import ReportData, ReportedMethod
from rayfl.report.number_formats import scale_of
from rayfl.report.plots.search_space import (
    UNSCORED,
    Dimension,
    ended_trials,
    file_part,
    is_listed,
    objective,
    space_of,
)
from rayfl.report.table import short
from rayfl.report.titles import key_title
from rayfl.runner.sweep_result import SweepResult

_WINNER: DrawOptions = {"marker": "o", "markersize": 12, "fillstyle": "none", "linestyle": "none"}


def parameters(sweep: SweepResult, report: ReportData) -> Iterator[Plot]:
    # By key, and then by whether a method's values are listed, since those take another kind of axis.
    searchers: dict[str, dict[bool, list[ReportedMethod]]] = {}
    for method in report.methods:
        if not ended_trials(sweep, method.label):
            continue
        for key, values in space_of(sweep, method.label).items():
            searchers.setdefault(key, {}).setdefault(is_listed(values), []).append(method)
    for key, groups in searchers.items():
        methods = [method for group in groups.values() for method in group]
        trials = [row for method in methods for row in ended_trials(sweep, method.label)]
        lanes = [status for status in UNSCORED if any(row["status"] == status for row in trials)]
        heights = [3.0]
        if lanes:  # a strip under the scores, with a lane for each status that leaves a trial without one
            heights.append(min(0.14 + 0.09 * len(methods), 0.5) * len(lanes))
        figure = new_figure(sum(heights) + 0.3, is_wide=len(groups) > 1)
        grid = figure.subplots(
            len(heights), len(groups), squeeze=False, sharex="col", sharey="row", height_ratios=heights
        )
        dimensions = [
            Dimension.of(key, [space_of(sweep, m.label)[key] for m in group]) for group in groups.values()
        ]
        for column, group, dimension in zip(grid.T, groups.values(), dimensions, strict=True):
            _draw(sweep, group, dimension, column[0], column[-1], lanes)
        grid[0, 0].set_ylabel(objective(sweep, report.score_name)[0])
        entries: list[LegendEntry] = [(method.label, method.style.point) for method in methods]
        if any(row["best"] for row in trials):
            entries.append(("winner", _WINNER | {"color": TEXT_COLOUR, "markersize": 10}))
        legend(figure, entries)
        caption = "A mark for each trial."
        if any(len(space_of(sweep, method.label)) > 1 for method in methods):
            caption += " Other keys vary too."
            if any(dimension.is_ordered for dimension in dimensions):
                caption += " A line joins the best at each value."
        if lanes:
            caption += " Trials that ended without a score are in the strip below."
        yield Plot(f"parameter_{file_part(key)}", f"Score by {key}", caption, figure)


def _draw(
    sweep: SweepResult,
    methods: list[ReportedMethod],
    dimension: Dimension,
    axes: Axes,
    strip: Axes,
    lanes: list[str],
) -> None:
    scale = scale_of(sweep.config["metric"])
    best = max if sweep.config["mode"] == "max" else min
    for number, method in enumerate(methods):
        # Methods stand side by side at a listed value, and in a lane.
        offset = number - (len(methods) - 1) / 2
        aside = offset * min(0.08, 0.4 / len(methods)) if dimension.values else 0.0
        scores: dict[float, list[float]] = {}
        for row in ended_trials(sweep, method.label):
            x = dimension.place(row) + aside
            if row["status"] in lanes:
                lane = lanes.index(row["status"]) + 0.8 * offset / len(methods)
                strip.plot(x, lane, label=row["status"], alpha=0.8, **method.style.point)
            elif row["score"] is not None:
                scores.setdefault(x, []).append(scale * row["score"])
                if row["best"]:
                    axes.plot(
                        x, scores[x][-1], color=method.style.colour, label="winner", zorder=4, **_WINNER
                    )
        points = np.array([(x, score) for x in sorted(scores) for score in scores[x]]).reshape(-1, 2)
        axes.plot(*points.T, label=method.label, markersize=5.5, zorder=3, **method.style.point)
        if dimension.is_ordered:
            places = [x for x in sorted(scores) if isinstance(dimension.values[round(x)], int | float)]
            line: DrawOptions = method.style.line | {"marker": "none", "linewidth": 1.2, "alpha": 0.7}
            axes.plot(places, [best(scores[x]) for x in places], **line)
    axes.margins(y=0.08)
    strip.set_xlabel(short(key_title(dimension.key), 60))
    _set_axis(strip, dimension)
    if lanes:
        strip.set_yticks(range(len(lanes)), lanes)
        strip.set(ylim=(len(lanes) - 0.5, -0.5), facecolor=SHADE)
        strip.tick_params(axis="y", length=0)
        strip.grid(False, axis="y")


def _set_axis(axes: Axes, dimension: Dimension) -> None:
    if dimension.values:
        value_ticks(axes, [short(text, 24) for text in dimension.bins()], room=50)
        axes.set_xlim(-0.5, len(dimension.values) - 0.5)
        return
    low, high = dimension.ends
    if dimension.is_log:
        margin = (high / low) ** 0.04
        axes.set(xscale="log", xlim=(low / margin, high * margin))
        log_ticks(axes.xaxis)
    else:
        margin = 0.04 * (high - low) or 0.5
        axes.set_xlim(low - margin, high + margin)
        if dimension.is_integer:
            integer_ticks(axes.xaxis)

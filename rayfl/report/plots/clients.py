"""Scores client by client."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rayfl.data.dataset import Array
from rayfl.report.canvas import Canvas, parts_for
from rayfl.report.figures import GREY, SHADE, TEXT_COLOUR, Plot, integer_ticks, legend, panel, panels
from rayfl.report.methods import ReportData, ReportedMethod
from rayfl.report.plots.series import Line, Series, draw_lines
from rayfl.report.table import short
from rayfl.report.titles import SPLIT_NAMES

_MOST_CLIENTS = 400  # drawn one by one; of more, an evenly spaced selection is drawn
_TIE = 1e-6  # a smaller change, in percentage points, is neither a gain nor a loss
_STALENESS_BINS = 8


def ranked(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    found = [(method, scores) for method in report.methods if (scores := method.client_values("score")).size]
    if not found:
        return
    lines, count = [], found[0][1].shape[1]
    for method, scores in found:
        seeds = [_ranks(100 * row) for row in scores]
        if series := Series.of((100 * (np.arange(len(row)) + 0.5) / len(row), row) for row in seeds):
            lines.append(Line(method.label, method.style, Series(series.x, series.mean[None])))
    xlabel = "Clients, lowest score first (%)"
    grid = canvas.panels(parts_for(len(lines)), xlim=(0, 100), xlabel=xlabel, ylabel=report.score_label())
    for axes in grid:
        axes.axvspan(0, 100 * math.ceil(count / 10) / count, color=SHADE, zorder=0, linewidth=0)
    draw_lines(canvas, grid, lines)
    caption = "Each client's model on its own data. The worst tenth is shaded."
    if report.has_seeds:
        caption += " Each rank is averaged over the seeds."
    yield Plot("client_scores", "Every client's score", caption, canvas.finish())


def gains(report: ReportData) -> Iterator[Plot]:
    found = []
    for method in report.methods:
        before = _reference_for(method, report)
        if before is None:
            continue
        old, new = before.by_client("score"), method.by_client("score")
        if old.size and new.shape == old.shape:  # they differ while clients.parquet is written again
            found.append((method, before, 100 * (new - old)))
    if not found:
        return
    figure, grid = panels(len(found), across=5, height=2.1 if len(found) > 5 else 2.7, half=2, sharey=True)
    for axes, (method, before, change) in zip(grid, found, strict=True):
        bars = _ranks(change)
        edges = np.linspace(0, 100, len(bars) + 1)
        axes.stairs(bars, edges, fill=True, color=method.style.colour, linewidth=0, label=method.label)
        if len(bars) <= 50:
            axes.vlines(edges[1:], 0, np.where(bars > 0, bars, np.append(bars[1:], 0)), "white", lw=0.6)
        axes.axhline(0, color=TEXT_COLOUR, linewidth=0.8)
        axes.set_title(short(method.label, 24), pad=16)
        axes.annotate(
            f"against {short(before.label, 20)}",
            xy=(0.5, 1),
            xycoords="axes fraction",
            xytext=(0, 4),
            textcoords="offset points",
            ha="center",
            color=GREY,
            fontsize="small",
        )
        axes.set(
            xlim=(0, 100),
            xlabel=f"{(change < -_TIE).sum():,} lose · {(change > _TIE).sum():,} gain",
        )
        clients = method.client_tables()[0]["client"]
        names = clients.take([np.nanargmin(change) % len(clients), np.nanargmax(change) % len(clients)])
        axes.set_xticks(
            [0, 100], [f"client {short(name, 8)}" for name in names.to_pylist()], fontsize="small"
        )
        axes.tick_params(axis="x", length=0, labelcolor=GREY, grid_alpha=0)
        for text, side in zip(axes.get_xticklabels(), ("left", "right"), strict=True):
            text.set(ha=side)
        axes.spines["bottom"].set_visible(False)
    changes = np.concatenate([[-1, 1], *(change for _, _, change in found)])
    grid[0].set_ylim(1.05 * np.nanmin(changes), 1.05 * np.nanmax(changes))
    figure.supylabel("Change (points)", fontsize="medium")
    caption = (
        f"A bar for each client, in order: its {SPLIT_NAMES[report.split]} {report.score_name} with the "
        "method, less that with the model named above the panel."
    )
    if any(method.has_other_clients_for_each_seed for method, _, _ in found):
        caption += " The clients of all seeds are shown together."
    elif report.has_seeds:
        caption += " Both are means over the seeds."
    yield Plot("personalization_gains", "Who gains from personalization, and who loses", caption, figure)


def staleness(report: ReportData) -> Iterator[Plot]:
    # Only what a client keeps between rounds can go stale. A model that all share is the control.
    scored = report.methods_with("local")
    keeping = [method for method in scored if method.before_personalization.is_personal]
    control = [method for method in scored if not method.is_personal][:1]
    found = []
    for method in (*keeping, *control):
        rounds = method.client_values("staleness")
        if len(np.unique(rounds[np.isfinite(rounds)])) > 1:
            found.append((method, rounds.ravel(), 100 * method.client_values("score").ravel()))
    if not any(method in keeping for method, _, _ in found):
        return
    figure, axes = panel(xlabel="Rounds since the client last trained", ylabel=report.score_label())
    for number, (method, rounds, scores) in enumerate(found):
        kept = np.isfinite(rounds + scores)
        rounds, scores = rounds[kept], scores[kept]
        if not kept.any():
            continue
        # Groups of about equal size, so that no mean rests on one rare client if it can be helped.
        edges = np.unique(np.quantile(rounds, np.linspace(0, 1, _STALENESS_BINS + 1)[:-1], method="lower"))
        groups = np.digitize(rounds, edges) - 1
        x, y = (np.bincount(groups, values) / np.bincount(groups) for values in (rounds, scores))
        Series(x, y[None]).draw(axes, method.label, method.style)
        if len(found) <= 3:
            step = math.ceil(len(rounds) / _MOST_CLIENTS)
            shifted = rounds[::step] + 0.08 * (number - (len(found) - 1) / 2)
            axes.plot(
                shifted, scores[::step], ".", color=method.style.colour, alpha=0.45, markersize=7, mew=0
            )
    integer_ticks(axes.xaxis)
    legend(figure, [(method.label, method.style.line) for method, _, _ in found])
    caption = (
        "Mean scores of clients grouped by their last visit. A line falls if what a client keeps goes stale, "
        "but with few clients it also follows who happens to be in each group."
    )
    yield Plot("staleness", "Staleness against score", caption, figure)


def _reference_for(method: ReportedMethod, report: ReportData) -> ReportedMethod | None:
    """What a method's gains are measured against.

    For a personalizer, it is the model that it starts from. For an algorithm with personal models, it is
    the first method that gives the same clients one shared model.
    """
    if not method.scored_runs:
        return None
    if method.is_personalizer:
        stage = next(stage for stage in report.stages if method in stage.methods)
        start = method.before_personalization
        label = next((other.label for other in stage.methods if not other.is_personalizer), start.name)
        return replace(start, label=label)
    if not method.is_personal:
        return None

    def clients_of(method: ReportedMethod) -> object:
        return method.runs[0].data_digest, method.runs[0].new_clients

    rivals = (other for other in report.methods_with("local") if clients_of(other) == clients_of(method))
    return next((other for other in rivals if not other.is_personal), None)


def _ranks(values: Array) -> Array:
    """The finite values in rising order, thinned evenly if there are too many to draw."""
    ordered = np.sort(values[np.isfinite(values)])
    return ordered[np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_CLIENTS)).round().astype(int)]

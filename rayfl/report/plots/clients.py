"""Scores client by client."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rayfl.data.dataset import Array
from rayfl.report.canvas import Plot, legend, panel, panels, whole_ticks
from rayfl.report.labels import short
from rayfl.report.looks import GREY, INK, SHADE
from rayfl.report.methods import SPLIT_NAMES, Findings, Method, over_seeds
from rayfl.report.plots.series import Series

_MOST = 400  # clients drawn one by one; of more, evenly spaced ranks
_TIE = 1e-6  # points
_STALENESS_BINS = 8


def ranked(findings: Findings) -> Iterator[Plot]:
    found = [(method, scores) for method in findings.methods if (scores := method.clients("score")).size]
    if not found:
        return
    figure, axes = panel(xlabel="Clients, lowest score first (%)", ylabel=findings.accuracy(), xlim=(0, 100))
    count = found[0][1].shape[1]
    axes.axvspan(0, 100 * math.ceil(count / 10) / count, color=SHADE, zorder=0, linewidth=0)
    for method, scores in found:
        seeds = [_ranks(100 * row) for row in scores]
        if series := Series.of((100 * (np.arange(len(row)) + 0.5) / len(row), row) for row in seeds):
            Series(series.x, series.mean[None]).draw(axes, method.label, method.look)
    legend(figure, [(method.label, method.look.line) for method, _ in found])
    caption = "Each client's model on its own data. The worst tenth is shaded."
    caption += " Each rank is averaged over the seeds." * findings.has_seeds
    yield Plot("client_scores", "Every client's score", caption, figure)


def gains(findings: Findings) -> Iterator[Plot]:
    found = []
    for method in findings.methods:
        if (before := _before(method, findings)) and (scores := before.clients("score")).size:
            after = method.clients("score")
            if after.shape[1] == scores.shape[1]:  # unless clients.parquet is being written again
                found.append((method, before, 100 * (over_seeds(after) - over_seeds(scores))))
    if not found:
        return
    figure, grid = panels(len(found), across=5, height=2.1 if len(found) > 5 else 2.7, half=2, sharey=True)
    for axes, (method, before, change) in zip(grid, found, strict=True):
        bars, colour = _ranks(change), method.look.colour
        edges = np.linspace(0, 100, len(bars) + 1)
        axes.stairs(bars, edges, fill=True, color=colour, linewidth=0, label=method.label)
        if len(bars) <= 50:
            axes.vlines(edges[1:], 0, np.where(bars > 0, bars, np.append(bars[1:], 0)), "white", lw=0.6)
        axes.axhline(0, color=INK, linewidth=0.8)
        axes.set_title(short(method.label, 24), pad=16)
        axes.annotate(
            f"against {short(before.label, 20)}",
            *((0.5, 1), (0, 4), "axes fraction", "offset points"),
            ha="center",
            color=GREY,
            fontsize=8.5,
        )
        axes.set(
            xlim=(0, 100),
            xlabel=f"{(change < -_TIE).sum():,} lose · {(change > _TIE).sum():,} gain",
        )
        names = method.client_tables()[0]["client"].take([np.nanargmin(change), np.nanargmax(change)])
        axes.set_xticks([0, 100], [f"client {short(name, 8)}" for name in names.to_pylist()], fontsize=8)
        axes.tick_params(axis="x", length=0, labelcolor=GREY, grid_alpha=0)
        for text, side in zip(axes.get_xticklabels(), ("left", "right"), strict=True):
            text.set(ha=side)
        axes.spines["bottom"].set_visible(False)
    changes = np.concatenate([[-1, 1], *(change for _, _, change in found)])
    grid[0].set_ylim(1.05 * np.nanmin(changes), 1.05 * np.nanmax(changes))
    figure.supylabel("Change (points)", fontsize=9.5)
    caption = (
        f"A bar for each client, in order: its {SPLIT_NAMES[findings.split]} {findings.score} with the "
        "method, less that with the model named above the panel."
    ) + " Both are means over the seeds." * findings.has_seeds
    yield Plot("personalization_gains", "Who gains from personalization, and who loses", caption, figure)


def staleness(findings: Findings) -> Iterator[Plot]:
    # Only what a client keeps between rounds can go stale. A model that all share is the control.
    scored = findings.having("local")
    keeping = [method for method in scored if method.start.is_personal]
    control = [method for method in scored if not method.is_personal][:1]
    found = []
    for method in (*keeping, *control):
        rounds = method.clients("staleness")
        if len(np.unique(rounds[np.isfinite(rounds)])) > 1:
            found.append((method, rounds.ravel(), 100 * method.clients("score").ravel()))
    if not any(method in keeping for method, _, _ in found):
        return
    figure, axes = panel(xlabel="Rounds since the client last trained", ylabel=findings.accuracy())
    for number, (method, rounds, scores) in enumerate(found):
        kept = np.isfinite(rounds + scores)
        rounds, scores = rounds[kept], scores[kept]
        if not kept.any():
            continue
        # Groups of about equal size, so that no mean rests on one rare client if it can be helped.
        edges = np.unique(np.quantile(rounds, np.linspace(0, 1, _STALENESS_BINS + 1)[:-1], method="lower"))
        groups = np.digitize(rounds, edges) - 1
        x, y = (np.bincount(groups, values) / np.bincount(groups) for values in (rounds, scores))
        Series(x, y[None]).draw(axes, method.label, method.look)
        if len(found) <= 3:
            step = -(-len(rounds) // _MOST)
            shifted = rounds[::step] + 0.08 * (number - (len(found) - 1) / 2)
            axes.plot(shifted, scores[::step], ".", color=method.look.colour, alpha=0.45, markersize=7, mew=0)
    whole_ticks(axes.xaxis)
    legend(figure, [(method.label, method.look.line) for method, _, _ in found])
    caption = (
        "Mean scores of clients grouped by their last visit. A line falls if what a client keeps goes stale, "
        "but with few clients it also follows who happens to be in each group."
    )
    yield Plot("staleness", "Staleness against score", caption, figure)


def _before(method: Method, findings: Findings) -> Method | None:
    """A personalizer's starting model or, for an algorithm with personal models, a rival's shared one."""
    if not method.scored:
        return None
    if method.is_personalizer:
        stage = next(stage for stage in findings.stages if method in stage.methods)
        start = method.start
        return replace(
            start, label=next((m.label for m in stage.methods if not m.is_personalizer), start.name)
        )
    if not method.is_personal:
        return None

    def clients_of(method: Method) -> object:
        return method.runs[0].data, method.runs[0].new_clients

    rivals = (other for other in findings.having("local") if clients_of(other) == clients_of(method))
    return next((other for other in rivals if not other.is_personal), None)


def _ranks(values: Array) -> Array:
    ordered = np.sort(values[np.isfinite(values)])
    return ordered[np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST)).round().astype(int)]

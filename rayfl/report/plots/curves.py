"""What happened over the rounds, with one curve for each federated stage."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from rayfl.report.canvas import Canvas, in_parts, parts_for
from rayfl.report.figures import (
    GREY,
    SHADE,
    TEXT_COLOUR,
    DrawOptions,
    LegendEntry,
    Plot,
    integer_ticks,
    legend,
    log_ticks,
    panel,
    panel_legend,
    panels,
)
from rayfl.report.methods import ReportData, ReportedMethod, ReportedRun, ReportedStage, float_column
from rayfl.report.number_formats import scale_of
from rayfl.report.plots.series import BAND_NOTE, Series, draw_backdrop
from rayfl.report.table import capitalized, short

MASKS = {
    "neuron_density": "Neurons a client keeps (%)",
    "weight_density": "Weights a client trains (%)",
    "coverage": "Weights that anyone trains (%)",
    "mask_overlap": "Overlap of two masks (%)",
}
_FEATURES = {
    "probe": "Probe accuracy (%)",
    "match": "Match accuracy (%)",
    "mismatch": "Match − origin (points)",
    "cosine": "Feature–classifier cosine",
}
_GRADIENTS = {"gradient_divergence": "Divergence", "relative_gradient_divergence": "Relative divergence"}
THIN: DrawOptions = {"marker": "none", "linestyle": "dashed", "linewidth": 1}
_DIVERGED: DrawOptions = {"marker": "x", "markersize": 8, "markeredgewidth": 1.8, "linestyle": "none"}

_FINAL: DrawOptions = {"markersize": 8, "markeredgecolor": "white", "markeredgewidth": 0.7, "zorder": 5}
_KEPT: DrawOptions = {"marker": "o", "markersize": 9, "fillstyle": "none", "linestyle": "none", "zorder": 4}

Curves = Sequence[tuple[ReportedStage, Series]]


def accuracy(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if not (own := curves_of(report, f"{report.split}/{report.metric}")):
        return
    shared = [
        (replace(_as_shared_model(stage), methods=[]), series)
        for stage, series in curves_of(report, f"{report.split}/shared_{report.metric}")
        if any(method.is_shared_model for method in stage.methods)
    ]
    curves = [*own, *shared]
    for part, (axes, drawn) in enumerate(
        _draw_in_parts(canvas, curves, ylabel=report.score_label(report.metric))
    ):
        canvas.explain(
            [entry for stage, _ in drawn for entry in _mark_final_scores(axes, report, stage)], part
        )
        if len(own) == 1 and report.split == "test":
            for stage, series in curves_of(report, f"val/{report.metric}"):
                axes.plot(series.x, series.mean, color=stage.style.colour, **THIN)
                canvas.explain([("on validation data", {"color": stage.style.colour} | THIN)])
        mark_targets(report, canvas, axes, part)
    caption = "Each client's model on its own data, before any personalizer."
    if any(_ends_off_the_curve(report, method) for method in report.methods):
        caption += " A large mark is the score after a personalizer or a closing phase."
    drawn_labels = [stage.label for stage, _ in shared]
    for stage, _ in own:
        of_shared = [method.label for method in stage.methods if method.is_shared_model]
        others = [
            one.label for one in stage.methods if one.label not in of_shared and not one.is_personalizer
        ]
        if len(others) > 1:
            caption += f" One curve stands for {', '.join(others)}."
        if missing := [label for label in of_shared if label not in drawn_labels]:
            caption += f" It does not show {', '.join(missing)}."
    title = f"{capitalized(report.score_name)} over the rounds"
    yield Plot("accuracy_curves", title, caption + band_note(curves), canvas.finish())


def mark_targets(report: ReportData, canvas: Canvas, axes: Axes, part: int) -> None:
    for target in sorted({run.target for run in report.runs} - {None}) if report.metric == "pooled" else ():
        axes.axhline(100 * target, color=TEXT_COLOUR, linestyle="dotted", linewidth=1)
        canvas.explain(
            [(f"target, {100 * target:g}%", THIN | {"color": TEXT_COLOUR, "linestyle": "dotted"})], part
        )


def _mark_final_scores(axes: Axes, report: ReportData, stage: ReportedStage) -> Iterator[LegendEntry]:
    """At the round that is kept. The curve of a shared model has no methods, and gets no marks."""
    if not stage.methods:
        return
    kept = np.mean([run.kept_round for run in stage.runs])
    if any(run.result.summary["best_round"] for run in stage.runs) and (
        last := kept_scores(report, stage.runs)
    ):
        axes.plot(kept, 100 * np.mean(last), color=stage.style.colour, label="kept", **_KEPT)
        yield "the round that is kept", _KEPT | {"color": GREY}
    for method in stage.methods:
        if _ends_off_the_curve(report, method):
            label = method.label if method.is_personalizer else f"{method.label}, after its closing phase"
            axes.plot(
                kept, 100 * method.values(report.metric).mean(), label=label, **method.style.point | _FINAL
            )
            yield label, method.style.point | _FINAL


def kept_scores(report: ReportData, runs: Sequence[ReportedRun]) -> list[float]:
    """Of each run's curve, at the round that is kept."""
    curves = ((run, float_column(run.result.rounds, f"{report.split}/{report.metric}")) for run in runs)
    scores = (curve[run.kept_round - 1] for run, curve in curves if 0 < run.kept_round <= len(curve))
    return [score for score in scores if np.isfinite(score)]


def _ends_off_the_curve(report: ReportData, method: ReportedMethod) -> bool:
    final = method.values(report.metric)
    if method.is_shared_model or not len(final):
        return False
    last = kept_scores(report, method.scored_runs)
    return method.is_personalizer or (bool(last) and abs(final.mean() - np.mean(last)) > 1e-4)


def central(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if report.split != "test" or not (curves := curves_of(report, "test/central")):
        return
    of_shared_models = [(_as_shared_model(stage), series) for stage, series in curves]
    _draw_in_parts(canvas, of_shared_models, ylabel=report.score_label("central"))
    caption = "The shared model on the source's whole test set." + band_note(curves)
    yield Plot("central_curves", f"Central {report.score_name} over the rounds", caption, canvas.finish())


def _as_shared_model(stage: ReportedStage) -> ReportedStage:
    """With the label and the colour of its shared model, if that has a row of its own."""
    shared = next((method for method in stage.methods if method.is_shared_model), None)
    return replace(stage, label=shared.label, style=shared.style) if shared else stage


def train_accuracy(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if curves := curves_of(report, "train_accuracy"):
        _draw_in_parts(canvas, curves, ylabel="Training accuracy (%)")
        caption = "The participants' models on each batch of local training, before its step." + band_note(
            curves
        )
        yield Plot("train_accuracy_curves", "Training accuracy", caption, canvas.finish())


def loss(report: ReportData, canvas: Canvas) -> Iterator[Plot]:
    if not (groups := _comparable_losses(report)):
        return
    curves, *others = groups
    for axes, _ in _draw_in_parts(canvas, curves, ylabel="Training loss"):
        _use_log_scale(axes, curves)
    caption = "The participants' mean loss during local training." + band_note(curves)
    if others:
        caption += (
            f" Other losses are drawn apart: {', '.join(stage.label for one in others for stage, _ in one)}."
        )
    yield Plot("loss_curves", "Training loss", caption, canvas.finish())


def other_losses(report: ReportData) -> Iterator[Plot]:
    if not (groups := _comparable_losses(report)[1:]):
        return
    figure, grid = panels(len(groups), across=4, height=2.4)
    for axes, curves in zip(grid, groups, strict=True):
        entries = _draw(axes, curves)
        axes.set_title(short(", ".join(stage.label for stage, _ in curves), 28))
        if len(curves) > 1:
            panel_legend(axes, entries)
        _use_log_scale(axes, curves)
    grid[0].set_ylabel("Training loss")
    caption = "Each panel has a loss of its own, so their heights cannot be compared." + band_note(groups[0])
    yield Plot("other_loss_curves", "Other training losses", caption, figure)


def _comparable_losses(report: ReportData) -> list[Curves]:
    """The curves of one function on one source go together. The task's own loss comes first."""
    groups: dict[tuple[bool, str], list[tuple[ReportedStage, Series]]] = {}
    for stage, series in curves_of(report, "train_loss"):
        config, is_tasks = (
            stage.runs[0].result.config,
            stage.runs[0].result.summary["training_loss"] == "task",
        )
        own = None if is_tasks else [config["algorithm"] | {"label": None}, config["train"]["flooding"]]
        key = json.dumps([config["task"] | {"metrics": None}, config["data"]["source"], own], default=str)
        groups.setdefault((not is_tasks, key), []).append((stage, series))
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def masks(report: ReportData) -> Iterator[Plot]:
    caption = "The subnetworks of each round's participants. Overlap is shared neurons over those in either."
    return column_panels(report, MASKS, "masks", "Masks during the warmup", caption, warmup=False, scale=100)


def features(report: ReportData) -> Iterator[Plot]:
    columns = {f"{report.split}/{name}": text for name, text in _FEATURES.items()}
    caption = "How well each client's features suit a linear classifier, and its own head."
    return column_panels(report, columns, "feature_curves", "Features over the rounds", caption)


def gradient_divergence(report: ReportData) -> Iterator[Plot]:
    caption = (
        "The variance of the participants' gradients for the body. The relative form divides by their mean "
        "square: 0 if they agree, 1 if they cancel."
    )
    return column_panels(report, _GRADIENTS, "gradient_divergence", "Gradient divergence", caption)


def own_activation(report: ReportData) -> Iterator[Plot]:
    if not (curves := curves_of(report, f"{report.split}/own_activation")):
        return
    figure, axes = panel(ylabel="Activation on own neurons (%)")
    entries = _draw(axes, curves)
    for stage, series in curves_of(report, f"{report.split}/own_neurons"):
        axes.plot(series.x, series.mean, color=stage.style.colour, **THIN)
    legend(figure, [*entries, ("own share of the neurons", {"color": GREY} | THIN)])
    caption = "A line above its dashed twin means that a client's data excites its own neurons most."
    title = "Specialization over the rounds"
    yield Plot("own_activation_curves", title, caption + band_note(curves), figure)


def column_panels(
    report: ReportData,
    columns: dict[str, str],
    name: str,
    title: str,
    caption: str,
    warmup: bool = True,
    scale: int | None = None,
) -> Iterator[Plot]:
    """One figure, with a panel for each of the log's `columns` that has values."""
    found = {column: curves for column in columns if (curves := curves_of(report, column, scale))}
    if not found:
        return
    figure, grid = panels(len(found), across=4, height=2.6)
    entries: list[LegendEntry] = []
    for axes, (column, curves) in zip(grid, found.items(), strict=True):
        axes.set_title(columns[column])
        entries += [entry for entry in _draw(axes, curves, warmup) if entry not in entries]
        if column in MASKS:
            axes.set_ylim(-3, 103)
        if column == "gradient_divergence":
            _use_log_scale(axes, curves)
    legend(figure, entries)
    yield Plot(name, title, caption + band_note(next(iter(found.values()))), figure)


def curves_of(report: ReportData, column: str, scale: int | None = None) -> Curves:
    scale = scale or scale_of(column)
    curves = []
    for stage in report.stages:
        logs = [run.result.rounds for run in stage.runs]
        if series := Series.of(
            (float_column(log, "round"), scale * float_column(log, column)) for log in logs
        ):
            curves.append((stage, series))
    return curves


def _draw_in_parts(canvas: Canvas, curves: Curves, ylabel: str) -> list[tuple[Axes, Curves]]:
    """It gives each panel, with the curves that it shows."""
    grid = canvas.panels(parts_for(len(curves)), ylabel=ylabel)
    parts = list(zip(grid, in_parts(curves, len(grid)), strict=True))
    for part, (axes, own) in enumerate(parts):
        if len(grid) > 1:
            draw_backdrop(axes, [series for _, series in curves])
        canvas.explain(_draw(axes, own), part)
    return parts


def _draw(axes: Axes, curves: Curves, warmup: bool = True) -> list[LegendEntry]:
    """Draws the curves, marks where seeds diverged and any warmup, and gives the legend's entries."""
    axes.set_xlabel("Round")
    integer_ticks(axes.xaxis)
    entries: list[LegendEntry] = [(stage.label, stage.style.line) for stage, _ in curves]
    has_diverged = False
    for stage, series in curves:
        series.draw(axes, stage.label, stage.style, len(curves))
        for run in stage.runs:
            if run.result.status == "diverged" and (done := len(run.result.rounds)) < run.rounds:
                height = np.interp(done, series.x, series.mean)
                axes.plot(done, height, color=stage.style.colour, label="diverged", **_DIVERGED)
                has_diverged = True
    if has_diverged:
        entries.append(("a seed diverged", {"color": GREY} | _DIVERGED))
    if warmup:
        entries += _mark_warmups(axes, [stage for stage, _ in curves])
    return entries


def _mark_warmups(axes: Axes, stages: list[ReportedStage]) -> list[LegendEntry]:
    """Shades the shortest warmup. If the warmups differ in length, a dotted line marks the end of each."""
    warmups = [(end, stage) for stage in stages if (end := _warmup_rounds(stage))]
    if not warmups:
        return []
    ends = dict(warmups)
    axes.axvspan(0, min(ends), color=SHADE, zorder=0, linewidth=0, label="warmup")
    label = "warmup"
    if len(warmups) == 1 and len(stages) > 1:
        [(_, stage)] = warmups
        label += f" ({short(stage.label, 20)})"
    entries: list[LegendEntry] = [(label, {"color": SHADE, "linewidth": 9})]
    if len(ends) > 1:
        for end, stage in ends.items():
            axes.axvline(end, color=stage.style.colour, linestyle="dotted", linewidth=1.2)
        entries.append(("end of a warmup", THIN | {"color": GREY, "linestyle": "dotted"}))
    return entries


def _warmup_rounds(stage: ReportedStage) -> int:
    """Masks are logged in the rounds of the warmup, and only then."""
    return max(
        int(np.isfinite(float_column(run.result.rounds, "neuron_density")).sum()) for run in stage.runs
    )


def _use_log_scale(axes: Axes, curves: Curves) -> None:
    """Makes the y axis logarithmic if the values are positive and span more than a factor of 20."""
    values = np.concatenate([series.y[np.isfinite(series.y)] for _, series in curves])
    if values.min() > 0 and values.max() > 20 * values.min():
        axes.set_yscale("log")
        # A curve that explodes leaves through the top, so that it does not flatten those that do not.
        top = min(values.max(), 100 * min(np.nanmax(series.y) for _, series in curves))
        axes.set_ylim(values.min() / 1.2, top * 1.2)
        log_ticks(axes.yaxis)
        for line in axes.lines:
            if line.get_label() == "diverged":
                line.set_ydata(np.minimum(line.get_ydata(), top))


def band_note(curves: Curves) -> str:
    if not any(len(series.y) > 1 for _, series in curves):
        return ""
    lengths = ({len(run.result.rounds) for run in stage.runs} for stage, _ in curves)
    return BAND_NOTE + (
        " A line goes on with the seeds that have not stopped." if max(map(len, lengths)) > 1 else ""
    )

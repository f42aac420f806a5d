"""What happened over the rounds, with one curve for each federated stage."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from rayfl.report.canvas import Entry, Plot, legend, log_ticks, panel, panels, whole_ticks
from rayfl.report.labels import short
from rayfl.report.looks import GREY, INK, SHADE, Drawn
from rayfl.report.methods import Findings, Stage, numbers
from rayfl.report.plots.series import BAND_NOTE, Series
from rayfl.report.study_table import scale_of
from rayfl.report.table import capitalized

_MASKS = {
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
_THIN: Drawn = {"marker": "none", "linestyle": "dashed", "linewidth": 1}
_DIVERGED: Drawn = {"marker": "x", "markersize": 8, "markeredgewidth": 1.8, "linestyle": "none"}

Curves = list[tuple[Stage, Series]]


def accuracy(findings: Findings) -> Iterator[Plot]:
    if not (curves := _curves(findings, f"{findings.split}/{findings.metric}")):
        return
    figure, axes = panel(ylabel=findings.accuracy(findings.metric))
    entries = _draw(axes, curves)
    if len(curves) == 1 and findings.split == "test":
        for stage, series in _curves(findings, f"val/{findings.metric}"):
            axes.plot(series.x, series.mean, color=stage.look.colour, **_THIN)
            entries.append(("on validation data", {"color": stage.look.colour} | _THIN))
    targets = {run.target for run in findings.runs} - {None}
    for target in sorted(targets) if findings.metric == "pooled" else ():
        axes.axhline(100 * target, color=INK, linestyle="dotted", linewidth=1)
        entries.append((f"target, {100 * target:g}%", _THIN | {"color": INK, "linestyle": "dotted"}))
    legend(figure, entries)
    caption = "Each client's model on its own data, before any personalizer." + _band_note(curves)
    for stage, _ in curves:
        if len(stage.methods) > 1:
            caption += f" One curve stands for {', '.join(method.label for method in stage.methods)}."
    yield Plot("accuracy_curves", f"{capitalized(findings.score)} over the rounds", caption, figure)


def against_bytes(findings: Findings) -> Iterator[Plot]:
    curves = []
    for stage, series in _curves(findings, f"{findings.split}/{findings.metric}"):
        logs = [run.result.rounds for run in stage.runs]
        sent = Series.of(
            (numbers(log, "round"), np.cumsum(numbers(log, "bytes_up") + numbers(log, "bytes_down")))
            for log in logs
        )
        assert sent
        curves.append((stage, replace(series, x=np.interp(series.x, sent.x, sent.mean))))
    totals = [series.x[-1] for _, series in curves if series.x[-1]]
    if not totals:
        return
    power = int(np.clip(np.log10(max(totals) / 3) // 3, 1, 4))
    figure, axes = panel(
        ylabel=findings.accuracy(findings.metric), xlabel=f"Sent so far, up and down ({' kMGT'[power]}B)"
    )
    entries: list[Entry] = []
    for stage, series in curves:
        if series.x[-1]:
            replace(series, x=series.x / 1000**power).draw(axes, stage.label, stage.look, len(curves))
            entries.append((stage.label, stage.look.line))
        else:
            axes.axhline(series.mean[-1], color=stage.look.colour, **_THIN)
            entries.append((f"{stage.label}, sending nothing", {"color": stage.look.colour} | _THIN))
    if max(totals) > 20 * min(totals):
        axes.set_xscale("log")
        log_ticks(axes.xaxis)
    legend(figure, entries)
    score = capitalized(findings.score)
    caption = f"{score} against all that the server and the participants have sent each other."
    yield Plot("accuracy_vs_bytes", f"{score} against communication", caption + _band_note(curves), figure)


def loss(findings: Findings) -> Iterator[Plot]:
    if not (curves := _curves(findings, "train_loss")):
        return
    figure, axes = panel(ylabel="Training loss")
    legend(figure, _draw(axes, curves))
    _scale(axes, curves)
    caption = "The participants' mean loss during local training." + _band_note(curves)
    yield Plot("loss_curves", "Training loss", caption, figure)


def masks(findings: Findings) -> Iterator[Plot]:
    caption = "The subnetworks of each round's participants. Overlap is shared neurons over those in either."
    return _side_by_side(findings, _MASKS, "masks", "Masks during the warmup", caption, warmup=False)


def features(findings: Findings) -> Iterator[Plot]:
    columns = {f"{findings.split}/{name}": text for name, text in _FEATURES.items()}
    caption = "How well each client's features suit a linear classifier, and its own head."
    return _side_by_side(findings, columns, "feature_curves", "Features over the rounds", caption)


def gradient_divergence(findings: Findings) -> Iterator[Plot]:
    caption = (
        "The variance of the participants' gradients for the body. The relative form divides by their mean "
        "square: 0 if they agree, 1 if they cancel."
    )
    return _side_by_side(findings, _GRADIENTS, "gradient_divergence", "Gradient divergence", caption)


def own_activation(findings: Findings) -> Iterator[Plot]:
    if not (curves := _curves(findings, f"{findings.split}/own_activation")):
        return
    figure, axes = panel(ylabel="Activation on own neurons (%)")
    entries = _draw(axes, curves)
    for stage, series in _curves(findings, f"{findings.split}/own_neurons"):
        axes.plot(series.x, series.mean, color=stage.look.colour, **_THIN)
    legend(figure, [*entries, ("own share of the neurons", {"color": GREY} | _THIN)])
    caption = "A line above its dashed twin means that a client's data excites its own neurons most."
    title = "Specialization over the rounds"
    yield Plot("own_activation_curves", title, caption + _band_note(curves), figure)


def _side_by_side(
    findings: Findings, columns: dict[str, str], name: str, title: str, caption: str, warmup: bool = True
) -> Iterator[Plot]:
    if not (found := {column: curves for column in columns if (curves := _curves(findings, column))}):
        return
    figure, grid = panels(len(found), across=4, height=2.6)
    entries: list[Entry] = []
    for axes, (column, curves) in zip(grid, found.items(), strict=True):
        axes.set_title(columns[column])
        entries += [entry for entry in _draw(axes, curves, warmup) if entry not in entries]
        if column in _MASKS:
            axes.set_ylim(-3, 103)
        if column == "gradient_divergence":
            _scale(axes, curves)
    legend(figure, entries)
    yield Plot(name, title, caption + _band_note(next(iter(found.values()))), figure)


def _curves(findings: Findings, column: str) -> Curves:
    scale, curves = 100 if column in _MASKS else scale_of(column), []
    for stage in findings.stages:
        logs = [run.result.rounds for run in stage.runs]
        if series := Series.of((numbers(log, "round"), scale * numbers(log, column)) for log in logs):
            curves.append((stage, series))
    return curves


def _draw(axes: Axes, curves: Curves, warmup: bool = True) -> list[Entry]:
    axes.set_xlabel("Round")
    whole_ticks(axes.xaxis)
    marks: dict[str, Entry] = {}
    for stage, series in curves:
        series.draw(axes, stage.label, stage.look, len(curves))
        for run in stage.runs:
            if run.result.status == "diverged" and (done := len(run.result.rounds)) < run.rounds:
                at = np.interp(done, series.x, series.mean)
                axes.plot(done, at, color=stage.look.colour, label="diverged", **_DIVERGED)
                marks["diverged"] = ("a seed diverged", {"color": GREY} | _DIVERGED)
    warmed = [(end, stage) for stage, _ in curves if warmup and (end := _warmup(stage))]
    ends = dict(warmed)
    if ends:
        axes.axvspan(0, min(ends), color=SHADE, zorder=0, linewidth=0, label="warmup")
        whose = f" ({short(warmed[0][1].label, 20)})" * (len(warmed) == 1 < len(curves))
        marks["warmup"] = (f"warmup{whose}", {"color": SHADE, "linewidth": 9})
    for end, stage in ends.items() if len(ends) > 1 else ():
        axes.axvline(end, color=stage.look.colour, linestyle="dotted", linewidth=1.2)
        marks["end"] = ("end of a warmup", _THIN | {"color": GREY, "linestyle": "dotted"})
    return [*((stage.label, stage.look.line) for stage, _ in curves), *marks.values()]


def _warmup(stage: Stage) -> int:
    """Masks are logged in the rounds of the warmup, and only then."""
    return max(int(np.isfinite(numbers(run.result.rounds, "neuron_density")).sum()) for run in stage.runs)


def _scale(axes: Axes, curves: Curves) -> None:
    """Logarithmic, if the values span enough for that to help."""
    values = np.concatenate([series.y[np.isfinite(series.y)] for _, series in curves])
    if values.min() > 0 and values.max() > 20 * values.min():
        axes.set_yscale("log")
        # A curve that explodes leaves through the top, so that it does not flatten those that do not.
        top = min(values.max(), 100 * min(np.nanmax(series.y) for _, series in curves))
        axes.set_ylim(values.min() / 1.2, top * 1.2)
        log_ticks(axes.yaxis)
        for cross in (line for line in axes.lines if line.get_label() == "diverged"):
            cross.set_ydata(np.minimum(cross.get_ydata(), top))


def _band_note(curves: Curves) -> str:
    return BAND_NOTE if any(len(series.y) > 1 for _, series in curves) else ""

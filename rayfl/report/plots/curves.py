"""What happened over the rounds, with one curve for each federated stage."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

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
    panels,
)
from rayfl.report.methods import ReportData, ReportedStage, float_column
from rayfl.report.plots.series import BAND_NOTE, Series
from rayfl.report.study_table import scale_of
from rayfl.report.table import capitalized, short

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
_THIN: DrawOptions = {"marker": "none", "linestyle": "dashed", "linewidth": 1}
_DIVERGED: DrawOptions = {"marker": "x", "markersize": 8, "markeredgewidth": 1.8, "linestyle": "none"}

Curves = list[tuple[ReportedStage, Series]]


def accuracy(report: ReportData) -> Iterator[Plot]:
    if not (curves := _curves(report, f"{report.split}/{report.metric}")):
        return
    figure, axes = panel(ylabel=report.score_label(report.metric))
    entries = _draw(axes, curves)
    if len(curves) == 1 and report.split == "test":
        for stage, series in _curves(report, f"val/{report.metric}"):
            axes.plot(series.x, series.mean, color=stage.style.colour, **_THIN)
            entries.append(("on validation data", {"color": stage.style.colour} | _THIN))
    if report.metric == "pooled":
        for target in sorted({run.target for run in report.runs} - {None}):
            axes.axhline(100 * target, color=TEXT_COLOUR, linestyle="dotted", linewidth=1)
            entries.append(
                (f"target, {100 * target:g}%", _THIN | {"color": TEXT_COLOUR, "linestyle": "dotted"})
            )
    legend(figure, entries)
    caption = "Each client's model on its own data, before any personalizer." + _band_note(curves)
    for stage, _ in curves:
        shared = [method.label for method in stage.methods if method.is_shared_model]
        if len(others := [method.label for method in stage.methods if method.label not in shared]) > 1:
            caption += f" One curve stands for {', '.join(others)}."
        if shared:
            caption += f" It does not show {', '.join(shared)}."
    yield Plot("accuracy_curves", f"{capitalized(report.score_name)} over the rounds", caption, figure)


def central(report: ReportData) -> Iterator[Plot]:
    if report.split != "test" or not (curves := _curves(report, "test/central")):
        return
    figure, axes = panel(ylabel=report.score_label("central"))
    legend(figure, _draw(axes, [(_as_shared_model(stage), series) for stage, series in curves]))
    caption = "The shared model on the source's whole test set." + _band_note(curves)
    yield Plot("central_curves", f"Central {report.score_name} over the rounds", caption, figure)


def _as_shared_model(stage: ReportedStage) -> ReportedStage:
    """With the label and the colour of its shared model, if that has a row of its own."""
    shared = next((method for method in stage.methods if method.is_shared_model), None)
    return replace(stage, label=shared.label, style=shared.style) if shared else stage


def against_bytes(report: ReportData) -> Iterator[Plot]:
    curves = []
    for stage, series in _curves(report, f"{report.split}/{report.metric}"):
        logs = [run.result.rounds for run in stage.runs]
        sent = Series.of(
            (
                float_column(log, "round"),
                np.cumsum(float_column(log, "bytes_up") + float_column(log, "bytes_down")),
            )
            for log in logs
        )
        assert sent
        curves.append((stage, replace(series, x=np.interp(series.x, sent.x, sent.mean))))
    totals = [series.x[-1] for _, series in curves if series.x[-1]]
    if not totals:
        return
    power = int(np.clip(np.log10(max(totals) / 3) // 3, 1, 4))
    unit = ("B", "kB", "MB", "GB", "TB")[power]
    figure, axes = panel(
        ylabel=report.score_label(report.metric), xlabel=f"Sent so far, up and down ({unit})"
    )
    entries: list[LegendEntry] = []
    for stage, series in curves:
        if series.x[-1]:
            replace(series, x=series.x / 1000**power).draw(axes, stage.label, stage.style, len(curves))
            entries.append((stage.label, stage.style.line))
        else:
            axes.axhline(series.mean[-1], color=stage.style.colour, **_THIN)
            entries.append((f"{stage.label}, sending nothing", {"color": stage.style.colour} | _THIN))
    if max(totals) > 20 * min(totals):
        axes.set_xscale("log")
        log_ticks(axes.xaxis)
    legend(figure, entries)
    score = capitalized(report.score_name)
    caption = f"{score} against all that the server and the participants have sent each other."
    yield Plot("accuracy_vs_bytes", f"{score} against communication", caption + _band_note(curves), figure)


def loss(report: ReportData) -> Iterator[Plot]:
    if not (curves := _curves(report, "train_loss")):
        return
    figure, axes = panel(ylabel="Training loss")
    legend(figure, _draw(axes, curves))
    _use_log_scale(axes, curves)
    caption = "The participants' mean loss during local training." + _band_note(curves)
    yield Plot("loss_curves", "Training loss", caption, figure)


def masks(report: ReportData) -> Iterator[Plot]:
    caption = "The subnetworks of each round's participants. Overlap is shared neurons over those in either."
    return _side_by_side(report, _MASKS, "masks", "Masks during the warmup", caption, warmup=False)


def features(report: ReportData) -> Iterator[Plot]:
    columns = {f"{report.split}/{name}": text for name, text in _FEATURES.items()}
    caption = "How well each client's features suit a linear classifier, and its own head."
    return _side_by_side(report, columns, "feature_curves", "Features over the rounds", caption)


def gradient_divergence(report: ReportData) -> Iterator[Plot]:
    caption = (
        "The variance of the participants' gradients for the body. The relative form divides by their mean "
        "square: 0 if they agree, 1 if they cancel."
    )
    return _side_by_side(report, _GRADIENTS, "gradient_divergence", "Gradient divergence", caption)


def own_activation(report: ReportData) -> Iterator[Plot]:
    if not (curves := _curves(report, f"{report.split}/own_activation")):
        return
    figure, axes = panel(ylabel="Activation on own neurons (%)")
    entries = _draw(axes, curves)
    for stage, series in _curves(report, f"{report.split}/own_neurons"):
        axes.plot(series.x, series.mean, color=stage.style.colour, **_THIN)
    legend(figure, [*entries, ("own share of the neurons", {"color": GREY} | _THIN)])
    caption = "A line above its dashed twin means that a client's data excites its own neurons most."
    title = "Specialization over the rounds"
    yield Plot("own_activation_curves", title, caption + _band_note(curves), figure)


def _side_by_side(
    report: ReportData, columns: dict[str, str], name: str, title: str, caption: str, warmup: bool = True
) -> Iterator[Plot]:
    """One figure, with a panel for each of the log's `columns` that has values."""
    found = {column: curves for column in columns if (curves := _curves(report, column))}
    if not found:
        return
    figure, grid = panels(len(found), across=4, height=2.6)
    entries: list[LegendEntry] = []
    for axes, (column, curves) in zip(grid, found.items(), strict=True):
        axes.set_title(columns[column])
        entries += [entry for entry in _draw(axes, curves, warmup) if entry not in entries]
        if column in _MASKS:
            axes.set_ylim(-3, 103)
        if column == "gradient_divergence":
            _use_log_scale(axes, curves)
    legend(figure, entries)
    yield Plot(name, title, caption + _band_note(next(iter(found.values()))), figure)


def _curves(report: ReportData, column: str) -> Curves:
    scale = 100 if column in _MASKS else scale_of(column)
    curves = []
    for stage in report.stages:
        logs = [run.result.rounds for run in stage.runs]
        if series := Series.of(
            (float_column(log, "round"), scale * float_column(log, column)) for log in logs
        ):
            curves.append((stage, series))
    return curves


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
        entries.append(("end of a warmup", _THIN | {"color": GREY, "linestyle": "dotted"}))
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


def _band_note(curves: Curves) -> str:
    return BAND_NOTE if any(len(series.y) > 1 for _, series in curves) else ""

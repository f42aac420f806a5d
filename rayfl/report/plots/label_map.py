"""The federation: which client holds how much of which class."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.figure import Figure

from rayfl.report.figures import GREY, Plot, hide_frame, name_ticks, new_figure
from rayfl.report.methods import ReportData
from rayfl.report.table import scored_clients, short

_MOST_NAMED = 50  # clients whose names fit on the axis
_MOST_SHOWN = 250  # of more clients, a random sample is shown


def label_maps(report: ReportData) -> Iterator[Plot]:
    """One figure for each federation: the methods of a sweep may change the data's settings."""
    maps: dict[str, tuple[Figure, str]] = {}
    for method in report.methods:
        if not method.runs:
            continue
        run = method.runs[0]
        if run.data_digest not in maps and len(table := run.result.table("labels")):
            figure, caption = label_map(table, run.result.summary["classes"])
            if scored_clients(run.result) < (clients := run.result.summary["clients"]):
                caption += f" They are the scored sample, of {clients:,} clients in all."
            if method.has_other_clients_for_each_seed:
                caption += " The first seed's clients are shown."
            maps[run.data_digest] = figure, caption
    for number, (data, (figure, caption)) in enumerate(maps.items(), 1):
        title = "The federation's labels"
        if len(maps) > 1:
            labels = [m.label for m in report.methods if m.runs and m.runs[0].data_digest == data]
            title += ": " + short(", ".join(labels), 90)
        name = "label_map" if number == 1 else f"label_map_{number}"
        yield Plot(name, title, caption, figure)


def label_map(table: pa.Table, classes: list[str]) -> tuple[Figure, str]:
    """The figure and its caption, from a table like labels.parquet."""
    names = table["client"].unique()
    caption = f"{pc.sum(table['samples']).as_py():,} training samples of {len(classes):,} classes"
    caption += f", on {len(names):,} clients. A column is one client's mix of classes."
    if len(names) > _MOST_SHOWN:
        # Means over many clients would look far more even than any one of them is.
        names = names.take(np.sort(np.random.default_rng(0).choice(len(names), _MOST_SHOWN, replace=False)))
        table = table.filter(pc.is_in(table["client"], names))
        caption += f" {_MOST_SHOWN} clients, drawn at random, are shown."
    counts = np.zeros((len(classes), len(names)))
    cells = pc.index_in(table["label"], pa.array(classes)), pc.index_in(table["client"], names)
    np.add.at(counts, tuple(cell.to_numpy() for cell in cells), table["samples"].to_numpy())
    sizes = counts.sum(axis=0)
    shares = 100 * counts / sizes
    is_named = len(names) <= _MOST_NAMED
    order = np.arange(len(names)) if is_named else np.lexsort((-shares.max(axis=0), shares.argmax(axis=0)))

    height = float(np.clip(0.19 * len(classes), 1.1, 4.2))
    figure = new_figure(height + 1.3, is_wide=True)
    top, axes = figure.subplots(2, height_ratios=(0.6, height), sharex=True)
    edges = np.arange(len(names) + 1) - 0.5
    top.stairs(sizes[order], edges, fill=True, color=GREY, alpha=0.6, linewidth=0)
    top.set_ylabel("Samples")
    top.tick_params(axis="x", length=0)
    top.grid(False, axis="x")
    top.set_yticks([0, sizes.max()], ["0", f"{sizes.max():,.0f}"])
    # With many classes most shares are tiny, and one client's 100% must not make the rest invisible.
    full = np.quantile(shares[shares > 0], 0.99 if len(classes) > 20 else 1)
    image = axes.imshow(shares[:, order], "Blues", aspect="auto", interpolation="none", vmin=0, vmax=full)
    extend = "max" if full < shares.max() else "neither"
    figure.colorbar(
        image, ax=[top, axes], label="Share of its samples (%)", pad=0.015, aspect=25, extend=extend
    )
    hide_frame(axes)
    name_ticks(axes.yaxis, classes, 22, limit=20)
    axes.set(ylabel="Class", xlabel="Client" if is_named else "Clients, by their commonest class", xticks=[])
    if is_named:
        name_ticks(axes.xaxis, names.to_pylist(), _MOST_NAMED)
        top.vlines(edges[1:], 0, sizes, "white", linewidth=1)
    return figure, caption

"""The t-SNE maps of a few clients' features."""

from collections.abc import Iterator

import matplotlib
import numpy as np

from rayfl.report.figures import DrawOptions, MethodStyle, Plot, legend, panels
from rayfl.report.methods import ReportData, float_column
from rayfl.report.table import short

_MOST_NAMED = 30  # classes in the legend


def tsne(report: ReportData) -> Iterator[Plot]:
    found = []
    for method in report.methods:
        tables = method.diagnostic_tables("tsne")
        if not tables:
            continue
        # A run that has test samples maps those, and a page on validation data must not show them.
        if report.split == "test" or "test" not in method.scored_runs[0].result.results[method.name]:
            found.append((method, tables[0]))
    if not found:
        return
    present = {label for _, table in found for label in table["label"].unique().to_pylist()}
    known = (name for method, _ in found for name in method.runs[0].result.summary["classes"])
    classes = list(dict.fromkeys(name for name in known if name in present))
    # Classes have colours of their own, so that none is taken for a method.
    colours = matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, len(classes)))[:, :3] * 0.85
    marks: list[DrawOptions] = [MethodStyle(n).point | {"color": colour} for n, colour in enumerate(colours)]

    figure, grid = panels(len(found), across=4, height=3.2 if len(found) < 4 else 2.5)
    for axes, (method, table) in zip(grid, found, strict=True):
        x, y = float_column(table, "x"), float_column(table, "y")
        labels = np.array(table["label"].to_pylist())
        for name, mark in zip(classes, marks, strict=True):
            axes.plot(x[labels == name], y[labels == name], label=name, alpha=0.85, markeredgewidth=0, **mark)
        axes.set(xticks=[], yticks=[])
        axes.set_title(short(method.label, 28))
        axes.spines[:].set_visible(True)
    if len(classes) <= _MOST_NAMED:
        legend(figure, list(zip(classes, marks, strict=True)))
    caption = (
        f"Held-out samples of {len(found[0][1]['client'].unique())} clients, each through its own model, "
        "marked by class. Each map is fitted apart, so only the grouping can be compared."
    )
    if report.has_seeds:
        caption += " The first seed is shown."
    yield Plot("tsne", "Features, by t-SNE", caption, figure)

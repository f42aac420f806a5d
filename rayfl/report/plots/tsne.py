"""The t-SNE maps of a few clients' features."""

from collections.abc import Iterator

import matplotlib
import numpy as np

from rayfl.report.canvas import Plot, legend, panels
from rayfl.report.labels import short
from rayfl.report.looks import Drawn, Look
from rayfl.report.methods import Findings, numbers

_NAMED = 30  # classes in the legend


def tsne(findings: Findings) -> Iterator[Plot]:
    # A map is of test samples, where there are any.
    found = [
        (method, tables[0])
        for method in findings.methods
        if (tables := method.tables("tsne"))
        and (findings.split == "test" or "test" not in method.scored[0].result.results[method.name])
    ]
    if not found:
        return
    present = {label for _, table in found for label in table["label"].unique().to_pylist()}
    known = (name for method, _ in found for name in method.runs[0].result.summary["classes"])
    classes = list(dict.fromkeys(name for name in known if name in present))
    # Classes have colours of their own, so that none is taken for a method.
    colours = matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, len(classes)))[:, :3] * 0.85
    marks: list[Drawn] = [Look(n).point | {"color": colour} for n, colour in enumerate(colours)]

    figure, grid = panels(len(found), across=4, height=3.2 if len(found) < 4 else 2.5)
    for axes, (method, table) in zip(grid, found, strict=True):
        x, y, labels = numbers(table, "x"), numbers(table, "y"), np.array(table["label"].to_pylist())
        for name, mark in zip(classes, marks, strict=True):
            axes.plot(x[labels == name], y[labels == name], label=name, alpha=0.85, markeredgewidth=0, **mark)
        axes.set(xticks=[], yticks=[])
        axes.set_title(short(method.label, 28))
        axes.spines[:].set_visible(True)
    if len(classes) <= _NAMED:
        legend(figure, list(zip(classes, marks, strict=True)))
    caption = (
        f"Held-out samples of {len(found[0][1]['client'].unique())} clients, each through its own model, "
        "marked by class. Each map is fitted apart, so only the grouping can be compared."
    ) + " The first seed is shown." * findings.has_seeds
    yield Plot("tsne", "Features, by t-SNE", caption, figure)

"""A[i, j]: client i's model on client j's data."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayfl.data.dataset import Array
from rayfl.report.canvas import Plot, bare, name_ticks, panels
from rayfl.report.labels import short
from rayfl.report.methods import SPLIT_NAMES, Findings, Method, numbers, over_seeds, where
from rayfl.report.table import capitalized

_NUMBERED = 8  # clients


def cross_client(findings: Findings) -> Iterator[Plot]:
    found = [(method, *square) for method in findings.methods if (square := _square(method))]
    if not found:
        return
    figure, grid = panels(len(found), across=5, height=3.1 if len(found) in (1, 3) else 2.3, half=2)
    figure.set_layout_engine("compressed")
    lowest = min(np.nanmin(scores) for _, _, scores in found)
    highest = max(np.nanmax(scores) for _, _, scores in found)
    for axes, (method, names, scores) in zip(grid, found, strict=True):
        image = axes.imshow(scores, "viridis", interpolation="none", vmin=lowest, vmax=highest)
        axes.set_title(short(method.label, 24))
        bare(axes)
        for axis in (axes.xaxis, axes.yaxis):
            name_ticks(axis, names, 8, limit=12)
        for (row, column), score in np.ndenumerate(scores) if len(names) <= _NUMBERED else ():
            ink = "white" if score < (lowest + highest) / 2 else "black"
            axes.text(
                column,
                row,
                f"{score:.0f}" * np.isfinite(score).item(),
                c=ink,
                ha="center",
                va="center",
                size=8,
            )
    figure.colorbar(image, ax=grid, label=f"{capitalized(findings.score)} (%)", pad=0.02, aspect=25)
    grid[0].set_ylabel("Model of client")
    figure.supxlabel("Data of client", fontsize=9.5)
    caption = (
        f"A row is one client's model, on each client's {SPLIT_NAMES[findings.split]} data. The diagonal is "
        "Local, and the rest is Global."
    ) + " Cells are means over the seeds." * findings.has_seeds
    method, names, _ = found[0]
    if len(names) < method.runs[0].result.summary["clients"]:
        caption += f" A panel of {len(names)} clients is shown."
    yield Plot("cross_client_matrix", "Every model on every client's data", caption, figure)


def _square(method: Method) -> tuple[list[str], Array] | None:
    tables: list[pa.Table] = [
        where(run.matrix, method=method.name, split=method.split) for run in method.scored
    ]
    if not (tables := [table for table in tables if len(table)]):
        return None
    names = tables[0]["other"].unique()
    seeds = np.full((len(tables), len(names), len(names)), np.nan)
    for square, table in zip(seeds, tables, strict=True):
        rows, columns = (pc.index_in(table[side], names).to_numpy() for side in ("client", "other"))
        square[rows, columns] = 100 * numbers(table, "score")
    return (names.to_pylist(), over_seeds(seeds)) if np.isfinite(seeds).any() else None

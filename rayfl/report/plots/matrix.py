"""The cross-client matrix: row i and column j hold the score of client i's model on client j's data."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from rayfl.data.dataset import Array
from rayfl.report.figures import Plot, hide_frame, name_ticks, panels
from rayfl.report.methods import ReportData, ReportedMethod, float_column, mean_over_seeds, where
from rayfl.report.table import capitalized, short
from rayfl.report.titles import SPLIT_NAMES

_MOST_WRITTEN = 8  # with more clients, the scores do not fit in the cells


def cross_client(report: ReportData) -> Iterator[Plot]:
    found = [(method, *square) for method in report.methods if (square := _square(method))]
    if not found:
        return
    figure, grid = panels(len(found), across=5, height=3.1 if len(found) in (1, 3) else 2.3, half=2)
    figure.set_layout_engine("compressed")
    lowest = min(np.nanmin(scores) for _, _, scores in found)
    highest = max(np.nanmax(scores) for _, _, scores in found)
    if lowest == highest:  # Matplotlib would widen the scale of the last panel alone
        lowest -= 1
    for axes, (method, names, scores) in zip(grid, found, strict=True):
        image = axes.imshow(scores, "viridis", interpolation="none", vmin=lowest, vmax=highest)
        axes.set_title(short(method.label, 24))
        hide_frame(axes)
        for axis in (axes.xaxis, axes.yaxis):
            name_ticks(axis, names, 8, limit=12)
        if len(names) <= _MOST_WRITTEN:
            for (row, column), score in np.ndenumerate(scores):
                text = f"{score:.0f}" if np.isfinite(score) else ""
                colour = "white" if score < (lowest + highest) / 2 else "black"
                axes.text(column, row, text, c=colour, ha="center", va="center", size="small")
    figure.colorbar(image, ax=grid, label=f"{capitalized(report.score_name)} (%)", pad=0.02, aspect=25)
    grid[0].set_ylabel("Model of client")
    figure.supxlabel("Data of client", fontsize="medium")
    caption = (
        f"A row is one client's model, on each client's {SPLIT_NAMES[report.split]} data. The diagonal is "
        "Local, and the rest is Global."
    )
    if any(method.has_other_clients_for_each_seed for method, _, _ in found):
        caption += " The first seed is shown."
    elif report.has_seeds:
        caption += " Cells are means over the seeds."
    method, names, _ = found[0]
    if len(names) < method.runs[0].result.summary["clients"]:
        caption += f" A panel of {len(names)} clients is shown."
    yield Plot("cross_client_matrix", "Every model on every client's data", caption, figure)


def _square(method: ReportedMethod) -> tuple[list[str], Array] | None:
    """The panel's clients, and their matrix in percent as a mean over the seeds. None if there is none."""
    runs = method.scored_runs[:1] if method.has_other_clients_for_each_seed else method.scored_runs
    found = (where(run.matrix, method=method.name, split=method.split) for run in runs)
    tables = [table for table in found if len(table)]
    if not tables:
        return None
    names = tables[0]["other"].unique()
    seeds = np.full((len(tables), len(names), len(names)), np.nan)
    for square, table in zip(seeds, tables, strict=True):
        rows, columns = (pc.index_in(table[side], names).to_numpy() for side in ("client", "other"))
        square[rows, columns] = 100 * float_column(table, "score")
    return (names.to_pylist(), mean_over_seeds(seeds)) if np.isfinite(seeds).any() else None

"""A run's figures."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rayfl.experiment.result import Result
from rayfl.report.table import main_split

_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "text.parse_math": False,  # a label with $ in it stays text
    "svg.hashsalt": "rayfl",
}


@dataclass(frozen=True)
class Plot:
    caption: str
    uri: str


def run_plots(result: Result) -> list[Plot]:
    plots: list[Plot] = []

    @contextmanager
    def plot(caption: str, x: str, y: str) -> Iterator[Axes]:
        with matplotlib.rc_context(_STYLE):
            figure = Figure(figsize=(5, 3.3), layout="constrained")
            yield figure.add_subplot(xlabel=x, ylabel=y)
            image = io.BytesIO()
            figure.savefig(image, format="svg", metadata={"Date": None})
        plots.append(
            Plot(caption, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())
        )

    rounds = result.rounds
    if splits := [split for split in ("val", "test") if f"{split}/local" in rounds.column_names]:
        with plot(
            "Each client's model on its own data, before personalization", "Round", "Accuracy (%)"
        ) as axes:
            for split in splits:
                _curve(axes, rounds, f"{split}/local", 100, label="validation" if split == "val" else split)
            axes.legend()
    if "train_loss" in rounds.column_names:
        with plot("The participants' loss during local training", "Round", "Training loss") as axes:
            _curve(axes, rounds, "train_loss")
    split = main_split(result.results)
    if points := {label: r[split] for label, r in result.results.items() if "global" in r[split]}:
        with plot(
            f"Own against other clients' {split} data", "Global accuracy (%)", "Local accuracy (%)"
        ) as axes:
            marks = [axes.scatter(100 * p["global"], 100 * p["local"], s=60) for p in points.values()]
            axes.legend(marks, list(points), loc="upper left", bbox_to_anchor=(1, 1))
            axes.margins(0.2)
        with plot(f"Each client's own {split} score, lowest first", "Clients (%)", "Accuracy (%)") as axes:
            lines = [_ranked(axes, result.clients, label, split) for label in points]
            axes.legend(lines, list(points))
    return plots


def _curve(axes: Axes, rounds: pa.Table, column: str, scale: float = 1, label: str | None = None) -> None:
    filled = rounds.select(["round", column]).drop_null()
    marker = "o" if len(filled) < 30 else None
    axes.plot(filled["round"].to_numpy(), scale * filled[column].to_numpy(), marker=marker, ms=3, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _ranked(axes: Axes, clients: pa.Table, label: str, split: str) -> Any:
    rows = clients.select(["method", "split", "score"]).drop_null().to_pylist()
    scores = sorted(100 * row["score"] for row in rows if (row["method"], row["split"]) == (label, split))
    return axes.plot([100 * (rank + 0.5) / len(scores) for rank in range(len(scores))], scores)[0]

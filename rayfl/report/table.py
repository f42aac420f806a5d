"""The table of a run's results, as text that the terminal and the page both show."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rayfl.evaluation.metrics import SHARES
from rayfl.report.labels import short
from rayfl.runner.result import Result
from rayfl.storage.summary import Results

# Each metric's heading and meaning, in the order of the columns.
COLUMNS = {
    "local": ("Local", "each client's model on its own data"),
    "global": ("Global", "each client's model on the other clients' data"),
    "average": ("Average", "the mean of Local and Global"),
    "worst": ("Worst", "each model's lowest score on another client"),
    "c_std": ("C-Std", "the standard deviation of Local across clients"),
}
# The same, in the words of the papers on federated foundation models.
ADAPTER_COLUMNS = {
    "local": ("Personalization", "Local, each client's model on its own task"),
    "overall": ("Test-time", "test-time personalization, or Overall: each client's model on all the tasks"),
    "global": ("Other tasks", "Global, each client's model on the other clients' tasks"),
}
_TITLES = {"auroc": "AUROC", "f1": "F1", "r2": "R²", "rmse": "RMSE", "mae": "MAE", "rouge1": "ROUGE-1"}
_MATRIX_CLIENTS = 10


@dataclass(frozen=True)
class ResultTable:
    title: str
    headings: list[str]
    rows: list[list[str]]


def main_split(results: Results) -> str:
    return "test" if any("test" in splits for splits in results.values()) else "val"


def metric_title(name: str) -> str:
    """As it stands in a sentence."""
    return _TITLES.get(name, name.replace("_", " "))


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def score_title(config: dict[str, Any]) -> str:
    return metric_title(config["task"]["metrics"][0])


def score_columns(config: dict[str, Any]) -> dict[str, str]:
    """The headings of a run's main table, by metric."""
    columns = {name: heading for name, (heading, _) in COLUMNS.items()}
    if config["model"]["name"] == "hf":
        columns = {name: heading for name, (heading, _) in ADAPTER_COLUMNS.items()}
    return columns | {name: capitalized(metric_title(name)) for name in config["task"]["metrics"][1:]}


def result_table(run: Result, split: str) -> ResultTable:
    def cell(name: str, value: float | None) -> str:
        return "-" if value is None else f"{100 * value:.1f}" if name in SHARES else f"{value:.4g}"

    columns = score_columns(run.config)
    rows = [
        [label, *(cell(n, scores[split].get(n)) for n in columns)] for label, scores in run.results.items()
    ]
    title = f"{'Test' if split == 'test' else 'Validation'} {score_title(run.config)} (%)"
    return ResultTable(title, ["Method", *columns.values()], rows)


def matrix_tables(run: Result, split: str) -> Iterator[ResultTable]:
    """For a few clients that adapt a foundation model, each method's scores by client and task."""
    is_small = run.config["model"]["name"] == "hf" and run.summary["clients"] <= _MATRIX_CLIENTS
    cells = [row for row in run.table("matrix").to_pylist() if row["split"] == split] if is_small else []
    for label in dict.fromkeys(cell["method"] for cell in cells):
        scores = {(c["client"], c["other"]): c["score"] for c in cells if c["method"] == label}
        clients, others = (list(dict.fromkeys(side)) for side in zip(*scores, strict=True))
        rows = [
            [
                short(client, 24),
                *("-" if (s := scores[client, other]) is None else f"{100 * s:.1f}" for other in others),
            ]
            for client in clients
        ]
        yield ResultTable(
            f"{label}: a row's model on a column's data",
            ["Client", *(short(other, 12) for other in others)],
            rows,
        )

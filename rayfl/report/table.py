"""The tables of a run's results, and the wording that the terminal, the page and the figures share."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rayfl.evaluation.metrics import SAMPLE_MEANS, SHARES, metric_title
from rayfl.report.number_formats import format_value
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
# Only where the source has a test set, and the method a shared model.
CENTRAL = ("Central", "the shared model on the source's whole test set")
# `COLUMNS`, in the words of the papers on federated foundation models.
ADAPTER_COLUMNS = {
    "local": ("Personalization", "Local, each client's model on its own task"),
    "overall": ("Test-time", "test-time personalization, or Overall: each client's model on all the tasks"),
    "global": ("Other tasks", "Global, each client's model on the other clients' tasks"),
}
# The measures of the rounds that stand beside the scores wherever a run has them, and their headings.
COSTS = {
    "epsilon": "ε",
    "simulated_seconds": "Simulated seconds",
    "simulated_seconds_to_test_target": "Seconds to target",
    "simulated_seconds_to_val_target": "Seconds to target (val)",
}
_SPLIT_TITLES = {"test": "Test", "val": "Validation"}
_MATRIX_CLIENTS = 10  # the most for which the cross-client matrix is shown as a table


@dataclass(frozen=True)
class ResultTable:
    title: str
    headings: list[str]
    rows: list[list[str]]
    caption: str = ""  # what the numbers are, and what they cover
    groups: Sequence[str] = ()  # above each heading, if several columns belong together
    best: frozenset[tuple[int, int]] = frozenset()  # the row and the position of each column's best cells

    @property
    def full_headings(self) -> list[str]:
        groups = self.groups or [""] * len(self.headings)
        return [f"{group}: {own}" if group else own for group, own in zip(groups, self.headings, strict=True)]


def main_split(results: Results) -> str:
    return "test" if any("test" in splits for splits in results.values()) else "val"


def short(label: object, limit: int = 40) -> str:
    """The user's text on one line of at most `limit` characters. A longer text loses its middle."""
    text = re.sub(r"[\s\x00-\x1f\x7f\ufffe\uffff]+", " ", str(label))
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def labels_of(config: dict[str, Any]) -> list[str]:
    """The algorithm's label, and then those of the personalizers."""
    parts = (config["algorithm"], *config["personalize"])
    return [part.get("label") or part["name"].rpartition(":")[2] for part in parts]


def score_title(config: dict[str, Any]) -> str:
    return metric_title(config["task"]["metrics"][0])


def score_columns(config: dict[str, Any]) -> dict[str, str]:
    """The headings of a run's main table, by metric."""
    described = ADAPTER_COLUMNS if config["model"]["name"] == "hf" else COLUMNS
    columns = {name: heading for name, (heading, _) in described.items()}
    return columns | {name: capitalized(metric_title(name)) for name in config["task"]["metrics"][1:]}


def result_table(run: Result, split: str) -> ResultTable:
    columns = score_columns(run.config)
    if any("central" in splits.get(split, ()) for splits in run.results.values()):
        columns = {"central": CENTRAL[0]} | columns
    costs = _costs(run, split)
    rows = [
        [label, *_cells(splits.get(split, {}), columns), *costs.values()]
        for label, splits in run.results.items()
    ]
    title = f"{_SPLIT_TITLES[split]} {score_title(run.config)} (%)"
    return ResultTable(title, ["Method", *columns.values(), *costs], rows)


def _costs(run: Result, split: str) -> dict[str, str]:
    """By heading."""
    training, to_target = run.summary["training"], f"simulated_seconds_to_{split}_target"
    costs = {COSTS["epsilon"]: format_value("epsilon", training["epsilon"])} if "epsilon" in training else {}
    if "simulated_seconds" in training:
        name = "simulated_seconds" if run.config["eval"]["target"] is None else to_target
        costs[COSTS[name]] = format_value(name, training[name]) if name in training else "-"
    return costs


def pooled_table(run: Result, split: str) -> Iterator[ResultTable]:
    """Where a metric is no mean over samples, its mean over the clients can be far from its pooled value."""
    first, *further = names = run.config["task"]["metrics"]
    if SAMPLE_MEANS.issuperset(names) or not run.summary["built"]:  # release 1 did not pool the rows
        return
    rows = []
    for label, splits in run.results.items():
        for kind, rows_of in (("pooled", "all clients'"), ("central", "the source's")):
            if kind in (scores := splits.get(split, {})):
                rows.append([label, rows_of, *_cells(scores, [kind, *(f"{kind}_{n}" for n in further)])])
    if rows:
        headings = ["Method", "Rows", *(capitalized(metric_title(name)) for name in (first, *further))]
        yield ResultTable(f"{_SPLIT_TITLES[split]} scores, on all rows together", headings, rows)


def table_notes(run: Result) -> Iterator[str]:
    """What a heading does not say."""
    if run.config["task"]["name"] == "regression" and "r2" in run.config["task"]["metrics"]:
        yield "R² is against the variance of all the training labels, not against each client's own."
    if faulty := run.summary["faulty_clients"]:
        yield f"Under an attack, the faulty clients are not scored: {faulty:,} of {run.summary['clients']:,}."
    if (scored := scored_clients(run)) < run.summary["clients"] - faulty:
        yield f"The scores are those of a fixed sample: {scored:,} of the {run.summary['clients']:,} clients."
    if "epsilon" in run.summary["training"] and run.config.get("privacy"):
        yield _about_epsilon(run.config["privacy"])


def _about_epsilon(privacy: dict[str, Any]) -> str:
    covered = "what the server makes of one client's updates"
    if privacy["mode"] == "local":
        covered = "the uploads of the client that took part most often"
    text = f"ε is at δ = {privacy['delta']:g}, and covers {covered}. It does not cover scores or tuning."
    if privacy["noise_cohort"]:
        text += (
            f" It is not the run's own ε, but that of a deployment with {privacy['noise_cohort']:,} of "
            f"{privacy['population']:,} clients in a round."
        )
    return text


def scored_clients(run: Result) -> int:
    clients, new = int(run.summary["clients"]), int(run.config["new_clients"])
    size = run.config["eval"].get("clients") or clients
    return min(size, clients - new - run.summary["faulty_clients"]) + min(size, new)


def _cells(scores: dict[str, float], names: Iterable[str]) -> list[str]:
    return [_percent(scores.get(n)) if n not in scores or n in SHARES else f"{scores[n]:.4g}" for n in names]


def matrix_tables(run: Result, split: str) -> Iterator[ResultTable]:
    """For a few clients that adapt a foundation model, each method's scores by client and task."""
    if run.config["model"]["name"] != "hf" or run.summary["clients"] > _MATRIX_CLIENTS:
        return
    cells = [row for row in run.table("matrix").to_pylist() if row["split"] == split]
    for label in dict.fromkeys(cell["method"] for cell in cells):
        scores = {(c["client"], c["other"]): c["score"] for c in cells if c["method"] == label}
        clients = dict.fromkeys(client for client, _ in scores)
        others = dict.fromkeys(other for _, other in scores)
        headings = ["Client", *(short(other, 12) for other in others)]
        rows = [
            [short(client, 24), *(_percent(scores[client, other]) for other in others)] for client in clients
        ]
        yield ResultTable(f"{label}: a row's model on a column's data", headings, rows)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"

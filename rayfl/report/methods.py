"""What the figures draw on: methods, each with a run for every seed. A single run is the case of one seed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayfl.config.identity import repetition_key
from rayfl.core.errors import reading
from rayfl.data.dataset import Array
from rayfl.evaluation.labels import new_clients_label, shared_label
from rayfl.report.looks import Look
from rayfl.report.table import score_title
from rayfl.runner.result import Result
from rayfl.storage.folder import RunFolder

SPLIT_NAMES = {"val": "validation", "test": "test"}


def where(table: pa.Table, **values: object) -> pa.Table:
    if not len(table):
        return table
    return table.filter(reduce(pc.and_, (pc.equal(table[name], value) for name, value in values.items())))


def numbers(table: pa.Table, column: str) -> Array:
    """NaN for whatever is absent or not finite."""
    if column not in table.column_names:
        return np.full(len(table), np.nan)
    values = table[column].cast(pa.float64(), safe=False).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def over_seeds(rows: Iterable[Array]) -> Array:
    """The mean of the rows that have each entry."""
    return np.ma.masked_invalid(np.stack(list(rows))).mean(axis=0).filled(np.nan)


class Run:
    def __init__(self, result: Result) -> None:
        self.result, config = result, result.config
        self.data: str = result.summary["inputs"]["data"]
        with reading(RunFolder(result.path).config, "the complete settings that the run wrote"):
            self.seed, self.rounds, self.new_clients = (
                int(config[k]) for k in ("seed", "rounds", "new_clients")
            )
            self.source, self.model = config["data"]["source"]["name"], config["model"]["name"]
            self.model = config["model"].get("backbone", self.model)
            self.target, self.panel = config["eval"]["target"], int(config["eval"]["panel"])
            # Its algorithm's label, and then its personalizers'.
            self.names: list[str] = [
                part.get("label") or part["name"].rpartition(":")[2]
                for part in (config["algorithm"], *config["personalize"])
            ]

    def key(self, rounds_only: bool = False) -> str:
        """Equal for runs that differ only in their seed."""
        trained_with = RunFolder(self.result.path).read_trained_config()
        return repetition_key(trained_with, self.result.summary["inputs"], rounds_only)

    @property
    def has_shared_model(self) -> bool:
        label = shared_label(self.names[0])
        return label in self.result.results and label not in self.names

    @cached_property
    def matrix(self) -> pa.Table:
        """Only the square of the panel's clients, which stays small however many clients there are."""
        table = self.result.table("matrix")
        return table.filter(pc.is_in(table["client"], table["other"].unique())) if len(table) else table


@dataclass(frozen=True)
class Method:
    label: str
    name: str  # its label within the runs
    runs: list[Run]
    split: str
    statuses: Counter[str] = field(default_factory=Counter)
    look: Look = field(default=Look(0))

    @property
    def scored(self) -> list[Run]:
        return [run for run in self.runs if run.result.results.get(self.name, {}).get(self.split)]

    @property
    def is_personalizer(self) -> bool:
        return any(self.name in run.names[1:] for run in self.runs)

    @property
    def start(self) -> "Method":
        """The same runs before personalization."""
        return replace(self, name=self.runs[0].names[0], runs=self.scored)

    @property
    def is_personal(self) -> bool:
        """Whether each client has a model of its own."""
        return any(len(where(run.matrix, method=self.name)) for run in self.scored[:1])

    def values(self, column: str) -> Array:
        """By seed, for `METRIC`, `new/METRIC` (the new clients') or `training/MEASURE`."""
        group, _, metric = column.rpartition("/")
        name = new_clients_label(self.name) if group == "new" else self.name
        found = [
            run.result.summary["training"]
            if group == "training"
            else run.result.results.get(name, {}).get(self.split, {})
            for run in self.scored
        ]
        return np.array([measures[metric] for measures in found if metric in measures])

    def client_tables(self) -> list[pa.Table]:
        """By seed, for the clients that took part in training."""
        found = (where(r.result.clients, method=self.name, split=self.split, new=False) for r in self.scored)
        return [table for table in found if len(table)]

    def clients(self, column: str) -> Array:
        """By seed and then client. It has no rows until the method is scored."""
        rows = [numbers(table, column) for table in self.client_tables()]
        return np.stack(rows) if rows else np.empty((0, 0))

    def tables(self, diagnostic: str) -> list[pa.Table]:
        found = (where(run.result.table(diagnostic), method=self.name) for run in self.scored)
        return [table for table in found if len(table)]


@dataclass(frozen=True)
class Stage:
    """A federated stage, and the methods that start from it."""

    label: str
    look: Look
    runs: list[Run]
    methods: list[Method]


class Findings:
    """The methods of one page. `metric` is the score that its curves follow."""

    def __init__(self, methods: list[Method], split: str, metric: str = "local") -> None:
        self.methods = [replace(method, look=Look(number)) for number, method in enumerate(methods)]
        self.split, self.metric = split, metric
        self.runs = list(dict.fromkeys(run for method in methods for run in method.runs))
        self.score = score_title(self.runs[0].result.config) if self.runs else "score"
        self.has_seeds = any(len(method.runs) > 1 for method in methods)

    def accuracy(self, metric: str = "local") -> str:
        """An axis's label."""
        return f"{metric.capitalize()} {SPLIT_NAMES[self.split]} {self.score} (%)"

    def having(self, column: str) -> list[Method]:
        return [method for method in self.methods if len(method.values(column))]

    @cached_property
    def stages(self) -> list[Stage]:
        groups: dict[Any, list[Method]] = {}
        for method in self.methods:
            if method.runs:
                groups.setdefault(method.runs[0].key(rounds_only=True), []).append(method)
        stages: list[Stage] = []
        for methods in groups.values():
            runs = sorted((r for m in methods for r in m.runs), key=lambda run: run.result.rounds.shape)
            plain = [method for method in methods if not method.is_personalizer]
            label, look = (plain or methods)[0].label, (plain or methods)[0].look
            if not plain and len(methods) > 1:
                label, look = (
                    f"{runs[0].names[0]}, before {label} etc.",
                    Look(len(self.methods) + len(stages)),
                )
            elif not plain:
                label += ", before personalization"
            stages.append(Stage(label, look, list({run.seed: run for run in runs}.values()), methods))
        return stages

"""The data behind a page's figures and tables: its methods, each with one run for every seed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayfl.config.identity import repetition_key
from rayfl.core.errors import reading
from rayfl.data.dataset import Array
from rayfl.evaluation.labels import new_clients_label, shared_label
from rayfl.report.figures import MethodStyle
from rayfl.report.table import labels_of, score_title, scored_clients
from rayfl.report.titles import SPLIT_NAMES
from rayfl.runner.result import Result
from rayfl.storage.folder import RunFolder


def where(table: pa.Table, **values: object) -> pa.Table:
    """The rows whose columns have these values."""
    if not len(table):
        return table
    return table.filter(reduce(pc.and_, (pc.equal(table[name], value) for name, value in values.items())))


def float_column(table: pa.Table, column: str) -> Array:
    """The column as floats, with NaN for whatever is absent or not finite."""
    if column not in table.column_names:
        return np.full(len(table), np.nan)
    values = table[column].cast(pa.float64(), safe=False).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def mean_over_seeds(rows: Iterable[Array]) -> Array:
    """The mean of one row for each seed. Entries that are not finite are left out."""
    return np.ma.masked_invalid(np.stack(list(rows))).mean(axis=0).filled(np.nan)


class ReportedRun:
    """A run's result, with the settings that a page reads."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self.data_digest: str = result.summary["inputs"]["data"]
        config = result.config
        with reading(RunFolder(result.path).config, "the complete settings that the run wrote"):
            self.seed = int(config["seed"])
            self.rounds = int(config["rounds"])
            self.new_clients = int(config["new_clients"])
            self.source = config["data"]["source"]["name"]
            self.model = config["model"].get("backbone", config["model"]["name"])
            self.target = config["eval"]["target"]
            self.panel = int(config["eval"]["panel"])
            self.scored_clients = scored_clients(result)
            self.labels = labels_of(config)
        self.kept_round: int = result.summary["best_round"] or len(result.rounds)

    def key(self, rounds_only: bool = False) -> str:
        """Equal for runs that differ only in their seed. With `rounds_only`, personalizers may differ too."""
        trained_with = RunFolder(self.result.path).read_trained_config()
        return repetition_key(trained_with, self.result.summary["inputs"], rounds_only)

    @property
    def has_shared_model(self) -> bool:
        label = shared_label(self.labels[0])
        return label in self.result.results and label not in self.labels

    @cached_property
    def matrix(self) -> pa.Table:
        """The cross-client scores among the panel's clients alone, so its size is bounded."""
        table = self.result.table("matrix")
        return table.filter(pc.is_in(table["client"], table["other"].unique())) if len(table) else table


@dataclass(frozen=True)
class ReportedMethod:
    """An algorithm or a personalizer on the page, with its runs."""

    label: str  # on the page
    name: str  # its label in the runs' own files
    runs: list[ReportedRun]
    split: str = ""  # the one that the page shows, known once all the runs are loaded
    statuses: Counter[str] = field(default_factory=Counter)  # how many runs have each status
    style: MethodStyle = field(default=MethodStyle(0))

    @property
    def scored_runs(self) -> list[ReportedRun]:
        return [run for run in self.runs if run.result.results.get(self.name, {}).get(self.split)]

    @property
    def is_personalizer(self) -> bool:
        return any(self.name in run.labels[1:] for run in self.runs)

    @property
    def is_shared_model(self) -> bool:
        """Whether it is an algorithm's shared model, without any client's own part."""
        return any(run.has_shared_model and self.name == shared_label(run.labels[0]) for run in self.runs)

    @property
    def before_personalization(self) -> "ReportedMethod":
        """The algorithm of the same runs."""
        return replace(self, name=self.runs[0].labels[0], runs=self.scored_runs)

    @property
    def is_personal(self) -> bool:
        """Whether each client has a model of its own."""
        runs = self.scored_runs
        return bool(runs) and len(where(runs[0].matrix, method=self.name)) > 0

    def values(self, column: str) -> Array:
        """One for each seed. `column` is `METRIC`, `new/METRIC`, `training/MEASURE` or `log/NAME`."""
        if column.startswith("log/"):
            logs = (run.result.summary["logged"].get(self.name, {}) for run in self.runs)
            return np.array([value for log in logs if (value := log.get(column[4:])) is not None])
        group, _, metric = column.rpartition("/")
        if group == "training":
            found = [run.result.summary["training"] for run in self.scored_runs]
        else:
            name = new_clients_label(self.name) if group == "new" else self.name
            found = [run.result.results.get(name, {}).get(self.split, {}) for run in self.scored_runs]
        return np.array([measures[metric] for measures in found if metric in measures])

    def client_tables(self) -> list[pa.Table]:
        """One table for each seed, of the clients that took part in training."""
        found = (
            where(run.result.clients, method=self.name, split=self.split, new=False)
            for run in self.scored_runs
        )
        return [table for table in found if len(table)]

    def client_values(self, column: str) -> Array:
        """An array of shape (seeds, clients). It is empty until the method is scored."""
        rows = [float_column(table, column) for table in self.client_tables()]
        return np.stack(rows) if rows else np.empty((0, 0))

    @property
    def has_other_clients_for_each_seed(self) -> bool:
        return len({run.data_digest for run in self.runs}) > 1

    def by_client(self, column: str) -> Array:
        """Each client's mean over the seeds; or, if the seeds have other clients, all of theirs in turn."""
        values = self.client_values(column)
        return (
            values.ravel()
            if self.has_other_clients_for_each_seed or not len(values)
            else mean_over_seeds(values)
        )

    def logs_by_client(self, column: str) -> bool:
        return bool(np.isfinite(self.client_values(column)).any())

    def diagnostic_tables(self, diagnostic: str) -> list[pa.Table]:
        """One table for each seed that has the diagnostic."""
        found = (where(run.result.table(diagnostic), method=self.name) for run in self.scored_runs)
        return [table for table in found if len(table)]


@dataclass(frozen=True)
class ReportedStage:
    """A federated stage, and the methods that start from it."""

    label: str
    style: MethodStyle
    runs: list[ReportedRun]
    methods: list[ReportedMethod]


class ReportData:
    """The methods of one page. `metric` is the score that its curves follow."""

    def __init__(self, methods: list[ReportedMethod], split: str, metric: str = "local") -> None:
        self.methods = [replace(method, style=MethodStyle(number)) for number, method in enumerate(methods)]
        self.split = split
        self.metric = metric
        self.runs = list(dict.fromkeys(run for method in methods for run in method.runs))
        self.score_name = score_title(self.runs[0].result.config) if self.runs else "score"
        self.has_seeds = any(len(method.runs) > 1 for method in methods)

    def score_label(self, metric: str = "local") -> str:
        """The label of an axis, such as "Local test accuracy (%)"."""
        return f"{metric.capitalize()} {SPLIT_NAMES[self.split]} {self.score_name} (%)"

    def methods_with(self, column: str) -> list[ReportedMethod]:
        return [method for method in self.methods if len(method.values(column))]

    @cached_property
    def logged_names(self) -> list[str]:
        logs = (log for run in self.runs for log in run.result.summary["logged"].values())
        return list(dict.fromkeys(name for log in logs for name in log))

    @cached_property
    def logging_methods(self) -> list[ReportedMethod]:
        """The algorithms and the personalizers that have logged anything."""
        algorithms = [
            ReportedMethod(stage.label, stage.runs[0].labels[0], stage.runs, self.split, style=stage.style)
            for stage in self.stages
        ]
        return [
            method
            for method in (*algorithms, *(method for method in self.methods if method.is_personalizer))
            if any(method.name in run.result.summary["logged"] for run in method.runs)
        ]

    @cached_property
    def stages(self) -> list[ReportedStage]:
        """The methods, grouped by the rounds that they have in common."""
        groups: dict[str, list[ReportedMethod]] = {}
        for method in self.methods:
            if method.runs:
                groups.setdefault(method.runs[0].key(rounds_only=True), []).append(method)
        stages: list[ReportedStage] = []
        for methods in groups.values():
            # Where several runs have one seed, the run with the fullest log of rounds stands for it.
            runs = sorted((r for m in methods for r in m.runs), key=lambda run: run.result.rounds.shape)
            by_seed = {run.seed: run for run in runs}
            algorithms = [method for method in methods if not method.is_personalizer]
            if algorithms:
                label = algorithms[0].label
                style = algorithms[0].style
            elif len(methods) == 1:
                label = f"{methods[0].label}, before personalization"
                style = methods[0].style
            else:
                label = f"{runs[0].labels[0]}, before {methods[0].label} etc."
                style = MethodStyle(len(self.methods) + len(stages))
            stages.append(ReportedStage(label, style, list(by_seed.values()), methods))
        return stages

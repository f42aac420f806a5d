"""The numbers of a study in one setting: each method's values, and its difference from the baseline."""

import math
import statistics
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rayfl.core.errors import InputError
from rayfl.data.dataset import Array
from rayfl.data.federation import JACKKNIFE_BLOCKS
from rayfl.evaluation.jackknife import standard_error
from rayfl.evaluation.labels import shared_label
from rayfl.report.table import labels_of
from rayfl.runner.sweep_result import SweepResult
from rayfl.storage.folder import RunFolder
from rayfl.storage.sweep_folder import DIFFERENT_DATA
from rayfl.storage.tables import read_table


class PairedDifference(NamedTuple):
    """The mean difference between two methods on the same seed, and its 95% confidence interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class MethodRow:
    label: str
    values: dict[str, dict[int, float]]  # by column, then seed, for the runs that have it
    test_errors: dict[str, float]  # by column, the standard error that the test sample gives its mean
    statuses: Counter[str]
    # From the baseline, in the first column: over the seeds alone, and over the test sample too.
    over_seeds: PairedDifference | None = None
    difference_error: float | None = None
    over_both: PairedDifference | None = None

    @property
    def difference(self) -> PairedDifference | None:
        return self.over_both or self.over_seeds


def study_columns(result: SweepResult) -> list[str]:
    """The sweep's `columns`, or else the objective, on test data if any.

    Without settings, Local, Global, Worst and Central follow the objective. Last come ε and the simulated
    time, if the runs have them.
    """
    if result.config["columns"]:
        return list(result.config["columns"])
    split = "test" if "test/local" in result.results.column_names else "val"
    names = dict.fromkeys((result.config["metric"].removeprefix("val/"), "local", "global", "worst"))
    columns = [f"{split}/{name}" for name in names]
    if "test/central" in result.results.column_names:
        columns.append("test/central")
    known = set(result.results.column_names)
    times = [f"training/simulated_seconds_to_{split}_target", "training/simulated_seconds"]
    costs = [
        name for name in ("training/epsilon", next(filter(known.__contains__, times), "")) if name in known
    ]
    return (columns[:1] if result.config.get("settings") else columns) + costs


def baseline_of(result: SweepResult) -> str:
    return result.config["baseline"] or next(iter(result.config["methods"]))


def method_rows(result: SweepResult, columns: list[str]) -> list[MethodRow]:
    runs: dict[str, list[dict[str, Any]]] = {label: [] for label in result.config["methods"]}
    for run in result.results.to_pylist():
        runs.setdefault(run["method"], []).append(run | {"replicates": _replicates(result, run)})
    baseline, unpaired, first = baseline_of(result), on_other_data(result), columns[0]

    def values(label: str, column: str) -> dict[int, float]:
        return {run["seed"]: run[column] for run in runs[label] if run.get(column) is not None}

    def mean_replicates(label: str, column: str, seeds: set[int]) -> Array | None:
        found = [run["replicates"].get(column) for run in runs[label] if run["seed"] in seeds]
        return np.mean(found, axis=0) if found and None not in found else None

    rows = []
    for label in result.config["methods"]:
        by_column = {column: values(label, column) for column in columns}
        replicates = {column: mean_replicates(label, column, set(by_column[column])) for column in columns}
        errors = {column: standard_error(one) for column, one in replicates.items() if one is not None}
        statuses = Counter(run["status"] for run in runs[label])
        over_seeds = error = over_both = None
        if label != baseline and label not in unpaired:
            ours, theirs = by_column[first], values(baseline, first)
            over_seeds = paired_interval(ours, theirs)
            own, others = (
                mean_replicates(one, first, ours.keys() & theirs.keys()) for one in (label, baseline)
            )
            if over_seeds and own is not None and others is not None:
                error = standard_error(own - others)
                over_both = paired_interval(ours, theirs, error)
        rows.append(MethodRow(label, by_column, errors, statuses, over_seeds, error, over_both))
    return rows


def paired_interval(
    ours: dict[int, float], theirs: dict[int, float], test_error: float = 0
) -> PairedDifference | None:
    """By Student's t, over the seeds that both methods have. None if there are fewer than two.

    The variance that the test sample gives the difference is added, with Satterthwaite's degrees of freedom.
    """
    from scipy import stats  # a slow import

    differences = [value - theirs[seed] for seed, value in ours.items() if seed in theirs]
    if len(differences) < 2:
        return None
    count = len(differences)
    mean = statistics.mean(differences)
    # scipy's own intervals round differently, which would change the last digits in table.csv.
    margin = float(stats.t.ppf(0.975, count - 1)) * statistics.stdev(differences) / math.sqrt(count)
    if test_error:
        of_seeds, of_test = statistics.variance(differences) / count, test_error**2
        freedom = (of_seeds + of_test) ** 2 / (
            of_seeds**2 / (count - 1) + of_test**2 / (JACKKNIFE_BLOCKS - 1)
        )
        # More degrees of freedom could make it narrower than the seeds' own, which nobody would expect.
        margin = max(margin, float(stats.t.ppf(0.975, freedom)) * math.sqrt(of_seeds + of_test))
    return PairedDifference(mean, mean - margin, mean + margin)


def on_other_data(result: SweepResult) -> list[str]:
    """The methods that were not scored on the baseline's data."""
    baseline = baseline_of(result)
    others = [label for label in result.config["methods"] if label != baseline]
    if "data" not in result.results.column_names:  # release 1 recorded only whether any of them differed
        return others if DIFFERENT_DATA in result.summary.get("notices", ()) else []
    data = {(run["method"], run["seed"]): run["data"] for run in result.results.to_pylist() if run["data"]}
    differing = {label for (label, seed), own in data.items() if own != data.get((baseline, seed), own)}
    return [label for label in others if label in differing]


def has_own_clients_for_each_seed(result: SweepResult) -> bool:
    runs = [run for run in result.results.to_pylist() if run.get("data")]
    return len({(run["method"], run["data"]) for run in runs}) > len({run["method"] for run in runs})


def _replicates(result: SweepResult, run: dict[str, Any]) -> dict[str, list[float]]:
    """By column. A run of release 1 has none, and nor has one whose folder is gone."""
    with suppress(InputError):
        if run.get("folder") and run["status"] == "finished":
            folder = RunFolder(result.path / run["folder"])
            last, rows = labels_of(folder.read_config())[-1], read_table(folder.jackknife).to_pylist()
            return {
                f"test/{row['metric']}": row["replicates"]
                for row in rows
                if row["method"] == last
                or (row["method"] == shared_label(last) and row["metric"].startswith("central"))
            }
    return {}

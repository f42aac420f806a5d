"""Finds the methods in stored folders: those of a run, a sweep or a study, or of several side by side."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rayfl.config.sweep_schema import Cell
from rayfl.core.errors import InputError
from rayfl.evaluation.labels import shared_label
from rayfl.report.methods import ReportData, ReportedMethod, ReportedRun
from rayfl.report.study_settings import by_setting
from rayfl.runner.result import Result, load
from rayfl.runner.sweep_result import SweepResult, load_sweep
from rayfl.storage.folder import RunFolder
from rayfl.storage.sweep_folder import SweepFolder

RunOrSweep = Result | SweepResult
SPLITS = ("test", "val")  # in order of preference


def open_folder(path: Path) -> RunOrSweep:
    summary = RunFolder(path).summary
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give the --out of rayfl run, tune or study.")
    is_sweep = SweepFolder(path).has_own_files()
    if not (summary.is_file() or is_sweep or RunFolder(path).has_own_files()):
        raise InputError(f"{path} is not the folder of a run, a sweep or a study: it has no {summary.name}")
    with suppress(OSError, ValueError, TypeError):  # `load` says what is wrong with it
        is_sweep |= "kind" in json.loads(summary.read_bytes())
    return load_sweep(path) if is_sweep else load(path)


def kind_of(folder: RunOrSweep) -> str:
    """`run`, `sweep` or `study`."""
    return folder.summary.get("kind", "run")


def names_of(folders: Sequence[RunOrSweep]) -> list[str]:
    """The shortest ends of their paths that tell them apart."""
    paths = [Path(os.path.normpath(folder.path)).parts for folder in folders]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [Path(*path[-depth:]).as_posix() for path in paths]


def load_report_data(folders: Sequence[RunOrSweep]) -> ReportData:
    """Runs that differ only in their seed count as one method. A repeated label gets its folder's name."""
    groups: list[tuple[str, list[ReportedMethod]]] = []  # a folder's name, and its methods
    repetitions: dict[str, list[ReportedRun]] = {}
    for name, folder in zip(names_of(folders), folders, strict=True):
        if isinstance(folder, SweepResult):
            for setting, part in by_setting(folder).items():
                labelled = [
                    replace(one, label=str(Cell(one.label, setting or None))) for one in _sweep_methods(part)
                ]
                groups.append((name, labelled))
            continue
        run = ReportedRun(folder)
        key = run.key()
        if key in repetitions and all(other.seed != run.seed for other in repetitions[key]):
            repetitions[key].append(run)  # the earlier run's methods hold this very list
            continue
        runs = [run]
        repetitions.setdefault(key, runs)
        labels = list(run.labels)
        if run.has_shared_model:
            labels.insert(1, shared_label(labels[0]))
        groups.append((name, [ReportedMethod(label, label, runs) for label in labels]))

    split = _split(folders, [run for _, methods in groups for method in methods for run in method.runs])
    counts = Counter(method.label for _, methods in groups for method in methods)
    methods = [
        replace(
            method,
            label=method.label if counts[method.label] == 1 else f"{method.label} ({name})",
            split=split,
            statuses=method.statuses or Counter(_status(run, method.name) for run in method.runs),
        )
        for name, methods in groups
        for method in methods
    ]
    return ReportData(methods, split, "pooled" if all(map(_follows_pooled, folders)) else "local")


def open_run(sweep: SweepResult, row: dict[str, Any]) -> ReportedRun | None:
    """The run that a row of trials.parquet or results.parquet names, if it has begun and is still there."""
    if not row.get("folder"):
        return None
    folder = RunFolder(sweep.path / row["folder"])
    has_begun = folder.config.is_file() or folder.trained_config.is_file()
    return ReportedRun(load(folder.path)) if has_begun else None


def best_trial(sweep: SweepResult, label: str) -> dict[str, Any] | None:
    """The method's winner or, while its search goes on, its best so far."""
    scored = [row for row in sweep.trials.to_pylist() if row["method"] == label and row["score"] is not None]
    best = max if sweep.config["mode"] == "max" else min
    return best(scored, key=lambda row: row["score"], default=None)


def _sweep_methods(sweep: SweepResult) -> list[ReportedMethod]:
    methods = []
    for label in sweep.config["methods"]:
        if kind_of(sweep) == "study":
            rows = [row for row in sweep.results.to_pylist() if row["method"] == label]
        else:
            best = best_trial(sweep, label)
            rows = [best] if best else []
        runs = [run for row in rows if (run := open_run(sweep, row))]
        statuses = Counter(row["status"] for row in rows) or Counter(
            ["not run" if kind_of(sweep) == "study" else "without a winner"]
        )
        name = runs[0].labels[-1] if runs else label
        methods.append(ReportedMethod(label, name, runs, statuses=statuses))
    return methods


def _status(run: ReportedRun, name: str) -> str:
    return "finished" if name in run.result.results else run.result.status


def _split(folders: Sequence[RunOrSweep], runs: list[ReportedRun]) -> str:
    """The split that the page shows: the first of `SPLITS` that all the scored runs have."""
    # A sweep's trials have test scores too, but whoever is still tuning must not see them.
    if any(kind_of(folder) == "sweep" for folder in folders):
        return "val"
    held = [
        {split for splits in run.result.results.values() for split in splits}
        | {split for split in SPLITS if f"{split}/local" in run.result.rounds.column_names}
        for run in runs
    ]
    held = [splits for splits in held if splits]
    return next((split for split in SPLITS if all(split in splits for splits in held)), "test")


def _follows_pooled(folder: RunOrSweep) -> bool:
    """Whether the folder's target, objective or first column is the pooled score."""
    if isinstance(folder, Result):
        return folder.config["eval"]["target"] is not None
    return any(name.endswith("/pooled") for name in (folder.config["metric"], *folder.config["columns"][:1]))

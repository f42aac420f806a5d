"""Finds the methods in stored folders: those of a run, a sweep or a study, or of several side by side."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rayfl.core.errors import InputError
from rayfl.evaluation.labels import shared_label
from rayfl.report.methods import Findings, Method, Run
from rayfl.runner.result import Result, load
from rayfl.storage.folder import RunFolder
from rayfl.storage.sweep_folder import SweepResult, load_sweep

Stored = Result | SweepResult
SPLITS = ("test", "val")  # in order of preference


def open_folder(path: Path) -> Stored:
    summary, is_sweep = RunFolder(path).summary, False
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give the --out of rayfl run, tune or study.")
    if not summary.is_file():
        raise InputError(f"{path} is not the folder of a run, a sweep or a study: it has no {summary.name}")
    with suppress(OSError, ValueError, TypeError):  # `load` says what is wrong with it
        is_sweep = "kind" in json.loads(summary.read_bytes())
    return load_sweep(path) if is_sweep else load(path)


def kind_of(stored: Stored) -> str:
    return stored.summary.get("kind", "run")


def names_of(folders: Sequence[Stored]) -> list[str]:
    """The shortest ends of their paths that tell them apart."""
    paths, depth = [Path(os.path.normpath(folder.path)).parts for folder in folders], 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [Path(*path[-depth:]).as_posix() for path in paths]


def gather(folders: Sequence[Stored]) -> Findings:
    """Runs that differ only in their seed count as one. A label that recurs gets its folder's name."""
    groups: list[tuple[str, list[Method]]] = []
    pools: dict[str, list[Run]] = {}
    for name, folder in zip(names_of(folders), folders, strict=True):
        if isinstance(folder, SweepResult):
            groups.append((name, _sweep_methods(folder)))
            continue
        run = Run(folder)
        pool = pools.get(run.key())
        if pool and all(other.seed != run.seed for other in pool):
            pool.append(run)  # its methods hold this list
            continue
        pools.setdefault(run.key(), pool := [run])
        shared = [shared_label(run.names[0])] if run.has_shared_model else []
        labels = [run.names[0], *shared, *run.names[1:]]
        groups.append((name, [Method(label, label, pool, "") for label in labels]))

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
    return Findings(methods, split, "pooled" if all(map(_follows_pooled, folders)) else "local")


def open_run(sweep: SweepResult, row: dict[str, Any]) -> Run | None:
    """The run that a row of trials.parquet or results.parquet names, if it has begun and is still there."""
    if row.get("folder") and (folder := RunFolder(sweep.path / row["folder"])).config.is_file():
        return Run(load(folder.path))
    return None


def best_trial(sweep: SweepResult, label: str) -> dict[str, Any] | None:
    """The method's winner or, while its search goes on, its best so far."""
    scored = [row for row in sweep.trials.to_pylist() if row["method"] == label and row["score"] is not None]
    return (max if sweep.config["mode"] == "max" else min)(scored, key=lambda row: row["score"], default=None)


def _sweep_methods(sweep: SweepResult) -> list[Method]:
    methods = []
    for label in sweep.config["methods"]:
        if kind_of(sweep) == "study":
            rows = [row for row in sweep.results.to_pylist() if row["method"] == label]
        else:
            rows = [best] if (best := best_trial(sweep, label)) else []
        runs = [run for row in rows if (run := open_run(sweep, row))]
        statuses = Counter(row["status"] for row in rows) or Counter(["without a winner"])
        methods.append(Method(label, runs[0].names[-1] if runs else label, runs, "", statuses))
    return methods


def _status(run: Run, name: str) -> str:
    return "finished" if name in run.result.results else run.result.status


def _split(folders: Sequence[Stored], runs: list[Run]) -> str:
    """A sweep's trials have test scores too, but whoever is still tuning must not see them."""
    if any(kind_of(folder) == "sweep" for folder in folders):
        return "val"
    held = [
        {split for splits in run.result.results.values() for split in splits}
        | {split for split in SPLITS if f"{split}/local" in run.result.rounds.column_names}
        for run in runs
    ]
    held = [splits for splits in held if splits]
    return next((split for split in SPLITS if all(split in splits for splits in held)), "test")


def _follows_pooled(folder: Stored) -> bool:
    if isinstance(folder, Result):
        return folder.config["eval"]["target"] is not None
    return any(name.endswith("/pooled") for name in (folder.config["metric"], *folder.config["columns"][:1]))

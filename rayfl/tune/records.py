"""Writes what a sweep has found so far to its folder."""

import json
from typing import Any

import pyarrow as pa

from rayfl.config.sweep_reading import experiment_of
from rayfl.storage.files import write_text
from rayfl.storage.sweep_folder import SweepFolder, file_name
from rayfl.storage.tables import write_table
from rayfl.storage.yaml_files import dump_yaml
from rayfl.tune.planning import Trial
from rayfl.tune.trial_queue import TrialQueue

# Of the columns that may be wholly empty.
_TYPES = {"score": pa.float64()} | dict.fromkeys(
    ("setting", "error", "fingerprint", "personalized_fingerprint", "folder", "data"), pa.string()
)


def write_trials(folder: SweepFolder, queue: TrialQueue) -> None:
    """trials.parquet, which holds no test metric, and best/."""
    rows = [
        _names(queue, label)
        | {
            "trial": number,
            "score": queue.score(trial),
            "best": trial is queue.winners.get(label),
        }
        | _outcome(folder, trial)
        | {name: value for name, value in trial.results.items() if name.startswith("val/")}
        for label, trials in queue.trials.items()
        for number, trial in enumerate(trials)
    ]
    table, trials = _table(rows), [trial for trials in queue.trials.values() for trial in trials]
    for key in dict.fromkeys(key for trial in trials for key in trial.point):
        table = table.append_column(f"config/{key}", _values(trials, key))
    write_table(folder.trials, table)

    for label in queue.trials:
        cell = queue.sweep.cell(label)
        path = folder.best / file_name(cell.setting or "") / f"{file_name(cell.method)}.yaml"
        if cell.setting:
            (folder.best / path.name).unlink(missing_ok=True)  # from before the sweep had settings
        if (trial := queue.winners.get(label)) is None:
            path.unlink(missing_ok=True)  # an earlier search's
            continue
        assert trial.experiment
        complete = experiment_of(queue.sweep, trial.label, trial.point)
        write_text(path, dump_yaml(complete.model_copy(update={"engine": trial.experiment.engine}).to_dict()))


def write_results(folder: SweepFolder, queue: TrialQueue) -> None:
    """results.parquet: a row for every method and seed, whatever became of it."""
    rows: list[dict[str, Any]] = []
    for label, trials in queue.trials.items():
        if label in queue.runs:
            rows += [
                _names(queue, label)
                | {"seed": run.seed}
                | _outcome(folder, run)
                | {"data": run.data}
                | run.results
                for run in queue.runs[label]
            ]
            continue
        outcome: dict[str, Any] = {"status": "pending"}
        if not queue.is_searching(label):
            kinds = {trial.status for trial in trials}
            outcome = {
                "status": "diverged" if kinds == {"diverged"} else "failed",
                "error": "no trial of its search finished",
            }
        rows += [_names(queue, label) | {"seed": seed} | outcome for seed in queue.sweep.seeds]
    write_table(folder.results, _table(rows))


def winning_values(queue: TrialQueue) -> dict[str, dict[str, Any]]:
    """By method; or by setting, and then by method."""
    best: dict[str, dict[str, Any]] = {}
    for label, winner in queue.winners.items():
        cell = queue.sweep.cell(label)
        (best if cell.setting is None else best.setdefault(cell.setting, {}))[cell.method] = winner.point
    return best


def _names(queue: TrialQueue, label: str) -> dict[str, Any]:
    cell = queue.sweep.cell(label)
    return {"method": cell.method, "setting": cell.setting}


def _outcome(folder: SweepFolder, trial: Trial) -> dict[str, Any]:
    federated, personalized = trial.fingerprints
    return {
        "status": trial.status,
        "error": trial.error,
        "rounds": trial.rounds,
        "fingerprint": federated,
        "personalized_fingerprint": personalized,
        "folder": trial.folder.relative_to(folder.path).as_posix() if trial.folder else None,
    }


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    return pa.table(
        {
            name: pa.array([row.get(name) for row in rows], _TYPES.get(name))
            for name in dict.fromkeys(name for row in rows for name in row)
        }
    )


def _values(trials: list[Trial], key: str) -> pa.Array:
    """Numbers as numbers, and anything else as text. Empty for a trial that does not search the key."""
    if all(type(trial.point.get(key, 0)) in (int, float) for trial in trials):
        return pa.array([trial.point.get(key) for trial in trials])
    return pa.array([_as_text(trial.point[key]) if key in trial.point else None for trial in trials])


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)

"""Writes what a sweep has found so far to its folder."""

import json
from typing import Any

import pyarrow as pa

from rayfl.experiment.folder import write_table
from rayfl.experiment.sweep_folder import SweepFolder, file_name
from rayfl.experiment.yaml_files import dump_yaml
from rayfl.simulation.storage import write_text
from rayfl.tune.agenda import Agenda
from rayfl.tune.planning import Trial

# Of the columns that may be wholly empty.
_TYPES = {"score": pa.float64()} | dict.fromkeys(
    ("error", "fingerprint", "personalized_fingerprint", "folder"), pa.string()
)


def write_trials(folder: SweepFolder, agenda: Agenda) -> None:
    """trials.parquet, which holds no test metric, and best/."""
    rows = [
        {
            "method": label,
            "trial": number,
            "score": agenda.score(trial),
            "best": trial is agenda.winners.get(label),
        }
        | _outcome(folder, trial)
        | {name: value for name, value in trial.results.items() if name.startswith("val/")}
        for label, trials in agenda.trials.items()
        for number, trial in enumerate(trials)
    ]
    table, trials = _table(rows), [trial for trials in agenda.trials.values() for trial in trials]
    for key in dict.fromkeys(key for trial in trials for key in trial.point):
        table = table.append_column(f"config/{key}", _values(trials, key))
    write_table(folder.trials, table)

    for label in agenda.trials:
        path = folder.best / f"{file_name(label)}.yaml"
        if (trial := agenda.winners.get(label)) is None:
            path.unlink(missing_ok=True)  # an earlier search's
            continue
        assert trial.experiment
        complete = agenda.planner.experiment(trial.label, trial.point, trial.experiment.seed)
        write_text(path, dump_yaml(complete.model_copy(update={"engine": trial.experiment.engine}).to_dict()))


def write_results(folder: SweepFolder, agenda: Agenda) -> None:
    """results.parquet: a row for every method and seed, whatever became of it."""
    rows: list[dict[str, Any]] = []
    for label, trials in agenda.trials.items():
        if label in agenda.runs:
            rows += [
                {"method": label, "seed": run.seed} | _outcome(folder, run) | run.results
                for run in agenda.runs[label]
            ]
            continue
        outcome: dict[str, Any] = {"status": "pending"}
        if not agenda.is_searching(label):
            kinds = {trial.status for trial in trials}
            outcome = {
                "status": "diverged" if kinds == {"diverged"} else "failed",
                "error": "no trial of its search finished",
            }
        rows += [{"method": label, "seed": seed} | outcome for seed in agenda.sweep.seeds]
    write_table(folder.results, _table(rows))


def _outcome(folder: SweepFolder, trial: Trial) -> dict[str, Any]:
    federated, personalized = trial.bits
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
    values = [trial.point.get(key, ...) for trial in trials]
    return pa.array([None if v is ... else v if isinstance(v, str) else json.dumps(v) for v in values])

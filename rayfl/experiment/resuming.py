"""Decides whether an experiment may write to a folder, and readies the folder for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayfl.core.errors import InputError
from rayfl.core.options import Options
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.preparation import Prepared
from rayfl.experiment.schema import Experiment
from rayfl.experiment.summary import Summary, versions
from rayfl.experiment.yaml_files import read_mapping

# These leave the federated stage as it is.
_FREE_KEYS = ("runtime", "eval", "personalize", "rounds", "format")
_FILE_KEYS = ("name", "root", "backbone")


def check_folder(folder: RunFolder, prepared: Prepared) -> Summary | None:
    """The summary of the run to resume, or None for a new one. Anything else is refused."""
    if folder.is_unused():
        return None
    if not folder.summary.is_file():
        raise InputError(f"{folder.path} holds something other than a rayfl run. Choose another --out.")
    summary, has_progress = folder.read_summary(), bool(folder.checkpoints.paths())
    if not has_progress and not folder.config.exists():
        return None  # it died while creating the folder

    if changes := changes_from(folder, prepared, summary.inputs if has_progress else prepared.inputs):
        raise InputError(f"{folder.path} holds a different experiment:{changes}\nChoose another --out.")
    return summary


def changes_from(folder: RunFolder, prepared: Prepared, inputs: dict[str, str]) -> str:
    """A line for each. Data and code may have moved, since their contents are compared with `inputs`."""
    stored = read_mapping(folder.trained_config if folder.trained_config.exists() else folder.config)
    known = {(_unplaced(name), digest) for name, digest in inputs.items()}
    changes = settings_changes(stored, prepared.experiment, files_may_move=True) or [
        f"{name}: its contents have changed"
        for name, digest in prepared.inputs.items()
        if (_unplaced(name), digest) not in known
    ]
    return "".join(f"\n  {change}" for change in changes)


def _unplaced(node: Any, key: str = "name") -> Any:
    """Settings without the folders of the files that they name."""
    if isinstance(node, dict):
        return {name: _unplaced(value, name) for name, value in node.items()}
    if isinstance(node, list):
        return [_unplaced(item, key) for item in node]
    is_file = key in _FILE_KEYS and isinstance(node, str) and Path(node).is_absolute()
    return Path(node).name if is_file else node


def settings_changes(
    stored: dict[str, Any], experiment: Experiment, files_may_move: bool = False
) -> list[str]:
    """The differences that a resumed run cannot take."""
    asked = experiment.to_dict()
    stored = _with_later_keys(stored, experiment)
    if files_may_move:
        stored, asked = _unplaced(stored), _unplaced(asked)
    stored, asked = (_trained_with(settings, experiment) for settings in (stored, asked))
    changes = [
        line
        for key in asked
        if key not in _FREE_KEYS
        for line in differences(stored.get(key), asked[key], key)
    ]
    if experiment.rounds != (rounds := stored.get("rounds", 0)):
        if not isinstance(rounds, int) or experiment.rounds < rounds:
            changes.append(f"rounds: {rounds} -> {experiment.rounds} (it may only grow)")
        elif experiment.train.schedule and experiment.train.schedule.depends_on_rounds:
            changes.append(f"rounds: {rounds} -> {experiment.rounds} (train.schedule depends on it)")
        elif experiment.algorithm.warmup(rounds) != experiment.algorithm.warmup(experiment.rounds):
            changes.append(f"rounds: {rounds} -> {experiment.rounds} (the warmup depends on it)")
    return changes


def _with_later_keys(stored: Any, options: Any) -> Any:
    """A key that a later release has added was at its default when `stored` was written."""
    if isinstance(stored, list) and isinstance(options, tuple) and len(stored) == len(options):
        return list(map(_with_later_keys, stored, options))
    if not (isinstance(stored, dict) and isinstance(options, Options)):
        return stored
    completed, written = dict(stored), options.to_dict()
    for name, field in type(options).model_fields.items():
        if (key := field.alias or name) in stored:
            completed[key] = _with_later_keys(stored[key], getattr(options, name))
        elif key in written and getattr(options, name) == field.default:
            completed[key] = written[key]
    return completed


def _trained_with(settings: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """Without what only the final scores depend on."""
    task, model = (
        {key: value for key, value in settings.get(part, {}).items() if key not in component.scoring_options}
        for part, component in (("task", experiment.task), ("model", experiment.model))
    )
    task["metrics"] = task.get("metrics", [])[:1]
    engine = settings.get("engine", {}) | {"personal_cohort_size": None}
    return settings | {"task": task, "model": model, "engine": engine}


def differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("name") != new.get("name"):
            yield from differences(old.get("name"), new.get("name"), key)
            return
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield f"{key}: {'null' if old is None else old} -> {'null' if new is None else new}"


def begin_run(folder: RunFolder, prepared: Prepared) -> None:
    """Mark the folder as running this experiment. The caller holds its lock."""
    before, federation = check_folder(folder, prepared), prepared.job.federation
    summary = Summary(
        engine=prepared.job.engine.name,
        clients=federation.clients,
        classes=list(federation.classes),
        notices=list(prepared.notices),
        inputs=prepared.inputs,
        versions=versions(),
        rounds=before.rounds if before else 0,
        hardware=before.hardware if before else {},
    )
    if before and before.rounds and before.versions != summary.versions:
        changed = ", ".join(differences(before.versions, summary.versions, "version"))
        summary.notices.append(
            f"Resumed with other software ({changed}): the bits may differ from a fresh run's."
        )
    folder.write_summary(summary)
    folder.write_config(prepared.experiment.to_dict())
    # These describe a finished run. They are made again from the checkpoint and the saved scores.
    for derived in (
        folder.clients,
        folder.matrix,
        folder.model,
        folder.report,
        *folder.diagnostics.glob("*.parquet"),
    ):
        derived.unlink(missing_ok=True)

"""Decides whether an experiment may write to a folder, and readies the folder for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rayfl.config.build_record import ROUNDS, SCORES, conflicts, merged
from rayfl.config.defaults import changed_defaults, describe_kept
from rayfl.config.identity import canonical, differences, settings_changes
from rayfl.config.reading import ExperimentLike, read_for_folder
from rayfl.core.errors import InputError, indented
from rayfl.runner.preparation import Prepared, build_data, prepare
from rayfl.runner.recovery import stored_summary
from rayfl.runner.resources import FindsGpu
from rayfl.runner.stored_code import store_code
from rayfl.storage.checkpoints import save_tensors
from rayfl.storage.folder import RunFolder
from rayfl.storage.summary import Summary, versions


def prepare_for_folder(
    folder: RunFolder, given: ExperimentLike, overrides: Mapping[str, Any] | None, finds_gpu: FindsGpu
) -> Prepared:
    """What the experiment leaves to defaults or to the engine's rule stays as the folder was made."""
    experiment, kept = read_for_folder(given, overrides, folder.recorded_defaults())
    data, is_stored = build_data(experiment), bool(folder.checkpoints.paths())
    prepared, notices = (
        prepare(experiment, data, is_stored, finds_gpu),
        describe_kept(kept, experiment.new_clients),
    )
    if is_stored:
        stored = folder.read_trained_config()
        former = prepared.identity.with_stored_engine(experiment.engine, stored).experiment
        if former.engine != prepared.experiment.engine and not settings_changes(
            stored, former, files_may_move=True
        ):
            today, then = prepared.experiment.engine.to_dict(), former.engine.to_dict()
            notices += [
                f"engine.{key} stays {value}, which is what this folder was made with."
                for key, value in then.items()
                if value != today[key]
            ]
            prepared = replace(prepare(former, data, is_stored), engine_reason="as this folder was made")
    return replace(prepared, notices=prepared.notices + notices)


def was_rehearsed(folder: RunFolder, prepared: Prepared) -> bool:
    """Whether the folder has rounds already, and all that follows the rounds is as it was then."""
    if not (folder.checkpoints.paths() and folder.has_trained_config()):
        return False
    stored, asked = folder.read_trained_config(), canonical(prepared.experiment)
    has_same_settings = all(stored.get(key) == asked[key] for key in ("personalize", "eval", "task"))
    return has_same_settings and not conflicts(folder.build_record(), prepared.identity.built, SCORES)


def check_folder(folder: RunFolder, prepared: Prepared) -> Summary | None:
    """The summary of the run to resume, or None for a new one. Anything else is refused."""
    if folder.is_unused():
        return None
    summary, has_progress = stored_summary(folder, prepared), bool(folder.checkpoints.paths())
    if not has_progress and not folder.has_trained_config():
        return None  # it died while creating the folder

    inputs = summary.inputs if has_progress else prepared.identity.inputs
    built = summary.built if has_progress else {}
    if changes := prepared.identity.changes_from(folder.read_trained_config(), inputs, built):
        raise InputError(
            f"{folder.path} holds a different experiment:{indented(changes)}\nChoose another --out."
        )
    return summary


def begin_run(folder: RunFolder, prepared: Prepared) -> None:
    """Mark the folder as running this experiment. The caller holds its lock."""
    before, federation = check_folder(folder, prepared), prepared.job.federation
    built = before.built if before else {}
    if conflicts(built, prepared.identity.built, ROUNDS, SCORES):
        for scores in folder.scores.glob("*.safetensors"):
            scores.unlink()
    summary = Summary(
        engine=prepared.job.engine.name,
        clients=federation.clients,
        faulty_clients=len(prepared.job.faulty),
        classes=list(federation.classes),
        inputs=prepared.identity.inputs,
        built=merged(built, prepared.identity.built),
        changed_defaults=before.changed_defaults if before else changed_defaults(),
        versions=versions(),
        rounds=before.rounds if before else 0,
        hardware=before.hardware if before else {},
    )
    summary.add_notices(prepared.notices)
    if before and before.rounds and before.versions != summary.versions:
        changed = ", ".join(differences(before.versions, summary.versions, "version"))
        summary.notices.append(
            f"Resumed with other software ({changed}): the bits may differ from a fresh run's."
        )
    folder.write_summary(summary)
    folder.write_config(prepared.experiment.to_dict())
    folder.write_trained_config(canonical(prepared.experiment))
    store_code(prepared.code, folder)
    if prepared.init:
        save_tensors(folder.init, prepared.init)
    # These describe a finished run. They are made again from the checkpoint and the saved scores.
    for derived in (
        folder.clients,
        folder.matrix,
        folder.jackknife,
        folder.model,
        folder.model_description,
        folder.report,
        *folder.diagnostics.glob("*.parquet"),
    ):
        derived.unlink(missing_ok=True)

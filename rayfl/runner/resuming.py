"""Decides whether an experiment may write to a folder, and readies the folder for it."""

from rayfl.config.defaults import changed_defaults
from rayfl.config.identity import canonical, differences
from rayfl.core.errors import InputError, indented
from rayfl.runner.preparation import Prepared
from rayfl.storage.folder import RunFolder
from rayfl.storage.summary import Summary, versions


def check_folder(folder: RunFolder, prepared: Prepared) -> Summary | None:
    """The summary of the run to resume, or None for a new one. Anything else is refused."""
    if folder.is_unused():
        return None
    if not folder.summary.is_file():
        raise InputError(f"{folder.path} holds something other than a rayfl run. Choose another --out.")
    summary, has_progress = folder.read_summary(), bool(folder.checkpoints.paths())
    if not has_progress and not folder.config.exists():
        return None  # it died while creating the folder

    inputs = summary.inputs if has_progress else prepared.identity.inputs
    if changes := prepared.identity.changes_from(folder.read_trained_config(), inputs):
        raise InputError(
            f"{folder.path} holds a different experiment:{indented(changes)}\nChoose another --out."
        )
    return summary


def begin_run(folder: RunFolder, prepared: Prepared) -> None:
    """Mark the folder as running this experiment. The caller holds its lock."""
    before, federation = check_folder(folder, prepared), prepared.job.federation
    summary = Summary(
        engine=prepared.job.engine.name,
        clients=federation.clients,
        classes=list(federation.classes),
        notices=list(prepared.notices),
        inputs=prepared.identity.inputs,
        changed_defaults=before.changed_defaults if before else changed_defaults(),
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
    folder.write_trained_config(canonical(prepared.experiment))
    # These describe a finished run. They are made again from the checkpoint and the saved scores.
    for derived in (
        folder.clients,
        folder.matrix,
        folder.model,
        folder.report,
        *folder.diagnostics.glob("*.parquet"),
    ):
        derived.unlink(missing_ok=True)

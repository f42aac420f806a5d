"""Finds out what a run folder was trained on, where its summary is damaged or gone."""

from rayfl.config.identity import canonical, settings_changes
from rayfl.core.errors import InputError
from rayfl.runner.preparation import Prepared
from rayfl.storage.folder import DamagedFolderError, RunFolder
from rayfl.storage.summary import Summary, versions


def stored_summary(folder: RunFolder, prepared: Prepared) -> Summary:
    """The folder's summary, or one that may stand for it when `prepared` resumes there."""
    try:
        return folder.read_summary_to_resume()
    except DamagedFolderError:
        if not folder.has_own_files():
            raise InputError(
                f"{folder.path} holds something other than a rayfl run: its {folder.summary.name} is "
                "missing or is not rayfl's. Choose another --out."
            ) from None
    # Release 1 kept the hashes of the data and the code in the summary alone.
    is_same = not settings_changes(folder.read_trained_config(), prepared.experiment, files_may_move=True)
    if is_same and folder.checkpoints.paths() and not _was_scored_with(folder, prepared):
        raise InputError(
            f"{folder.summary} is damaged or missing, and nothing else there shows that the data and the "
            f"code are the same. Restore it, or delete {folder.trained_config.parent} to train afresh."
        )
    return _stand_in(prepared)


def mend_named_folder(folder: RunFolder, prepared: Prepared) -> None:
    """For a folder that is named by the hash of `prepared`, and so cannot hold another experiment."""
    if folder.is_unused():
        return
    try:
        folder.read_summary_to_resume()
    except DamagedFolderError:
        folder.write_summary(_stand_in(prepared))
    if not folder.has_trained_config():
        folder.write_trained_config(canonical(prepared.experiment))


def _was_scored_with(folder: RunFolder, prepared: Prepared) -> bool:
    """A file of scores is named by a hash of the weights, the data and the code."""
    restored = folder.checkpoints.restore(lambda _: None, prepared.experiment.runtime.state_memory)
    fingerprint = restored[0].fingerprint() if restored else None
    key = prepared.identity.scores_key(fingerprint, prepared.experiment.scored_models[0])
    return folder.scores_file(key).exists()


def _stand_in(prepared: Prepared) -> Summary:
    return Summary(
        status="interrupted",
        engine=prepared.job.engine.name,
        clients=prepared.job.federation.clients,
        classes=list(prepared.job.federation.classes),
        inputs=prepared.identity.inputs,
        versions=versions(),
    )

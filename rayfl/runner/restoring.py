"""Brings one of a finished run's models back. A personalized one is not stored, so it is computed again."""

import copy
import shlex
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rayfl.config.build_record import SCORES, conflicts
from rayfl.config.reading import read_for_folder
from rayfl.core.errors import InputError, RunError, indented, suggest
from rayfl.core.tensors import digest
from rayfl.evaluation.labels import ScoredModel
from rayfl.evaluation.scoring import Scoring
from rayfl.models.input_adapter import unwrapped
from rayfl.models.network import Network
from rayfl.runner.preparation import Prepared, prepare
from rayfl.runner.stored_code import has_stored_code, using_stored_code
from rayfl.simulation.devices import repeatable, uses_gpu_here
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.personalization import personal_cohorts, personalize
from rayfl.simulation.rounds import first_state
from rayfl.simulation.worker import Worker
from rayfl.storage.files import DamagedFileError
from rayfl.storage.folder import RunFolder
from rayfl.storage.run_state import Broadcast, RunState
from rayfl.storage.summary import Summary


class Restored(NamedTuple):
    module: nn.Module  # on the CPU
    label: str
    prepared: Prepared


class ModelChoiceError(InputError):
    """The run can be restored, but has no such model."""


def finished_summary(folder: RunFolder) -> Summary:
    summary = folder.read_summary()
    if summary.status != "finished":
        raise InputError(
            f"the run in {folder.path} has not finished: it is {summary.status}. Resume it first."
        )
    return summary


def restore_model(
    folder: RunFolder,
    client: str | int | None,
    method: str | None,
    overrides: Mapping[str, Any] | None,
    stored_code: bool = False,
) -> Restored:
    """With `stored_code`, the folder's copy of the user's code runs in place of the files that it names."""
    summary, settings = finished_summary(folder), _with_kept_start(folder.read_trained_config(), folder)
    if stored_code:
        with using_stored_code(folder, settings) as settings:
            return _restore(folder, summary, *_prepare(folder, settings, overrides, client, method), client)
    try:
        prepared, model = _prepare(folder, settings, overrides, client, method)
    except (InputError, RunError) as error:
        if isinstance(error, ModelChoiceError) or not has_stored_code(folder):
            raise
        raise type(error)(
            f"{error}\nIf the code has changed, --stored-code (in Python, stored_code=True) runs the copy in "
            f"{folder.code}."
        ) from error
    return _restore(folder, summary, prepared, model, client)


def _with_kept_start(settings: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """The weights that `init` names may have changed or gone."""
    return (
        settings | {"init": str(folder.init)} if settings.get("init") and folder.init.exists() else settings
    )


def _prepare(
    folder: RunFolder,
    settings: dict[str, Any],
    overrides: Mapping[str, Any] | None,
    client: str | int | None,
    method: str | None,
) -> tuple[Prepared, ScoredModel]:
    # The stored settings leave out only the keys that are at their first default.
    experiment, _ = read_for_folder(settings, overrides, defaults={})
    prepared, summary = prepare(experiment, is_stored=True), folder.read_summary()
    model = _chosen_model(prepared, client, method)
    stored = _with_kept_start(folder.read_trained_config(), folder)
    changes = prepared.identity.changes_from(stored, summary.inputs, summary.built)
    for method_of_run in experiment.personalize:
        if method_of_run.title == model.personalizer:
            name = method_of_run.name.rpartition(":")[2]
            things = conflicts(summary.built, prepared.identity.built, SCORES)
            changes += [
                f"{one} changed" for one in things if one.startswith((f"personalize {name}:", f"{name} with"))
            ]
    if changes:
        raise InputError(
            f"{folder.path} was trained with something else:{indented(changes)}\n"
            "Restore the earlier data or code, or name a copy of it in an override."
        )
    return prepared, model


def _restore(
    folder: RunFolder, summary: Summary, prepared: Prepared, model: ScoredModel, client: str | int | None
) -> Restored:
    job, label = prepared.job, model.label
    with repeatable(job):
        state = folder.checkpoints.restore_final(summary.best_round) or first_state(job)
        if state.fingerprint() != summary.fingerprint:
            raise InputError(
                f"the last checkpoint of {folder.path} is damaged or gone. Resume the run first."
            )
        if client is None or model.is_shared:
            job.network.load(job.initial | state.broadcast.weights)
            return Restored(_standalone(job.network), label, prepared)
        index = _index(prepared, str(client))
        module, bits = _personal_model(prepared, state, index, model.personalizer)

    scoring = Scoring(job, model.personalizer, np.arange(0))
    with suppress(DamagedFileError):
        scoring.load(folder.scores_file(prepared.identity.scores_key(summary.fingerprint, model)))
    scored = scoring.record.digests  # only a personalizer's models have any
    if scored is not None and any(row.tobytes() != bits for row in scored[job.scored == index]):
        warnings.warn(
            f"{label} gave other bits than in the run: the hardware or a library differs.", stacklevel=4
        )
    return Restored(module, label, prepared)


def _chosen_model(prepared: Prepared, client: str | int | None, method: str | None) -> ScoredModel:
    """By default the global model, or for a client the last one."""
    shared_first = sorted(prepared.experiment.scored_models, key=lambda model: not model.is_shared)
    models = {model.label: model for model in shared_first}
    if method is not None and method not in models:
        raise ModelChoiceError(f"the run has no method {method!r}. {suggest(method, models)}")
    if client is not None:
        return shared_first[-1] if method is None else models[method]
    model = shared_first[0]
    if method not in (None, model.label) or (prepared.job.has_personal_models and not model.is_shared):
        example = prepared.job.federation.names[0]
        raise ModelChoiceError(
            f"under {method or model.label} each client has its own model. Say which client's, as in "
            f"--client {shlex.quote(example)}, or client={str(example)!r} in Python. For the weights that "
            "all clients share, give --shared, or call weights()."
        )
    return model


def _index(prepared: Prepared, client: str) -> int:
    names = prepared.job.federation.names.tolist()
    if client not in names:
        raise InputError(f"the run has no client {client!r}. {suggest(client, names)}")
    return names.index(client)


def _personal_model(
    prepared: Prepared, state: RunState, index: int, personalizer: str | None
) -> tuple[nn.Module, bytes]:
    """The model and its digest. It is made with the rest of its cohort, so that it rounds as in the run."""
    cohort = next((one for one in personal_cohorts(prepared.job, personalizer) if index in one), (index,))

    def task(worker: Worker, broadcast: Broadcast) -> tuple[nn.Module, bytes]:
        [made] = personalize(worker, broadcast, [cohort], state.saved_by(cohort), personalizer)
        model = made.models[cohort.index(index)]
        with made.deployed(model):
            return _standalone(made.worker.job.network), digest(model.weights)

    executor = LocalExecutor(prepared.job, uses_gpu_here(prepared.experiment.runtime.gpus_per_actor))
    [result] = executor.map([task], state.broadcast)
    return result


def _standalone(network: Network) -> nn.Module:
    network.set_trained(network.layout.parameters())
    module = copy.deepcopy(unwrapped(network.module)).cpu().eval()
    network.task.configure_export(module)
    return module

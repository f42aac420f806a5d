"""Brings one of a finished run's models back. A personalized one is not stored, so it is computed again."""

import copy
import shlex
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rayfl.config.reading import read_for_folder
from rayfl.core.errors import InputError, indented, suggest
from rayfl.core.tensors import digest
from rayfl.evaluation.labels import ScoredModel
from rayfl.evaluation.scoring import Scoring
from rayfl.models.network import Network
from rayfl.runner.preparation import Prepared, prepare
from rayfl.simulation.devices import repeatable, uses_gpu_here
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.personalization import personal_cohorts, personalize
from rayfl.simulation.rounds import first_state
from rayfl.simulation.worker import Worker
from rayfl.storage.files import DamagedFileError
from rayfl.storage.folder import RunFolder
from rayfl.storage.run_state import Broadcast, RunState


class Restored(NamedTuple):
    module: nn.Module  # on the CPU
    label: str
    prepared: Prepared


def restore_model(
    folder: RunFolder, client: str | int | None, method: str | None, overrides: Mapping[str, Any] | None
) -> Restored:
    summary = folder.read_summary()
    if summary.status != "finished":
        raise InputError(
            f"the run in {folder.path} has not finished: it is {summary.status}. Resume it first."
        )
    # The stored settings leave out only the keys that are at their first default.
    experiment, _ = read_for_folder(folder.read_trained_config(), overrides, defaults={})
    prepared = prepare(experiment, is_stored=True)
    if changes := prepared.identity.changes_from(folder.read_trained_config(), summary.inputs, summary.built):
        raise InputError(
            f"{folder.path} was trained with something else:{indented(changes)}\n"
            "Restore the earlier data or code, or name a copy of it in an override."
        )
    model, job = _chosen_model(prepared, client, method), prepared.job
    label = model.label
    with repeatable(job):
        state, _ = folder.checkpoints.restore(lambda _: None) or (first_state(job), [])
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
            f"{label} gave other bits than in the run: the hardware or a library differs.", stacklevel=3
        )
    return Restored(module, label, prepared)


def _chosen_model(prepared: Prepared, client: str | int | None, method: str | None) -> ScoredModel:
    """By default the global model, or for a client the last one."""
    shared_first = sorted(prepared.experiment.scored_models, key=lambda model: not model.is_shared)
    models = {model.label: model for model in shared_first}
    if method is not None and method not in models:
        raise InputError(f"the run has no method {method!r}. {suggest(method, models)}")
    if client is not None:
        return shared_first[-1] if method is None else models[method]
    model = shared_first[0]
    if method not in (None, model.label) or (prepared.job.has_personal_models and not model.is_shared):
        example = prepared.job.federation.names[0]
        raise InputError(
            f"under {method or model.label} each client has its own model. Say which client's, as in "
            f"--client {shlex.quote(example)}, or client={str(example)!r} in Python."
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
    module = copy.deepcopy(network.module).cpu().eval()
    network.task.configure_export(module)
    return module

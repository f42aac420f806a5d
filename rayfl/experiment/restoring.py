"""Brings one of a finished run's models back. A personalized one is not stored, so it is computed again."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rayfl.core.errors import InputError, suggest
from rayfl.core.tensors import digest
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.preparation import Prepared, prepare
from rayfl.experiment.reading import read_experiment
from rayfl.experiment.resuming import changes_from
from rayfl.models.foundation.language import LanguageModel
from rayfl.models.network import Network
from rayfl.models.tasks import Generation
from rayfl.simulation.checkpoints import load_tensors
from rayfl.simulation.devices import repeatable
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.plan import form_cohorts
from rayfl.simulation.score_task import ScoreTask
from rayfl.simulation.state import Broadcast, RunState
from rayfl.simulation.storage import DamagedFileError
from rayfl.simulation.worker import Worker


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
    prepared = prepare(read_experiment(folder.trained_config, overrides))
    if changes := changes_from(folder, prepared, summary.inputs):
        raise InputError(f"{folder.path} was trained with something else:{changes}")
    label, job = _label(prepared, client, method), prepared.job
    with repeatable(job):
        state, _ = folder.checkpoints.restore(lambda _: None) or (RunState.first(job), [])
        if state.fingerprint() != summary.fingerprint:
            raise InputError(
                f"the last checkpoint of {folder.path} is damaged or gone. Resume the run first."
            )
        if client is None or label.endswith(".shared"):
            job.network.load(job.initial | state.broadcast.weights)
            return Restored(_finished(job.network), label, prepared)
        module, bits = _personal(prepared, state, index := _index(prepared, str(client)), label)

    with suppress(DamagedFileError, KeyError):  # only a personalizer's sheet has digests
        scored = load_tensors(
            folder.scores / f"{prepared.scores_key(summary.fingerprint, label)}.safetensors"
        )
        if scored["digest"][index].numpy().tobytes() != bits:
            warnings.warn(
                f"{label} gave other bits than in the run: the hardware or a library differs.", stacklevel=3
            )
    return Restored(module, label, prepared)


def _label(prepared: Prepared, client: str | int | None, method: str | None) -> str:
    algorithm, job = prepared.experiment.algorithm, prepared.job
    shared = [f"{algorithm.title}.shared"] if algorithm.has_shared_model else []
    labels = [*shared, algorithm.title, *job.personalizations]
    if method is not None and method not in labels:
        raise InputError(f"the run has no method {method!r}. {suggest(method, labels)}")
    if client is not None:
        return method or labels[-1]
    if method not in (None, labels[0]) or (job.has_personal_models and not shared):
        raise InputError(
            f"under {method or algorithm.title} each client has its own model. Say which client's."
        )
    return labels[0]


def _index(prepared: Prepared, client: str) -> int:
    names = prepared.job.federation.names.tolist()
    if client not in names:
        raise InputError(f"the run has no client {client!r}. {suggest(client, names)}")
    return names.index(client)


def _personal(prepared: Prepared, state: RunState, index: int, label: str) -> tuple[nn.Module, bytes]:
    """With the rest of its cohort, as in the run, so that the rounding is the same."""
    job, federation = prepared.job, prepared.job.federation
    personalizer = label if label in job.personalizations else None
    size = job.personal_cohort_size if personalizer else job.cohort_size
    cohorts = form_cohorts(np.arange(federation.clients), federation.train.sizes(), size)
    cohort = next(cohort for cohort in cohorts if index in cohort)
    scoring = ScoreTask([cohort], state.saved_by(cohort), personalizer, np.arange(0))

    def task(worker: Worker, broadcast: Broadcast) -> tuple[nn.Module, bytes]:
        with closing(scoring.models(worker, broadcast)) as models:
            model = next(model for model in models if model.client.index == index)
            return _finished(model.worker.job.network), digest(model.weights)

    [result] = LocalExecutor(job, prepared.experiment.runtime.gpus_per_actor != 0).map(
        [task], state.broadcast
    )
    return result


def _finished(network: Network) -> nn.Module:
    network.set_trained(network.layout.parameters())
    module, task = copy.deepcopy(network.module).cpu().eval(), network.task
    if isinstance(module, LanguageModel) and isinstance(task, Generation):
        module.decoding = {"beams": task.beams, "max_new_tokens": task.max_new_tokens}
    return module

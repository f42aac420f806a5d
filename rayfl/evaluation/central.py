"""`central`: the shared model's score on the source's whole test set, whatever the clients were dealt."""

from dataclasses import replace

import numpy as np

from rayfl.data.federation import Rows
from rayfl.evaluation.jackknife import Replicates
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.model_scores import HeldOutRows
from rayfl.simulation.executor import Executor
from rayfl.simulation.job import Job
from rayfl.simulation.worker import Worker
from rayfl.storage.run_state import Broadcast, RunState


def central_scores(job: Job, state: RunState, executor: Executor, known: Scores | None) -> dict[str, float]:
    """`central`, and `central_NAME` for each further metric. Nothing if the source has no test set.

    `known` has the shared model's scores on the clients' test rows, if they have been taken.
    """
    federation, (first, *further) = job.federation, job.network.task.metrics
    if not len(federation.central):
        return {}
    if known and _covers_central_rows(job):
        found = known.over_rows(np.ones(len(known.own), bool))
    else:
        [found] = executor.map([_score], state.broadcast)
    scores = {"central": found[first]} | {f"central_{name}": found[name] for name in further}
    return {name: float(value) for name, value in scores.items() if np.isfinite(value)}


def central_replicates(job: Job, state: RunState, executor: Executor, known: Scores | None) -> Replicates:
    """Of those scores, for the jackknife."""
    first, *further = job.network.task.metrics
    if not len(job.federation.central):
        return {}
    if known and _covers_central_rows(job):
        found = known.replicates(np.ones(len(known.own), bool))
        return {
            name.replace("pooled", "central", 1): one
            for name, one in found.items()
            if name.startswith("pooled")
        }
    [found] = executor.map([_replicates], state.broadcast)
    named = {"central": found[first]} | {f"central_{name}": found[name] for name in further}
    return {name: values for name, values in named.items() if np.isfinite(values).all()}


def _covers_central_rows(job: Job) -> bool:
    """Whether the scored clients' test rows are the source's test set."""
    return np.array_equal(
        np.sort(job.federation.central), np.sort(job.scored_federation.splits["test"].numbers)
    )


def _score(worker: Worker, broadcast: Broadcast) -> dict[str, float]:
    held_out = _central_rows(worker, broadcast)
    return {name: float(held_out.metric(name)[0]) for name in worker.job.network.task.metrics}


def _replicates(worker: Worker, broadcast: Broadcast) -> Replicates:
    return {name: values[0] for name, values in _central_rows(worker, broadcast).replicates().items()}


def _central_rows(worker: Worker, broadcast: Broadcast) -> HeldOutRows:
    job, rows = worker.job, worker.job.federation.central
    job.network.load(job.initial | broadcast.weights)
    as_one_client = replace(job.federation, splits={"test": Rows(rows, np.array([0, len(rows)]))})
    return HeldOutRows(job.network, as_one_client, "test", np.array([0]), worker.device, worker.engine)

"""`central`: the shared model's score on the source's whole test set, whatever the clients were dealt."""

from dataclasses import replace

import numpy as np

from rayfl.data.federation import Rows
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
    scored_rows = job.scored_federation.splits["test"].numbers
    if known and np.array_equal(np.sort(federation.central), np.sort(scored_rows)):
        found = known.over_rows(np.ones(len(known.own), bool))
    else:
        [found] = executor.map([_score], state.broadcast)
    scores = {"central": found[first]} | {f"central_{name}": found[name] for name in further}
    return {name: float(value) for name, value in scores.items() if np.isfinite(value)}


def _score(worker: Worker, broadcast: Broadcast) -> dict[str, float]:
    job, rows = worker.job, worker.job.federation.central
    job.network.load(job.initial | broadcast.weights)
    as_one_client = replace(job.federation, splits={"test": Rows(rows, np.array([0, len(rows)]))})
    held_out = HeldOutRows(job.network, as_one_client, "test", np.array([0]), worker.device, worker.engine)
    return {name: float(held_out.metric(name)[0]) for name in job.network.task.metrics}

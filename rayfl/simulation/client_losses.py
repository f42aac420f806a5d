"""The clients' training losses under the newest model, for a sampler that chooses by them."""

from dataclasses import dataclass

import numpy as np
import torch

from rayfl.core.randomness import generator
from rayfl.data.dataset import Array
from rayfl.simulation.executor import Executor
from rayfl.simulation.plan import Cohort, task_count
from rayfl.simulation.worker import Worker
from rayfl.storage.run_state import Broadcast, RunState
from rayfl.storage.saved_states import SavedState


@dataclass(frozen=True)
class LossTask:
    """Each client is measured by itself, with its private weights, so the grouping changes no bit."""

    round: int
    clients: Cohort
    saved: dict[int, SavedState]
    samples: int | None

    @torch.no_grad()
    def __call__(self, worker: Worker, broadcast: Broadcast) -> list[float]:
        job, losses = worker.job, []
        context = worker.context(broadcast, self.round, job.training)
        task = job.network.task
        losses_of = task.condensed_losses if task.is_per_position else job.network.losses
        for index in self.clients:
            [client] = worker.clients(context, (index,), self.saved)
            rows = job.federation.train.of(index)
            if self.samples and self.samples < len(rows):
                rows = generator(job.seed, "loss", self.round, index).choice(
                    rows, self.samples, replace=False
                )
            job.network.load(client.weights)
            losses.append(float(losses_of(*worker.engine.logits(rows)).mean()))
        return losses


def measure_losses(state: RunState, executor: Executor, clients: Array, samples: int | None) -> Array:
    if not len(clients):
        return np.zeros(0)
    count = min(max(executor.workers, task_count(len(clients), state.clients.largest)), len(clients))
    shares = (tuple(share.tolist()) for share in np.array_split(clients, count))
    tasks = (LossTask(state.round + 1, share, state.saved_by(share), samples) for share in shares)
    return np.concatenate(list(executor.map(tasks, state.broadcast)))

"""Finds out what an algorithm uploads, and how much it trains, from one step in each of a client's fits."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rayfl.core.client import Output
from rayfl.core.tensors import Tensors
from rayfl.core.uploads import Upload
from rayfl.engine.batching import Batch
from rayfl.engine.client import EngineClient
from rayfl.simulation.clock import FORWARD_SHARE
from rayfl.simulation.devices import repeatable
from rayfl.simulation.job import Job
from rayfl.simulation.rounds import first_state
from rayfl.simulation.training import finish_uploads
from rayfl.simulation.worker import Worker


@dataclass(frozen=True)
class ProbedRound:
    uploads: dict[str, Upload]  # after the job's steps
    passes: float  # over the client's samples, had it taken all its steps


class _CountingClient(EngineClient):
    planned_samples = 0.0

    def gradient(self, *groups: str) -> Tensors:
        self.planned_samples += self.samples
        return super().gradient(*groups)

    def loss(self) -> float:
        self.planned_samples += FORWARD_SHARE * self.samples
        return super().loss()

    def outputs(self) -> tuple[Output, Tensor]:
        self.planned_samples += FORWARD_SHARE * self.samples
        return super().outputs()

    def _done_in_time(self, batches: list[Batch]) -> list[Batch]:
        self.planned_samples += sum(len(batch.rows) for batch in batches)
        return super()._done_in_time(batches)


def probe_round(job: Job) -> ProbedRound:
    """Round 1 of the client with the most samples."""
    eligible = np.sort(job.sampler.eligible)
    index = int(eligible[job.federation.train.sizes(eligible).argmax()])
    with repeatable(job), redirect_stdout(io.StringIO()):
        worker = Worker(replace(job, step_limit=1), torch.device("cpu"))
        context = worker.context(first_state(job).broadcast, 1, job.training)
        client = _CountingClient(worker.engine, context, index, job.federation.train.of(index), {})
        worker.run(job.algorithm.train, context, [client], lambda one: finish_uploads(job, one, context))
    job.network.load(job.initial)
    return ProbedRound(client.uploads, client.planned_samples / client.samples)

"""Where a run executes: the contract of a backend, and the one that stays in this process."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

from rayfl.runner.driver import Driver
from rayfl.runner.events import Event
from rayfl.runner.footprint import Footprint
from rayfl.runner.preparation import Prepared
from rayfl.runner.resources import Needs
from rayfl.simulation.executor import LocalExecutor
from rayfl.storage.folder import RunFolder


class Backend(Protocol):
    def run(self, prepared: Prepared, folder: RunFolder) -> Generator[Event]: ...


@dataclass(frozen=True)
class LocalBackend:
    gpu_share: float = 1
    is_watched: bool = False  # whether a task that hangs ends this process

    def __str__(self) -> str:
        return "this process"

    def run(self, prepared: Prepared, folder: RunFolder) -> Generator[Event]:
        runtime = prepared.experiment.runtime
        use_gpu = self.gpu_share > 0 and runtime.gpus_per_actor != 0
        timeout = runtime.timeout_seconds if self.is_watched else None
        return Driver(prepared, folder, LocalExecutor(prepared.job, use_gpu, self.gpu_share, timeout)).run()


def needs_of(prepared: Prepared, footprint: Footprint) -> Needs:
    job = prepared.job
    useful = job.participants if job.keeps_clients_apart else math.ceil(job.participants / job.cohort_size)
    if job.personalizations:
        useful = max(useful, math.ceil(len(job.scored) / job.personal_cohort_size))
    return Needs(
        job.engine.threads, useful, footprint.actor, footprint.data + footprint.driver, job.can_use_gpu
    )

"""Chooses where a run executes."""

import math
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from rayfl.core.errors import InputError
from rayfl.distributed.resources import Needs
from rayfl.experiment.driver import Driver
from rayfl.experiment.events import Event
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.footprint import Footprint
from rayfl.experiment.preparation import Prepared
from rayfl.simulation.executor import LocalExecutor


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
    useful = math.ceil(job.participants / job.cohort_size)
    if job.personalizations:
        useful = max(useful, math.ceil(job.federation.clients / job.personal_cohort_size))
    return Needs(job.engine.threads, useful, footprint.actor, footprint.data + footprint.driver)


def open_backend(prepared: Prepared) -> AbstractContextManager[Backend]:
    runtime = prepared.experiment.runtime
    if runtime.backend == "local":
        return nullcontext(LocalBackend())
    try:
        from rayfl.distributed.backend import ray_backend  # the local backend must work without Ray
    except ImportError as error:
        raise InputError(f"Ray cannot be imported ({error}). Set runtime.backend=local.") from error
    return ray_backend(runtime, needs_of(prepared, Footprint.of(prepared)))

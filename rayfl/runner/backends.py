"""Chooses where a run executes."""

import math
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from rayfl.core.errors import InputError
from rayfl.experiment.driver import Driver
from rayfl.experiment.events import Event
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.preparation import Prepared
from rayfl.simulation.executor import LocalExecutor


class Backend(Protocol):
    def run(self, prepared: Prepared, folder: RunFolder) -> Generator[Event]: ...


class LocalBackend:
    def __str__(self) -> str:
        return "this process"

    def run(self, prepared: Prepared, folder: RunFolder) -> Generator[Event]:
        executor = LocalExecutor(prepared.job, use_gpu=prepared.experiment.runtime.gpus_per_actor != 0)
        return Driver(prepared, folder, executor).run()


def open_backend(prepared: Prepared) -> AbstractContextManager[Backend]:
    experiment, job = prepared.experiment, prepared.job
    if experiment.runtime.backend == "local":
        return nullcontext(LocalBackend())
    try:
        from rayfl.distributed.backend import ray_backend  # the local backend must work without Ray
    except ImportError as error:
        raise InputError(f"Ray cannot be imported ({error}). Set runtime.backend=local.") from error

    busiest = job.federation.clients if experiment.personalize else job.participants
    return ray_backend(experiment.runtime, job.engine.threads, math.ceil(busiest / job.cohort_size))

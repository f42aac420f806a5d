"""Where tasks run. A task has no side effects, so it can run anywhere, and again after a failure."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol, TypeVar

import torch

from rayfl.simulation.devices import computing, describe_device, pick_device, placed
from rayfl.simulation.job import Job
from rayfl.simulation.process import watchdog
from rayfl.simulation.worker import Worker
from rayfl.storage.run_state import Broadcast

R = TypeVar("R")
WorkerTask = Callable[[Worker, Broadcast], R]


class Executor(Protocol):
    @property
    def workers(self) -> int:
        """How many tasks can run at once."""

    def map(self, tasks: Iterable[WorkerTask[R]], broadcast: Broadcast) -> Iterator[R]:
        """The tasks' results, in the tasks' order."""

    def devices(self) -> list[str]:
        """What each worker computes on."""


class TaskRunner:
    """Runs one job's tasks on one device, where its model and data stay from task to task."""

    def __init__(self, job: Job, device: torch.device, gpu_share: float = 1) -> None:
        device = device if job.can_use_gpu else torch.device("cpu")
        with computing(job.engine, device):
            self.worker = Worker(replace(job, federation=placed(job.federation, device, gpu_share)), device)

    def run(self, task: WorkerTask[R], broadcast: Broadcast) -> R:
        with computing(self.worker.job.engine, self.worker.device):
            return task(self.worker, broadcast)


class LocalExecutor:
    """Runs tasks in this process, one after another."""

    workers = 1

    def __init__(self, job: Job, use_gpu: bool, gpu_share: float = 1, timeout: float | None = None) -> None:
        self._runner, self._timeout = TaskRunner(job, pick_device(use_gpu), gpu_share), timeout

    def map(self, tasks: Iterable[WorkerTask[R]], broadcast: Broadcast) -> Iterator[R]:
        for task in tasks:
            with watchdog(self._timeout) if self._timeout else nullcontext():
                result = self._runner.run(task, broadcast)
            yield result

    def devices(self) -> list[str]:
        return [describe_device(self._runner.worker.device)]

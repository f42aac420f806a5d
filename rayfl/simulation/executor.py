"""Where tasks run. A task has no side effects, so it can run anywhere, and again after a failure."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

import torch

from rayfl.simulation.job import Job
from rayfl.simulation.state import Broadcast
from rayfl.simulation.worker import Worker

R = TypeVar("R")
Task = Callable[[Worker, Broadcast], R]


class Executor(Protocol):
    @property
    def workers(self) -> int:
        """How many tasks can run at once."""

    def map(self, tasks: Iterable[Task[R]], broadcast: Broadcast) -> Iterator[R]:
        """The tasks' results, in the tasks' order."""

    def devices(self) -> list[str]:
        """What each worker computes on."""


def pick_device(use_gpu: bool) -> torch.device:
    return torch.device("cuda" if use_gpu and torch.cuda.is_available() else "cpu")


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class LocalExecutor:
    """Runs tasks in this process, one after another."""

    workers = 1

    def __init__(self, job: Job, use_gpu: bool) -> None:
        self._worker = Worker(job, pick_device(use_gpu))

    def map(self, tasks: Iterable[Task[R]], broadcast: Broadcast) -> Iterator[R]:
        return (task(self._worker, broadcast) for task in tasks)

    def devices(self) -> list[str]:
        return [describe_device(self._worker.device)]

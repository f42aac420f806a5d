"""Where tasks run. A task has no side effects, so it can run anywhere, and again after a failure."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol, TypeVar

import torch
from torch import nn

from rayfl.simulation.devices import computing, describe_device, pick_device, placed
from rayfl.simulation.gpu_kernels import recurrent_layers_guarded
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Tree, task_count
from rayfl.simulation.process import watchdog
from rayfl.simulation.training import PartialSum, TreeWork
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

    def train(self, work: TreeWork, broadcast: Broadcast) -> PartialSum:
        """The sum of the whole tree's uploads."""

    def devices(self) -> list[str]:
        """What each worker computes on."""


def train_in_order(executor: Executor, work: TreeWork, broadcast: Broadcast) -> PartialSum:
    """`Executor.train` by way of `map`, with the subtrees' sums added in this process."""
    depth = math.ceil(math.log2(max(executor.workers, task_count(work.tree.size, work.state_bytes))))
    results = executor.map(map(work.task_of, work.tree.cut(depth)), broadcast)

    def receive(_: Tree) -> PartialSum:
        result = next(results)
        work.keep(result.saved)
        result.saved = {}
        return result

    return work.tree.fold(receive, PartialSum.add, depth)


class TaskRunner:
    """Runs one job's tasks on one device, where its model and data stay from task to task."""

    def __init__(self, job: Job, device: torch.device, gpu_share: float = 1) -> None:
        device = device if job.can_use_gpu else torch.device("cpu")
        with computing(job.engine, device):
            self.worker = Worker(replace(job, federation=placed(job.federation, device, gpu_share)), device)
        networks = job.network, *(stage.network for stage in job.personalizations.values())
        is_recurrent = any(isinstance(one, nn.RNNBase) for n in networks for one in n.module.modules())
        self._guard: Callable[[], AbstractContextManager[None]] = nullcontext
        if is_recurrent and device.type != "cpu":
            self._guard = recurrent_layers_guarded

    def run(self, task: WorkerTask[R], broadcast: Broadcast) -> R:
        with computing(self.worker.job.engine, self.worker.device), self._guard():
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

    def train(self, work: TreeWork, broadcast: Broadcast) -> PartialSum:
        return train_in_order(self, work, broadcast)

    def devices(self) -> list[str]:
        return [describe_device(self._runner.worker.device)]

"""The process that hosts clients."""

from typing import Any

import ray

from rayfl.core.errors import failures_as_run_errors
from rayfl.distributed.resources import ResourcePlan
from rayfl.distributed.transport import Packet, pack, unpack
from rayfl.simulation.allocator import keep_freed_memory
from rayfl.simulation.executor import describe_device, pick_device
from rayfl.simulation.worker import Worker, repeatable

Handle = Any  # of an actor


class ClientActor:
    """Keeps nothing that a new actor could not rebuild: every task brings a reference to its run."""

    def __init__(self) -> None:
        keep_freed_memory()
        self._device = pick_device(use_gpu=bool(ray.get_gpu_ids()))
        self._run: object = None
        self._worker: Worker | None = None

    def device(self) -> str:
        return describe_device(self._device)

    def execute(self, run: list[Any], task: Packet, broadcast: Packet) -> Packet:
        """`run` holds a reference to the `Prepared`; the list stops Ray from fetching it for every task."""
        with failures_as_run_errors():
            if self._worker is None or self._run != run[0]:
                self._worker = None  # frees the last run's model first
                self._run, self._worker = run[0], Worker(ray.get(run[0]).job, self._device)
            with repeatable(self._worker.job):
                return pack(unpack(task)(self._worker, unpack(broadcast)))


_Remote = ray.remote(ClientActor)


def start_client_actor(plan: ResourcePlan) -> Handle:
    return _Remote.options(num_cpus=plan.cpus, num_gpus=plan.gpus).remote()

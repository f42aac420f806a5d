"""The process that hosts clients."""

from typing import Any, NamedTuple

import ray
import torch

from rayfl.core.errors import failures_as_run_errors
from rayfl.core.heartbeat import listening
from rayfl.distributed.heartbeat import HeartbeatSender
from rayfl.distributed.nodes import Software, software, this_node
from rayfl.distributed.transport import Packet, pack, unpack
from rayfl.runner.resources import ResourcePlan
from rayfl.simulation.devices import describe_device, pick_device, repeatable
from rayfl.simulation.executor import TaskRunner
from rayfl.simulation.process import keep_freed_memory

Handle = Any  # of an actor


class Description(NamedTuple):
    device: str
    kernels: str  # equal on hardware of one type
    node: str
    address: str
    software: Software


class ClientActor:
    """Keeps nothing that a new actor could not rebuild: every task brings a reference to its run."""

    def __init__(self, gpu_share: float) -> None:
        keep_freed_memory()
        self._device, self._gpu_share = pick_device(use_gpu=gpu_share > 0), gpu_share
        self._run: object = None
        self._runner: TaskRunner | None = None
        device = describe_device(self._device)
        kernels = f"cpu ({torch.backends.cpu.get_cpu_capability()})" if device == "cpu" else device
        self._description = Description(
            device, kernels, this_node(), ray.util.get_node_ip_address(), software()
        )

    def describe(self) -> Description:
        return self._description

    def execute(self, run: list[Any], task: Packet, broadcast: Packet, timeout: float) -> Packet:
        """`run` holds a reference to the `Prepared`; the list stops Ray from fetching it for every task."""
        with listening(HeartbeatSender(timeout)), failures_as_run_errors():
            if self._runner is None or self._run != run[0]:
                self._runner = None  # frees the last run's model first
                self._run, self._runner = (
                    run[0],
                    TaskRunner(ray.get(run[0]).job, self._device, self._gpu_share),
                )
            with repeatable(self._runner.worker.job):
                # A worker copies each tensor before a method sees it, as it must for the local backend.
                return pack(self._runner.run(unpack(task, copies=False), unpack(broadcast, copies=False)))


_Remote = ray.remote(ClientActor)


def start_client_actor(plan: ResourcePlan) -> Handle:
    return _Remote.options(num_cpus=plan.cpus, num_gpus=plan.gpus).remote(plan.gpus)

"""The process that hosts clients."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
import torch

from rayfl.core.errors import failures_as_run_errors
from rayfl.core.heartbeat import listening
from rayfl.distributed.heartbeat import HeartbeatSender
from rayfl.distributed.lines import answer_calls
from rayfl.distributed.local_exchange import SharedPacket, fetched, share_packet
from rayfl.distributed.nodes import Software, software, this_node
from rayfl.distributed.parcels import Parcel
from rayfl.distributed.transport import Packet, pack, unpack
from rayfl.runner.resources import ResourcePlan
from rayfl.simulation.devices import describe_device, make_repeatable, pick_device
from rayfl.simulation.executor import TaskRunner
from rayfl.simulation.plan import add_by_paths
from rayfl.simulation.process import keep_freed_memory, yield_to_the_driver
from rayfl.simulation.training import PartialSum
from rayfl.storage.saved_states import LEAST_STORED_BYTES, memory_of
from rayfl.storage.shared_memory import SharedFile, SharedSlot, forget_shared_files
from rayfl.storage.shared_states import share_state

Handle = Any  # of an actor


class Description(NamedTuple):
    device: str
    kernels: str  # equal on hardware of one type
    node: str
    address: str
    software: Software


class SumReport(NamedTuple):
    """Of a sum. Unless it is shared, the sum itself is the call's next result."""

    size: int
    shared: SharedPacket | None


class TrainReport(NamedTuple):
    """All that the driver reads of a trained subtree."""

    seconds: float
    total: SumReport
    states: Packet  # by client: the small ones, and those in shared memory
    stored_memory: dict[int, int]  # of the other states


def sum_of_packets(paths: list[str], packets: list[Packet], path: str = "") -> PartialSum:
    """Of the subtree at `path`, from those at `paths`. Some of its tensors may still lie in the packets."""
    parts = (unpack(packet, copies=False).read_only() for packet in packets)
    total: PartialSum = add_by_paths(dict(zip(paths, parts, strict=True)), PartialSum.add, path)
    return total


def _left_in(slot: SharedSlot | None, result: PartialSum) -> tuple[SumReport, Packet | None]:
    total = pack(result)
    shared = share_packet(slot, total)
    return SumReport(total.size, shared), None if shared else total


class ClientActor:
    """Keeps nothing that a new actor could not rebuild.

    Each call begins with the run's `Prepared`, unless this actor has it already, and a timeout.
    References that come in a list are fetched here, which takes two calls less than leaving that to Ray.
    A worker copies each tensor before a method sees it, so inputs are read in place.
    """

    def __init__(self, gpu_share: float) -> None:
        keep_freed_memory()
        yield_to_the_driver()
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

    def listen(self, requests: SharedFile, answers: SharedFile) -> None:
        answer_calls(self, requests, answers)

    def execute(
        self, run: Parcel | None, timeout: float, task: Packet, broadcast: Packet, *states: Packet
    ) -> Packet:
        with self._serving(run, timeout) as runner:
            return pack(runner.run(unpack(task, states, copies=False), unpack(broadcast, copies=False)))

    def train(
        self,
        run: Parcel | None,
        timeout: float,
        slot: SharedSlot | None,
        task: Packet,
        broadcast: list[Any],
        stores: bool,
        *states: Packet,
    ) -> tuple[Any, ...]:
        """A report and the sum. With `stores`, one more result for each client: its state, if it is large."""
        [sent] = fetched(broadcast)
        with self._serving(run, timeout) as runner:
            began, training = time.perf_counter(), unpack(task, states, copies=False)
            result: PartialSum = runner.run(training, unpack(sent, copies=False))
            saved, result.saved = result.saved, {}
            for client, own in training.slots.items():  # those that were on a GPU are not there yet
                if isinstance(state := saved.get(client), dict):
                    saved[client] = share_state(own, state) or state
            sizes = {client: memory_of(state) for client, state in saved.items()} if stores else {}
            large = {client: size for client, size in sizes.items() if size >= LEAST_STORED_BYTES}
            clients = training.tree.clients if stores else ()
            stored = [pack(saved.pop(client)) if client in large else None for client in clients]
            report, total = _left_in(slot, result)
            return TrainReport(time.perf_counter() - began, report, pack(saved), large), total, *stored

    def add(
        self,
        run: Parcel | None,
        timeout: float,
        slot: SharedSlot | None,
        path: str,
        paths: list[str],
        places: list[Any],
    ) -> tuple[SumReport, Packet | None]:
        """The sum of the subtree at `path`."""
        sums = fetched(places)
        with self._serving(run, timeout):
            return _left_in(slot, sum_of_packets(paths, sums, path))

    @contextmanager
    def _serving(self, run: Parcel | None, timeout: float) -> Iterator[TaskRunner]:
        with listening(HeartbeatSender(timeout)), failures_as_run_errors():
            if run:
                forget_shared_files()
            if run and (self._runner is None or self._run != run.reference):
                self._runner = None  # frees the last run's model first
                self._run, job = run.reference, run.open().job
                self._runner = TaskRunner(job, self._device, self._gpu_share)
            assert self._runner is not None
            make_repeatable(self._runner.worker.job)
            yield self._runner


_Remote = ray.remote(ClientActor)


def start_client_actor(plan: ResourcePlan) -> Handle:
    # Reporting each call for Ray's dashboard would take time.
    return _Remote.options(num_cpus=plan.cpus, num_gpus=plan.gpus, enable_task_events=False).remote(plan.gpus)

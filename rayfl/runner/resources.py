"""How many client actors a run gets, and each one's share of the CPUs and GPUs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rayfl.config.schema import Runtime
from rayfl.core.errors import InputError
from rayfl.core.machine import USABLE_MEMORY
from rayfl.simulation.devices import gpu_count
from rayfl.storage.shared_memory import SharedMemory

# Whether the clients would train on a GPU, if `gpus_per_actor` leaves that open.
FindsGpu = Callable[[Runtime], bool]

# Ray counts resources in ten-thousandths.
_PRECISION = 10_000
# Ray does not know a GPU's memory, so the default plan takes it to be a small one's.
_GPU_BYTES, _MOST_ON_A_GPU = 16e9, 4


class TaskCosts(NamedTuple):
    """Of one task, beside its training. benchmarks/costs.py measures them."""

    driver_seconds: float  # to send it, and to take its answer
    actor_seconds: float
    bytes_a_second: float  # for the actor's copies of the model


THROUGH_RAY = TaskCosts(0.002, 0.004, 3e8)
THROUGH_SHARED_MEMORY = TaskCosts(0.0008, 0.0015, 5e8)


@dataclass(frozen=True)
class Needs:
    threads: int  # for each actor
    useful: int  # the most actors that the run can keep busy
    actor_bytes: float
    other_bytes: float = 0  # of the driver and the data
    can_use_gpu: bool = True
    work: float = math.inf  # the seconds of a round or of a personalizer on one actor, whichever is longest
    fills_a_gpu: bool = False  # whether one actor's launches are large enough to keep a GPU busy

    def fastest(self, nodes: int) -> float:
        """W seconds of work take W / A + t·A on A actors, where t is the driver's cost for a task."""
        costs = THROUGH_SHARED_MEMORY if nodes == 1 and SharedMemory.create() else THROUGH_RAY
        best = math.sqrt(self.work / costs.driver_seconds)
        return max(math.ceil(best), 1) if math.isfinite(best) else best


@dataclass(frozen=True)
class ResourcePlan:
    actors: int
    cpus: float  # for each actor
    gpus: float

    def __str__(self) -> str:
        share = f"{self.cpus:g} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")
        return f"{self.actors} client {'actors' if self.actors > 1 else 'actor'}, each with {share}"


def finds_gpu_here(runtime: Runtime) -> bool:
    """Ray's actors are given only NVIDIA's and AMD's."""
    return bool(gpu_count() if runtime.backend == "local" else torch.cuda.device_count())


def memory_of_node(node: Mapping[str, float]) -> float:
    """Ray's two kinds of memory may overlap, or exceed what a scheduler lets the node's processes use."""
    offered = node.get("memory", math.inf) + node.get("object_store_memory", 0)
    return min(offered, node.get(USABLE_MEMORY, math.inf))


def plan_resources(runtime: Runtime, needs: Needs, nodes: Sequence[Mapping[str, float]]) -> ResourcePlan:
    """`nodes` has each node's resources."""
    threads = needs.threads
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    if threads > max(cpus):
        raise InputError(f"engine.threads is {threads}, but the largest node has {max(cpus)} CPUs")
    share = runtime.gpus_per_actor if needs.can_use_gpu else 0
    if share and not any(gpus):
        raise InputError(
            f"runtime.gpus_per_actor is {share:g}, but Ray finds no GPU. Remove it, or set it to 0."
        )
    beside_gpus = share or (share is None and any(gpus))
    hosts = [node for node in nodes if int(node.get("GPU" if beside_gpus else "CPU", 0))]
    cpus = [int(node.get("CPU", 0)) for node in hosts]
    # Leftovers on two GPUs never combine.
    places = sum(gpus) * int(1 / share + 1e-9) if share else math.inf

    memories = list(map(memory_of_node, hosts))
    memory = sum(memories)
    # The driver and the data are taken to sit on a node without actors, if there is one.
    taken = needs.other_bytes if len(hosts) == len(nodes) else 0
    room = (memory - taken) / needs.actor_bytes
    fitting = sum(int(min(n // threads, m / needs.actor_bytes)) for n, m in zip(cpus, memories, strict=True))
    if share is None and any(gpus):
        on_each = 1 if needs.fills_a_gpu else min(max(int(_GPU_BYTES / needs.actor_bytes), 1), _MOST_ON_A_GPU)
        fitting = min(fitting, sum(gpus) * on_each)
    actors = runtime.actors or int(
        max(1, min(fitting, needs.useful, needs.fastest(len(nodes)), places, room))
    )
    if actors > places:
        raise InputError(
            f"runtime: {actors} actors with {share:g} GPU each do not fit on the cluster's {sum(gpus)} GPUs, "
            f"which hold {places}. Lower runtime.actors or runtime.gpus_per_actor."
        )
    if runtime.actors and actors > max(room, 1):
        need = actors * needs.actor_bytes + needs.other_bytes
        raise InputError(
            f"runtime.actors: with {actors} actors the run needs about {need / 1e9:.1f} GB of memory, "
            f"but Ray has {memory / 1e9:.1f} GB. Lower it: any number of actors can host all the clients."
        )
    if share is None:
        share = _fraction(math.ceil(actors / sum(gpus))) if any(gpus) else 0
    return ResourcePlan(
        actors, _cpu_share(actors, threads, cpus, [count for count in gpus if count], share), share
    )


def _cpu_share(actors: int, threads: int, cpus: list[int], gpus: list[int], gpu_share: float) -> float:
    """The largest share at which all the actors find a place."""
    limits = [count * int(1 / gpu_share + 1e-9) for count in gpus] if gpu_share else [actors] * len(cpus)
    for share in (*range(threads, 0, -1), *map(_fraction, range(2, actors + 1))):
        if (
            sum(min(int(count / share + 1e-9), limit) for count, limit in zip(cpus, limits, strict=True))
            >= actors
        ):
            return share
    return 0


def _fraction(parts: int) -> float:
    return _PRECISION // parts / _PRECISION

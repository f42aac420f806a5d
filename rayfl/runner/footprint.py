"""Estimates of the memory and disk that a run takes, so that one which cannot fit is refused at the start."""

from dataclasses import dataclass
from pathlib import Path

import torch
from rich.filesize import decimal

from rayfl.core.errors import InputError
from rayfl.core.machine import free_disk, usable_memory
from rayfl.core.tensors import size_in_bytes
from rayfl.data.cache import entry_of
from rayfl.engine.choice import activation_bytes
from rayfl.runner.preparation import Prepared
from rayfl.simulation.devices import repeatable
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Tree
from rayfl.simulation.rounds import first_state
from rayfl.simulation.training import TrainTask
from rayfl.simulation.worker import Worker
from rayfl.storage.files import DiskTooSmallError
from rayfl.storage.saved_states import loaded

_PROCESS = 350_000_000  # once it has imported torch
_CLIENT_COPIES = 3  # of a client's weights as it trains: its own, their gradients, and a moment
_SERVER_COPIES = 4  # of the model: the old, the new, and partial sums
_DISK_COPIES = 3  # two checkpoints, and the one being written
_BEST_COPIES = 2  # with early stopping, the best round of each of those two
_LARGEST_STATE = 8  # in models; up to here a run can be seen to fit without trying a client


@dataclass(frozen=True)
class Footprint:
    """All in bytes."""

    data: int  # held once on each node, apart from what is mapped from disk
    state: int  # of one client
    states: int  # of all the clients that are expected to take part
    training: int  # of a client actor's model and cohort, on its device
    driver: int
    collected: int  # of the driver's: the updates that it holds at once, and the models in flight
    disk: int

    @property
    def actor(self) -> int:
        return _PROCESS + self.training

    @classmethod
    def of(cls, prepared: Prepared, state: int | None = None) -> "Footprint":
        """Without the size of a client's `state`, its private weights stand for it."""
        job, experiment = prepared.job, prepared.experiment
        if state is None:
            state = size_in_bytes({name: job.initial[name] for name in job.private})
            if experiment.compression and experiment.compression.error_feedback:
                state = size_in_bytes(job.initial)
        model = size_in_bytes(job.initial)
        in_flight = model * job.sampler.held_models(job.rounds)
        collected = in_flight + job.aggregator.held_bytes(job.participants)
        states = int(state * job.sampler.expected_states(job.rounds, job.algorithm.concludes))
        batch_size = min(job.training.batch_size, int(job.federation.train.sizes().max()))
        client = _CLIENT_COPIES * model + activation_bytes(job.network, batch_size)
        cohort = 1 if job.keeps_clients_apart else min(job.cohort_size, job.participants)
        if job.personalizations:
            cohort = max(cohort, min(job.personal_cohort_size, len(job.scored)))
        visits = job.participants * job.rounds
        if job.algorithm.concludes:
            visits += len(job.sampler.eligible)
        copies = _disk_copies(prepared)
        return cls(
            data=(0 if entry_of(job.federation.x) else job.federation.x.nbytes) + job.federation.y.nbytes,
            state=state,
            states=states,
            training=size_in_bytes(job.network.tensors()) + model + cohort * client,
            driver=_PROCESS
            + _SERVER_COPIES * model
            + collected
            + min(states, int(experiment.runtime.state_memory)),
            collected=collected,
            disk=(copies + 1) * model + copies * in_flight + min(copies * states, visits * state),
        )


def _disk_copies(prepared: Prepared) -> int:
    return _DISK_COPIES + (_BEST_COPIES if prepared.experiment.early_stopping else 0)


def measured_state_bytes(job: Job) -> int:
    """The size of a client's state, from letting one take a single step in each of its fits."""
    with repeatable(job):
        worker = Worker(job, torch.device("cpu"))
        [group] = job.sampler.selection_of(job.sampler.eligible[:1], first_state(job)).groups
        [client] = group.clients.tolist()
        task = TrainTask(1, Tree({(client,): 1}), {}, stragglers={client: 1e-9}, rows=group.rows)
        saved = task(worker, group.broadcast).saved
    return max((size_in_bytes(loaded(state)) for state in saved.values()), default=0)


def require_room(prepared: Prepared, folder: Path, footprint: Footprint | None = None) -> Footprint:
    """On this machine, which holds the data, the driver and the run folder."""
    job, runtime = prepared.job, prepared.experiment.runtime
    # What a run that is resumed has already stored counts towards its need.
    room = free_disk(folder) + sum(path.stat().st_size for path in folder.glob("checkpoints/**/*.*"))
    if footprint is None:
        most = Footprint.of(prepared, _LARGEST_STATE * size_in_bytes(job.initial))
        footprint = Footprint.of(
            prepared, measured_state_bytes(job) if job.rounds and most.disk > room else None
        )
    if footprint.disk > room:
        raise DiskTooSmallError(
            f"the run needs about {decimal(footprint.disk)} of disk, but {folder} has {decimal(room)}. "
            f"Checkpoints hold up to {_disk_copies(prepared)} copies of the model and of the clients' states "
            f"({decimal(footprint.states)}). Free some space, choose another --out, "
            "or use fewer clients or a smaller model."
        )
    on_gpu = job.can_use_gpu and runtime.gpus_per_actor != 0 and torch.cuda.device_count()
    trains_here = 0 if runtime.joins_a_cluster or on_gpu else footprint.training
    if (need := footprint.data + footprint.driver + trains_here) > usable_memory():
        raise InputError(
            f"the run needs about {decimal(need)} of memory, but this machine allows "
            f"{decimal(usable_memory())}: {decimal(footprint.data)} for the data, "
            f"{decimal(footprint.driver)} for the driver (see runtime.state_memory_mb) and "
            f"{decimal(trains_here)} to train (see {job.engine.cohort_keys()} and train.batch_size)."
            + (
                f" {decimal(footprint.collected)} of the driver's is for the updates that it holds at once. "
                "Lower clients_per_round or asynchronous.concurrency."
                if footprint.collected
                else ""
            )
        )
    return footprint

"""Where a run executes: the contract of a backend, and the one that stays in this process."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

from rayfl.config.build_record import own_components
from rayfl.runner.driver import Driver
from rayfl.runner.events import Event
from rayfl.runner.footprint import Footprint
from rayfl.runner.preparation import Prepared
from rayfl.runner.resources import Needs
from rayfl.simulation.devices import uses_gpu_here
from rayfl.simulation.executor import LocalExecutor
from rayfl.storage.folder import RunFolder

# Of the compiled engine on one core: what surrounds a client's kernels, and their speed.
_CLIENT_SECONDS, _MULTIPLICATIONS_A_SECOND = 0.0005, 2e10
_START_SECONDS = 3  # of an actor. A run with less work than this could not win that time back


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
        use_gpu = self.gpu_share > 0 and uses_gpu_here(runtime.gpus_per_actor)
        timeout = runtime.timeout_seconds if self.is_watched else None
        return Driver(prepared, folder, LocalExecutor(prepared.job, use_gpu, self.gpu_share, timeout)).run()


def needs_of(prepared: Prepared, footprint: Footprint) -> Needs:
    job = prepared.job
    useful = job.participants if job.keeps_clients_apart else math.ceil(job.participants / job.cohort_size)
    personalizing = math.ceil(len(job.scored) / job.personal_cohort_size) if job.personalizations else 1
    return Needs(
        threads=job.engine.threads,
        useful=max(useful, personalizing),
        actor_bytes=footprint.actor,
        other_bytes=footprint.data + footprint.driver,
        can_use_gpu=job.can_use_gpu,
        work=_longest_work(prepared),
        fills_a_gpu=job.engine.name == "cohort",
    )


def _longest_work(prepared: Prepared) -> float:
    """A rough estimate is enough, since the number of actors follows its square root."""
    job, experiment = prepared.job, prepared.experiment
    if any(own_components((experiment.algorithm, experiment.personalize))) or job.engine.name != "compiled":
        return math.inf  # their work is not known
    samples = len(job.federation.train.numbers) / job.federation.clients
    epoch = 3 * samples * job.network.survey.multiplications / _MULTIPLICATIONS_A_SECOND  # forward and back
    round = job.participants * (_CLIENT_SECONDS + job.training.epochs * epoch)
    personal = [len(job.scored) * (_CLIENT_SECONDS + one.epochs * epoch) for one in experiment.personalize]
    if job.rounds * round + sum(personal) < _START_SECONDS:
        return 0  # a second actor would take longer to start
    return max([round, *personal])

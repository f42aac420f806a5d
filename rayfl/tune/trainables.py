"""A trial as Ray Tune runs it: its own driver, in one process or over client actors that it reserves."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import tune

from rayfl.core.errors import InputError
from rayfl.distributed.backend import ship_user_code
from rayfl.distributed.client_actor import start_client_actor
from rayfl.distributed.pool import ActorPool
from rayfl.distributed.resources import ResourcePlan
from rayfl.experiment.driver import Driver
from rayfl.experiment.events import Evaluated, Event
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.overrides import apply_overrides
from rayfl.experiment.preparation import Prepared, prepare
from rayfl.experiment.reading import ExperimentLike, anchor_paths, read_experiment, read_settings
from rayfl.experiment.schema import Experiment
from rayfl.runner.backends import Backend, LocalBackend
from rayfl.simulation.allocator import keep_freed_memory
from rayfl.tune.trial import Work, trial_key

# The percentage of a trial's rounds after its warmup that it has played. ASHA judges only results with it.
PROGRESS = "progress"


def trial_plan(experiment: Experiment) -> ResourcePlan:
    runtime = experiment.runtime
    return ResourcePlan(runtime.actors or 1, experiment.engine.threads, runtime.gpus_per_actor or 0)


def reservation(plan: ResourcePlan) -> tune.PlacementGroupFactory:
    """With client actors, the trial's own process mostly waits, and reserves nothing."""
    bundle = {"CPU": plan.cpus, "GPU": plan.gpus}
    return tune.PlacementGroupFactory([bundle] if plan.actors == 1 else [{}, *[bundle] * plan.actors])


def run_and_report(work: Work, plan: ResourcePlan) -> None:
    """Tune sees validation metrics alone."""
    keep_freed_memory()
    experiment = work.prepared.experiment
    warmup = experiment.algorithm.warmup(experiment.rounds)
    with _backend(plan) as backend, closing(work.run(backend)) as events:
        for event in events:
            if isinstance(event, Evaluated):
                row = {k: v for k, v in event.row.items() if v is not None and not k.startswith("test/")}
                if warmup < row["round"] < experiment.rounds and not experiment.personalize:
                    row[PROGRESS] = 100 * (row["round"] - warmup) / (experiment.rounds - warmup)
                if experiment.personalize:  # these are not yet the scores that the trial is for
                    row = {k.replace("val/", "federated/val/"): v for k, v in row.items()}
                tune.report(row)
    summary = RunFolder(work.folder).read_summary()
    scores = summary.results[(experiment.algorithm, *experiment.personalize)[-1].title].get("val", {})
    final = {"round": summary.rounds, "fingerprint": summary.fingerprint, "folder": str(work.folder)}
    tune.report(final | {f"val/{name}": value for name, value in scores.items()})


def trainable(
    experiment: ExperimentLike, out: str | os.PathLike[str] | None = None
) -> Callable[[dict[str, Any]], None]:
    """A trainable for your own `ray.tune.Tuner`, whose `param_space` has dotted keys such as "train.lr".

    A trial reports `round`, `train_loss` and the validation metrics at every evaluation, and last of all
    those of its personalizer. It reserves what the experiment's `runtime` asks for.

    Args:
        experiment: As for `rayfl.run`, with at most one personalizer.
        out: The folder for the trials' run folders and shared stages. By default, Tune's own.
    """
    base, settings = Path.cwd(), read_settings(experiment, Path.cwd())
    plan, root = trial_plan(read_experiment(settings)), None if out is None else Path(out).absolute()
    ship_user_code()

    def rayfl_trial(config: dict[str, Any]) -> None:
        chosen = read_experiment(anchor_paths(apply_overrides(settings, config), base))
        if len(chosen.personalize) > 1:
            raise InputError(
                "a trial has at most one personalizer. Choose it in param_space, as `personalize`."
            )
        prepared = prepare(chosen)
        folder = root or Path(tune.get_context().get_storage().experiment_fs_path)
        run_and_report(Work(prepared, folder / "trials" / trial_key(prepared), folder / "stages"), plan)

    return tune.with_resources(rayfl_trial, reservation(plan))


class _PoolBackend:
    def __init__(self, pool: ActorPool) -> None:
        self._pool = pool

    def run(self, prepared: Prepared, folder: RunFolder) -> Generator[Event]:
        ship_user_code()
        self._pool.run = [ray.put(prepared)]
        return Driver(prepared, folder, self._pool).run()


@contextmanager
def _backend(plan: ResourcePlan) -> Iterator[Backend]:
    if plan.actors == 1:
        yield LocalBackend()
        return
    actors = [start_client_actor(plan) for _ in range(plan.actors)]
    try:
        yield _PoolBackend(ActorPool(actors, plan))
    finally:
        for actor in actors:  # the pool puts any replacement in this list
            ray.kill(actor)

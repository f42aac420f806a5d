"""A trial as Ray Tune runs it: its own driver, in one process or over client actors that it reserves."""

import math
import os
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from ray import tune

from rayfl.config.reading import ExperimentLike, read_experiment, read_settings
from rayfl.config.schema import Experiment, Runtime
from rayfl.config.trial_experiments import trial_experiment
from rayfl.core.errors import InputError, RunError
from rayfl.distributed.backend import ship_user_code
from rayfl.distributed.client_actor import start_client_actor
from rayfl.distributed.driver_actor import drive
from rayfl.distributed.nodes import node_resources, node_supplies
from rayfl.distributed.parcels import Parcel
from rayfl.distributed.pool import ActorPool
from rayfl.engine.choice import USUAL_GPU_SHARE
from rayfl.runner.backends import LocalBackend
from rayfl.runner.events import Evaluated, Event
from rayfl.runner.footprint import Footprint
from rayfl.runner.preparation import Prepared, prepare
from rayfl.runner.resources import ResourcePlan, memory_of_node
from rayfl.simulation.process import keep_freed_memory
from rayfl.storage.files import DiskFullError, DiskTooSmallError
from rayfl.storage.folder import RunFolder
from rayfl.tune.naming import FolderNames
from rayfl.tune.planning import require_validation_data
from rayfl.tune.trial import TrialRun, final_results

# The percentage of a trial's rounds after its warmup that it has played. ASHA judges only results with it.
PROGRESS = "progress"
DISK_IS_FULL = "disk_is_full"


def trial_plan(runtime: Runtime, threads: int) -> tuple[ResourcePlan, int]:
    """What one trial reserves on the connected cluster, and how many trials fit at once."""
    nodes = node_resources()
    cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
    share = runtime.gpus_per_actor
    if share is None:
        share = USUAL_GPU_SHARE if gpus else 0
    plan = ResourcePlan(runtime.actors or 1, threads, share)

    def places(node: dict[str, float]) -> int:
        by_cpu = int(node.get("CPU", 0) // plan.cpus)
        return min(by_cpu, int(node.get("GPU", 0)) * int(1 / plan.gpus + 1e-9)) if plan.gpus else by_cpu

    if (room := sum(map(places, nodes))) < plan.actors:
        raise InputError(
            f"runtime: a trial needs {plan}, but the cluster's {cpus:g} CPUs and {gpus:g} GPUs have "
            f"room for {room}. Lower runtime.actors, runtime.gpus_per_actor or engine.threads."
        )
    return plan, room // plan.actors


def trials_in_memory(plan: ResourcePlan, footprints: list[Footprint]) -> int:
    """How many of the largest of these trials the cluster's memory holds at once. At least one runs."""
    each = max(
        one.data + one.driver + (one.training if plan.actors == 1 else plan.actors * one.actor)
        for one in footprints
    )
    memories = [memory_of_node(node) for node in node_supplies() if node.get("CPU")]
    return max(int(sum(memories) // each if plan.actors > 1 else sum(one // each for one in memories)), 1)


def reservation(plan: ResourcePlan, home: str | None = None) -> tune.PlacementGroupFactory:
    """With client actors, the trial's own process mostly waits, and reserves no CPU.

    It is kept on the node `home`, if that is the only one to see the sweep's folder.
    """
    bundles = [{"CPU": plan.cpus, "GPU": plan.gpus}] * plan.actors
    if home is None:
        return tune.PlacementGroupFactory(bundles if plan.actors == 1 else [{}, *bundles])
    places = [{"ray.io/node-id": home}, *[{}] * plan.actors]
    return tune.PlacementGroupFactory([{"memory": 1}, *bundles], bundle_label_selector=places)


def run_and_report(work: TrialRun, plan: ResourcePlan, home: str | None = None) -> None:
    """Tune sees validation metrics alone. It wants its objective in every result, so NaN is "not known"."""
    keep_freed_memory()
    sys.unraisablehook = _unless_exiting
    experiment = work.prepared.experiment
    unknown = {f"val/{name}": math.nan for name in experiment.metrics}
    is_alone = plan.actors == 1 and home is None
    try:
        backend = LocalBackend(plan.gpus, is_watched=True) if is_alone else _pool_backend(plan)
        with closing(work.run(backend)) as events:
            for event in events:
                if isinstance(event, Evaluated):
                    tune.report(unknown | interim_result(experiment, event.row))
    except (InputError, RunError) as error:
        failure = {"error": str(error), DISK_IS_FULL: isinstance(error, DiskFullError | DiskTooSmallError)}
        tune.report(unknown | failure)  # or Tune could choose it on an earlier score
        raise
    summary = RunFolder(work.folder).read_summary()
    scores = {k: v for k, v in final_results(experiment, summary).items() if k.startswith("val/")}
    final = {"round": summary.rounds, "fingerprint": summary.fingerprint, "folder": str(work.folder)}
    tune.report(unknown | scores | final)


def interim_result(experiment: Experiment, row: dict[str, Any]) -> dict[str, float]:
    result = {k: v for k, v in row.items() if v is not None and not k.startswith("test/")}
    if experiment.personalize:  # these are not yet the scores that the trial is for
        return {f"federated/{k}" if k.startswith("val/") else k: v for k, v in result.items()}
    if (warmup := experiment.algorithm.warmup(experiment.rounds)) < row["round"] < experiment.rounds:
        result[PROGRESS] = 100 * (row["round"] - warmup) / (experiment.rounds - warmup)
    return result


def trainable(
    experiment: ExperimentLike, out: str | os.PathLike[str] | None = None
) -> Callable[[dict[str, Any]], None]:
    """A trainable for your own `ray.tune.Tuner`, whose `param_space` has dotted keys such as "train.lr".

    A trial reports `round`, `train_loss` and the validation metrics at every evaluation, and last of all
    those of its personalizer. It reserves what the experiment's `runtime` asks for.

    Args:
        experiment: As for `rayfl.run`. If it has several personalizers, a trial runs only the one that
            `param_space` gives as `personalize`.
        out: The folder for the trials' run folders and shared stages. By default, Tune's own.
    """
    base, settings = Path.cwd(), read_settings(experiment, Path.cwd())
    root = None if out is None else Path(out).expanduser().absolute()
    read_experiment(settings)
    ship_user_code()

    def plan_of(chosen: Experiment) -> ResourcePlan:
        return trial_plan(chosen.runtime, chosen.engine.threads)[0]

    def rayfl_trial(config: dict[str, Any]) -> None:
        prepared = prepare(trial_experiment(settings, config, base), finds_gpu=_cluster_has_gpu)
        require_validation_data(prepared)
        storage = tune.get_context().get_storage()
        if root is None and storage.storage_filesystem.type_name != "local":
            raise InputError(
                "Tune's storage is a URI, but run folders need a path. Give rayfl.trainable an `out`."
            )
        folder = root or Path(storage.experiment_fs_path)
        identity, names = prepared.identity, FolderNames(folder)
        work = TrialRun(prepared, folder / names.trial(identity, "trials/"), folder / names.stage(identity))
        names.save_former_places()
        run_and_report(work, plan_of(prepared.experiment))

    def resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """Tune asks once it is connected, and before the trial starts."""
        return reservation(plan_of(trial_experiment(settings, config, base)))

    return tune.with_resources(rayfl_trial, resources)


class _PoolBackend:
    def __init__(self, plan: ResourcePlan) -> None:
        self._pool = ActorPool([start_client_actor(plan) for _ in range(plan.actors)], plan)

    def run(self, prepared: Prepared, folder: RunFolder) -> Generator[Event]:
        ship_user_code()
        return drive(self._pool, prepared, Parcel.of(prepared, prepared.job.federation.x), folder)


# The client actors serve every trial that this process runs, and end with it.
_pool_backend = cache(_PoolBackend)


def _cluster_has_gpu(_: Runtime) -> bool:
    return any(node.get("GPU") for node in node_resources())


def _unless_exiting(unraisable: Any) -> None:
    """Ray sends SIGTERM to a process that is slow to exit, and its own handler then raises `SystemExit`."""
    if not issubclass(unraisable.exc_type, SystemExit):
        sys.__unraisablehook__(unraisable)

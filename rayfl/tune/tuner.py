"""Runs a queue on one Ray Tune `Tuner`, whose actors serve trial after trial."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any
from unittest.mock import patch

import ray
from pyarrow.fs import FileSystem
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfl.core.errors import InputError, RunError
from rayfl.distributed.backend import ship_user_code
from rayfl.distributed.nodes import every_node_sees, this_node
from rayfl.distributed.parcels import Parcel
from rayfl.runner.resources import ResourcePlan
from rayfl.storage.files import DiskFullError, writing
from rayfl.tune.mailbox import Mailbox
from rayfl.tune.planning import Trial
from rayfl.tune.trainables import DISK_IS_FULL, PROGRESS, reservation, run_and_report
from rayfl.tune.trial_queue import TrialQueue

_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C ends a sweep as it ends a run
    "TUNE_GLOBAL_CHECKPOINT_S": "60",  # trials resume from their own folders, not from Tune's state
    "RAY_AIR_NEW_OUTPUT": "0",
}
_RETRIES = 3  # of a trial whose process dies


def run_on_tune(queue: TrialQueue, plan: ResourcePlan, concurrency: int, fills_cluster: bool) -> None:
    # A trial's driver writes its folder, so it must run on a node that sees the sweep's.
    marker_file = queue.folder.config
    home = None if every_node_sees(marker_file) else this_node()
    ship_user_code()
    here = NodeAffinitySchedulingStrategy(this_node(), soft=False)  # another node may be preempted
    mailbox: Any = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()

    def rayfl_trial(config: dict[str, Any]) -> None:
        work = ray.get(mailbox.get.remote(config["key"])).open()
        with suppress(InputError, RunError):  # it has been reported, and trying again would not help
            run_and_report(replace(work, marker_file=marker_file), plan, home)

    scheduler = AshaForEachMethod(queue.sweep.metric, queue.sweep.mode) if queue.sweep.scheduler else None
    # If it has to, one more trial waits its turn, so that Tune keeps the actor that it will run on.
    most = concurrency + 1 if fills_cluster else concurrency
    searcher = _QueueSearcher(queue, mailbox, most, scheduler.stopped if scheduler else {})
    tuner = tune.Tuner(
        tune.with_resources(rayfl_trial, reservation(plan, home)),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=scheduler,
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.config["name"],
        ),
        run_config=tune.RunConfig(
            name=f"{datetime.now():%Y%m%d-%H%M%S-%f}",
            storage_path=_storage(queue),
            failure_config=tune.FailureConfig(max_failures=_RETRIES),
            verbose=0,
        ),
    )
    with (
        patch.dict(os.environ, _SETTINGS, TUNE_MAX_PENDING_TRIALS_PG=str(concurrency)),
        patch.object(logging.getLogger("ray.tune"), "level", logging.CRITICAL),
        _leaving_no_actors(mailbox),
        writing(queue.folder.path),
    ):
        tuner.fit()
    if not queue.is_done:
        raise RunError("Ray Tune ended before the sweep did. Run the same command to go on.")


def _storage(queue: TrialQueue) -> str:
    """Where Tune keeps its own records."""
    if (given := queue.sweep.storage) is None:
        return str(queue.folder.path / "tune")
    if "://" not in given:
        return str(Path(given).expanduser().absolute())
    try:
        FileSystem.from_uri(given)
    except (ValueError, OSError) as error:
        raise InputError(f"storage: {given} cannot be opened: {error}") from error
    return given


@contextmanager
def _leaving_no_actors(mailbox: Any) -> Iterator[None]:
    """An interrupted Tune cleans nothing up. Removing a placement group ends its actors."""
    before, job = set(ray.util.placement_group_table()), ray.get_runtime_context().get_job_id()
    try:
        yield
    except KeyboardInterrupt:
        for group in set(ray.util.placement_group_table()) - before:
            if group.endswith(job):
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))
        raise
    finally:
        ray.kill(mailbox)


class _QueueSearcher(Searcher):
    def __init__(self, queue: TrialQueue, mailbox: Any, most: int, stopped: dict[str, int]) -> None:
        super().__init__()
        self._queue, self._mailbox, self._stopped = queue, mailbox, stopped
        self._most = most
        self._out: dict[str, Trial] = {}
        self._failure: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        if self._failure:
            raise self._failure
        if self._queue.is_done:
            return Searcher.FINISHED
        if len(self._out) >= self._most or (trial := self._queue.take()) is None:
            return None
        self._out[trial_id] = trial
        work = self._queue.run_of(trial)
        ray.get(self._mailbox.put.remote(trial_id, Parcel.of(work, work.prepared.job.federation.x)))
        own = {"key": trial_id, "name": PurePosixPath(trial.name).name, "method": trial.label}
        return own | {"is_search": trial.seed is None} | trial.point

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._mailbox.discard.remote(trial_id)
        try:
            if result and result.get(DISK_IS_FULL):  # the disk must not choose the winner
                raise DiskFullError(result["error"])
            self._queue.end(self._out.pop(trial_id), self._stopped.get(trial_id), (result or {}).get("error"))
        except Exception as failure:  # here Tune would take it for the trial's, and run that again
            self._failure = failure

    def save(self, checkpoint_path: str) -> None:
        """The sweep's folder is its state."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class AshaForEachMethod(FIFOScheduler):
    """A trial competes only with its own method's, at 10%, 30% and 90% of the rounds after its warmup."""

    def __init__(self, metric: str, mode: str) -> None:
        super().__init__()
        self._objective = metric, mode
        self._schedulers: dict[str, ASHAScheduler] = {}
        self.stopped: dict[str, int] = {}  # the round, by Tune's id

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        if (method := trial.config["method"]) not in self._schedulers:
            # Without the last option, a trial would also be judged, late, at each rung that it skipped.
            self._schedulers[method] = ASHAScheduler(
                PROGRESS,
                *self._objective,
                max_t=100,
                grace_period=10,
                reduction_factor=3,
                stop_last_trials=False,
            )
        self._schedulers[method].on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if not trial.config["is_search"] or math.isnan(result[self._objective[0]]):
            return self.CONTINUE
        decision = self._schedulers[trial.config["method"]].on_trial_result(tune_controller, trial, result)
        if decision == self.STOP:
            self.stopped[trial.trial_id] = result["round"]
        return decision

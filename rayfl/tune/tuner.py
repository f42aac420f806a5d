"""Runs an agenda on one Ray Tune `Tuner`, whose actors serve trial after trial."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from rayfl.core.errors import InputError, RunError
from rayfl.distributed.backend import ship_user_code
from rayfl.distributed.connection import connected
from rayfl.distributed.resources import ResourcePlan
from rayfl.experiment.schema import Experiment
from rayfl.tune.agenda import Agenda
from rayfl.tune.mailbox import Mailbox
from rayfl.tune.planning import Trial
from rayfl.tune.trainables import PROGRESS, reservation, run_and_report, trial_plan

_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C ends a sweep as it ends a run
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "60",  # trials resume from their own folders, not from Tune's state
    "RAY_AIR_NEW_OUTPUT": "0",
}
_RETRIES = 3  # of a trial whose process dies


@contextmanager
def cluster_for(experiment: Experiment) -> Iterator[tuple[ResourcePlan, int]]:
    """Ray, what one trial reserves, and how many fit at once. A plan that cannot fit is refused."""
    with connected(experiment.runtime.address):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        plan = trial_plan(experiment)
        if experiment.runtime.gpus_per_actor is None and any(node.get("GPU") for node in nodes):
            plan = ResourcePlan(plan.actors, plan.cpus, 0.25)

        def places(node: dict[str, float]) -> int:
            by_cpu = int(node.get("CPU", 0) // plan.cpus)
            return min(by_cpu, int(node.get("GPU", 0)) * int(1 / plan.gpus + 1e-9)) if plan.gpus else by_cpu

        if (room := sum(map(places, nodes))) < plan.actors:
            cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
            raise InputError(
                f"runtime: a trial needs {plan}, but the cluster's {cpus:g} CPUs and {gpus:g} GPUs have "
                f"room for {room}. Lower runtime.actors, runtime.gpus_per_actor or engine.threads."
            )
        yield plan, room // plan.actors


def run_on_tune(agenda: Agenda, plan: ResourcePlan, concurrency: int) -> None:
    ship_user_code()
    mailbox: Any = ray.remote(Mailbox).options(num_cpus=0).remote()

    def rayfl_trial(config: dict[str, Any]) -> None:
        [work] = ray.get(ray.get(mailbox.get.remote(config["key"])))
        with suppress(InputError, RunError):  # it is in the trial's folder, and trying again would not help
            run_and_report(work, plan)

    scheduler = _AshaForEachMethod(agenda.sweep.metric, agenda.sweep.mode) if agenda.sweep.scheduler else None
    searcher = _AgendaSearcher(agenda, mailbox, concurrency, scheduler.stopped if scheduler else set())
    logger = logging.getLogger("ray.tune")
    with (
        patch.dict(os.environ, _SETTINGS, TUNE_MAX_PENDING_TRIALS_PG=str(concurrency)),
        patch.object(logger, "level", logging.ERROR),
    ):
        try:
            tune.Tuner(
                tune.with_resources(rayfl_trial, reservation(plan)),
                tune_config=tune.TuneConfig(
                    search_alg=searcher,
                    scheduler=scheduler,
                    num_samples=-1,
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.config["key"],
                ),
                run_config=tune.RunConfig(
                    name=f"{datetime.now():%Y%m%d-%H%M%S-%f}",
                    storage_path=str(agenda.folder.path / "tune"),
                    failure_config=tune.FailureConfig(max_failures=_RETRIES),
                    verbose=0,
                ),
            ).fit()
        finally:
            ray.kill(mailbox)
    if not agenda.is_done:
        raise RunError("Ray Tune ended before the sweep did. Run the same command to go on.")


class _AgendaSearcher(Searcher):
    def __init__(self, agenda: Agenda, mailbox: Any, concurrency: int, stopped: set[str]) -> None:
        super().__init__()
        self._agenda, self._mailbox, self._stopped = agenda, mailbox, stopped
        # One more waits its turn, so that Tune keeps the actor that it will run on.
        self._most = concurrency + (agenda.sweep.concurrency is None)
        self._out: dict[str, Trial] = {}

    def suggest(self, trial_id: str) -> Any:
        if self._agenda.is_done:
            return Searcher.FINISHED
        if len(self._out) >= self._most or (trial := self._agenda.take()) is None:
            return None
        self._out[trial_id] = trial
        ray.get(self._mailbox.put.remote(trial_id, [ray.put(self._agenda.work(trial))]))
        return {"key": trial_id, "method": trial.label, "is_search": trial.seed is None} | trial.point

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._mailbox.discard.remote(trial_id)
        self._agenda.end(self._out.pop(trial_id), stopped=trial_id in self._stopped)

    def save(self, checkpoint_path: str) -> None:
        """The sweep's folder is its state."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _AshaForEachMethod(FIFOScheduler):
    """A trial competes only with its own method's, at 10%, 30% and 90% of the rounds after its warmup."""

    def __init__(self, metric: str, mode: str) -> None:
        super().__init__()
        self._objective = metric, mode
        self._schedulers: dict[str, ASHAScheduler] = {}
        self.stopped: set[str] = set()

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        if (method := trial.config["method"]) not in self._schedulers:
            self._schedulers[method] = ASHAScheduler(
                PROGRESS, *self._objective, max_t=100, grace_period=10, reduction_factor=3
            )
        self._schedulers[method].on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if not trial.config["is_search"]:
            return self.CONTINUE
        decision = self._schedulers[trial.config["method"]].on_trial_result(tune_controller, trial, result)
        if decision == self.STOP:
            self.stopped.add(trial.trial_id)
        return decision

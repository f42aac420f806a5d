"""Turns a method's values into a trial, and refuses what would fail or mislead."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

from rayfl.core.errors import InputError, suggest
from rayfl.data.building import build_federation
from rayfl.data.federation import Federation
from rayfl.data.settings import DataSettings
from rayfl.evaluation.metrics import METRICS
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.preparation import Prepared, prepare
from rayfl.experiment.schema import Experiment
from rayfl.experiment.summary import Summary
from rayfl.experiment.sweep_folder import file_name
from rayfl.tune.reading import experiment_of
from rayfl.tune.schema import Sweep
from rayfl.tune.searches import random_points
from rayfl.tune.space import Point
from rayfl.tune.trial import trial_key

Status = Literal["pending", "finished", "diverged", "failed", "stopped"]
_STOPPED = "stopped"  # a file in the folder of a trial that the scheduler ended


@dataclass(eq=False)
class Trial:
    """A trial of the search, or (with a `seed`) one of a study's runs of the winner."""

    label: str
    point: Point
    seed: int | None
    experiment: Experiment | None = None  # None if the values make no valid experiment
    name: str = ""  # of its folder, within the sweep's
    folder: Path | None = None
    stage: str = ""
    data: str = ""  # the federation's digest
    status: Status = "pending"
    error: str | None = None
    summary: Summary | None = field(default=None, repr=False)

    @property
    def results(self) -> dict[str, float]:
        """Of its last stage, by `SPLIT/METRIC`."""
        if self.status != "finished" or not (self.summary and self.experiment):
            return {}
        last = (self.experiment.algorithm, *self.experiment.personalize)[-1].title
        results = {f"training/{name}": value for name, value in self.summary.training.items()}
        for prefix, label in (("", last), ("new/", f"{last}.new")):
            for split, metrics in self.summary.results.get(label, {}).items():
                results |= {f"{prefix}{split}/{name}": value for name, value in metrics.items()}
        return results

    def read_back(self) -> None:
        """Take the outcome from the folder. One that failed, or did not end, stays pending."""
        assert self.folder
        if (folder := RunFolder(self.folder)).summary.exists():
            self.summary = folder.read_summary()
            self.error = self.summary.error
            if self.summary.status == "finished" or self.summary.status == "diverged":
                self.status = self.summary.status
            elif (self.folder / _STOPPED).exists():
                self.status = "stopped"

    def end(self, stopped: bool, error: str | None = None) -> None:
        assert self.folder
        if stopped:
            (self.folder / _STOPPED).touch()
        self.read_back()
        if self.status == "pending":
            self.status, self.error = "failed", self.error or error or "its process died"


class Planner:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._federation = lru_cache(maxsize=2)(_build)
        self._trials: dict[str, Trial] = {}

    def check(self, is_study: bool) -> list[Trial]:
        """Raise `InputError` unless every method's trials can run and be scored. It writes nothing."""
        sweep, trials = self._sweep, []
        for label in sweep.methods:
            points = random_points(sweep.space_of(label), sweep.trials_of(label), self.seed)
            seed = sweep.seeds[0] if is_study and not sweep.space_of(label) else None
            trials += [self.trial(label, point, seed) for point in points]
        for trial in trials:
            if trial.experiment is None:
                values = ", ".join(f"{key}={value}" for key, value in trial.point.items())
                raise InputError(f"method {trial.label}{f' with {values}' if values else ''}: {trial.error}")
            if sweep.scheduler and not trial.experiment.eval.every:
                raise InputError("scheduler: asha judges trials as they train, so eval.every cannot be 0")
        return trials

    @property
    def seed(self) -> int:
        return int(self._sweep.experiment.get("seed") or 0)

    def trial(self, label: str, point: Point, seed: int | None = None) -> Trial:
        key = json.dumps([label, point, seed], default=repr)
        if key not in self._trials:
            self._trials[key] = trial = Trial(label, point, seed)
            try:
                prepared = self.prepare(self.experiment(label, point, seed))
                if seed is None:
                    self._check_metric(prepared)
            except InputError as error:
                trial.status, trial.error = "failed", str(error)
                return trial
            name = file_name(label) + ("" if seed is None else f"-seed{seed}")
            trial.name = f"{'trials' if seed is None else 'runs'}/{name}-{trial_key(prepared)}"
            trial.experiment, trial.stage, trial.data = (
                prepared.experiment,
                prepared.stage_key(),
                prepared.inputs["data"],
            )
        return self._trials[key]

    def experiment(self, label: str, point: Point, seed: int | None = None) -> Experiment:
        experiment = experiment_of(self._sweep, label, point)
        if seed is not None:
            return experiment.model_copy(update={"seed": seed})
        if self._sweep.metric.removeprefix("val/") not in METRICS:
            return experiment
        # The search has no use for the diagnostics that follow the rounds.
        evaluation = experiment.eval.model_copy(update={"diagnostics": tuple(experiment.eval.during_rounds)})
        return experiment.model_copy(update={"eval": evaluation})

    def prepare(self, experiment: Experiment) -> Prepared:
        return prepare(experiment, self._federation(_Data(experiment.data)))

    def _check_metric(self, prepared: Prepared) -> None:
        if "val" not in prepared.job.federation.held_out:
            raise InputError(
                "there is no validation data to choose a trial on. Set data.split.val, such as 0.1"
            )
        known = [*METRICS, *(name for d in prepared.experiment.eval.diagnostics for name in d.metrics)]
        if (name := self._sweep.metric.removeprefix("val/")) not in known:
            raise InputError(f"metric: the experiment measures no {name!r}. {suggest(name, known)}")


@dataclass(frozen=True)
class _Data:
    """Settings as a cache key."""

    settings: DataSettings

    def __hash__(self) -> int:
        return hash(json.dumps(self.settings.to_dict()))


def _build(data: _Data) -> tuple[Federation, str]:
    federation = build_federation(data.settings)
    return federation, federation.digest()

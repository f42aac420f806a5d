"""Turns a method's values into a trial, and reads what became of it."""

import glob
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

from rayfl.config.identity import Identity
from rayfl.config.reading import read_for_folder
from rayfl.config.schema import Experiment
from rayfl.config.space import Point, describe
from rayfl.config.sweep_reading import experiment_of
from rayfl.config.sweep_schema import Sweep
from rayfl.core.errors import InputError, RunError, suggest
from rayfl.data.federation import Federation
from rayfl.data.settings import DataSettings
from rayfl.evaluation.metrics import METRICS
from rayfl.runner.preparation import Prepared, build_data, prepare
from rayfl.storage.files import write_text
from rayfl.storage.folder import DamagedFolderError, RunFolder
from rayfl.storage.summary import Summary
from rayfl.storage.sweep_folder import SweepFolder, file_name
from rayfl.tune.moving import FormerPlaces
from rayfl.tune.trial import final_results, without_final_diagnostics

TrialStatus = Literal["pending", "finished", "diverged", "failed", "stopped"]
_STOPPED = "stopped"  # a file in the folder of a trial that the scheduler ended. It holds the round.


@dataclass(eq=False)
class Trial:
    """A trial of the search, or (with a `seed`) one of a study's runs of the winner."""

    label: str
    point: Point
    seed: int | None
    experiment: Experiment | None = None  # None if the values make no valid experiment
    name: str = ""  # of its folder, within the sweep's
    folder: Path | None = None
    stage: str = ""  # the name of its stage's folder
    data: str = ""  # the federation's digest
    splits: tuple[str, ...] = ()  # that it is scored on
    status: TrialStatus = "pending"
    error: str | None = None
    rounds: int = 0
    summary: Summary | None = field(default=None, repr=False)

    def __str__(self) -> str:
        if self.seed is not None:
            return f"{self.label} on seed {self.seed}"
        return f"{self.label} with {describe(self.point)}" if self.point else self.label

    @property
    def stages(self) -> str:
        """What it runs, as in `fedavg + ft`."""
        assert self.experiment
        return " + ".join(one.title for one in (self.experiment.algorithm, *self.experiment.personalize))

    @property
    def results(self) -> dict[str, float]:
        if self.status != "finished" or not (self.summary and self.experiment):
            return {}
        return final_results(self.experiment, self.summary)

    @property
    def fingerprints(self) -> tuple[str | None, str | None]:
        """Of its federated stage and of its personalizer."""
        if not self.summary:
            return None, None
        return self.summary.fingerprint, next(iter(self.summary.fingerprints.values()), None)

    def read_back(self, retry: bool = True) -> None:
        """Read the folder. An unfinished trial stays pending, and with `retry` so does a failed one."""
        assert self.folder
        folder = RunFolder(self.folder)
        try:
            self.summary = summary = folder.read_summary()
        except DamagedFolderError:
            return  # it has not begun, or else running it writes the summary again
        self.error, self.rounds = summary.error, summary.rounds
        if summary.status == "finished" or summary.status == "diverged":
            if not folder.has_damaged_results():
                self.status = summary.status
        elif (mark := self.folder / _STOPPED).exists():
            self.status = "stopped"
            with suppress(ValueError):
                self.rounds = int(mark.read_bytes())
        elif summary.status == "failed" and not retry:
            self.status = "failed"

    def end(self, stopped_at: int | None, error: str | None) -> None:
        assert self.folder
        if stopped_at is not None:
            write_text(self.folder / _STOPPED, str(stopped_at))
        self.read_back()
        if self.status == "pending":
            self.status, self.error = "failed", error or "its process died"


class Planner:
    def __init__(self, sweep: Sweep, folder: Path | None = None) -> None:
        """`folder` is the sweep's, if it may hold trials already."""
        self._sweep = sweep
        self._folder = folder
        self._places = None if folder is None else FormerPlaces(SweepFolder(folder))
        self._has_stages = folder is not None and any(SweepFolder(folder).stages.glob("*"))
        self._stored_settings = cache(_stored_settings)
        self._federation = lru_cache(maxsize=2)(_build)
        self._trials: dict[str, Trial] = {}
        self._code: dict[str, str] = {}  # the digests of the user's files, as first seen
        self.base, _ = read_for_folder(sweep.experiment, None, sweep.defaults)

    def trial(self, label: str, point: Point, seed: int | None = None) -> Trial:
        key = json.dumps([label, point, seed], default=repr)
        if key not in self._trials:
            self._trials[key] = trial = Trial(label, point, seed)
            stem = f"trials/{file_name(label)}" if seed is None else f"runs/{file_name(label)}-seed{seed}"
            try:
                prepared = self._prepare_as_stored(self.experiment(label, point, seed), stem)
                if seed is None:
                    self._check_metric(prepared)
            except InputError as error:
                trial.status, trial.error = "failed", str(error)
                return trial
            identity = prepared.identity
            trial.name = self._stored_trial(identity, stem) or f"{stem}-{identity.trial_key()}"
            trial.experiment, trial.stage = prepared.experiment, self.stage_of(identity)
            trial.data, trial.splits = (
                prepared.identity.inputs["data"],
                tuple(prepared.job.federation.held_out),
            )
        return self._trials[key]

    def experiment(self, label: str, point: Point, seed: int | None = None) -> Experiment:
        experiment = experiment_of(self._sweep, label, point)
        if seed is not None:
            return experiment.model_copy(update={"seed": seed})
        needs_diagnostics = self._sweep.metric.removeprefix("val/") not in (
            *METRICS,
            *experiment.task.metrics,
        )
        return experiment if needs_diagnostics else without_final_diagnostics(experiment)

    def prepare(self, experiment: Experiment) -> Prepared:
        data = self._federation(_Data(experiment.data, experiment.task.numeric, experiment))
        prepared = prepare(experiment, data, self._has_stages)
        for name, digest in prepared.identity.code.items():
            if self._code.setdefault(name, digest) != digest:
                raise RunError(
                    f"{name} was edited during the sweep, so its trials cannot be compared. Run the "
                    "same command: with the edit undone it goes on, and otherwise it starts afresh."
                )
        return prepared

    def stage_of(self, identity: Identity, rounds: int | None = None) -> str:
        """The name of the folder of its federated stage, or of one with other `rounds`."""
        if rounds is not None:
            identity = replace(identity, experiment=identity.experiment.model_copy(update={"rounds": rounds}))
        found = self._places and self._places.find(identity, lambda one: f"stages/{one.stage_key()}")
        return Path(found).name if found else identity.stage_key()

    def save_former_places(self) -> None:
        if self._places:
            self._places.save()

    def _stored_trial(self, identity: Identity, stem: str) -> str | None:
        return self._places.find(identity, lambda one: f"{stem}-{one.trial_key()}") if self._places else None

    def _prepare_as_stored(self, experiment: Experiment, stem: str) -> Prepared:
        """A trial that is stored under another resolution of its engine keeps that one."""
        prepared = self.prepare(experiment)
        if self._folder is None or self._stored_trial(prepared.identity, stem):
            return prepared
        for stored in self._stored_settings(self._folder / stem):
            former = prepared.identity.with_stored_engine(experiment.engine, stored)
            if self._stored_trial(former, stem):
                return self.prepare(former.experiment)
        return prepared

    def _check_metric(self, prepared: Prepared) -> None:
        require_validation_data(prepared)
        known = prepared.experiment.metrics
        if (name := self._sweep.metric.removeprefix("val/")) not in known:
            raise InputError(f"metric: the experiment measures no {name!r}. {suggest(name, known)}")


def _stored_settings(stem: Path) -> list[dict[str, Any]]:
    """Of the run folders whose names begin with `stem`, the settings of one for each engine."""
    folders = map(RunFolder, sorted(stem.parent.glob(f"{glob.escape(stem.name)}-*")))
    found = [folder.read_trained_config() for folder in folders if folder.has_trained_config()]
    return list({repr(settings.get("engine")): settings for settings in found}.values())


def require_validation_data(prepared: Prepared) -> None:
    if "val" not in prepared.job.federation.held_out:
        raise InputError("there is no validation data to choose a trial on. Set data.split.val, such as 0.1")


@dataclass(frozen=True)
class _Data:
    """Settings as a cache key."""

    settings: DataSettings
    numeric: bool
    experiment: Experiment = field(compare=False)

    def __hash__(self) -> int:
        return hash(json.dumps(self.settings.to_dict()))


def _build(data: _Data) -> tuple[Federation, str]:
    return build_data(data.experiment)

"""Turns a method's values into a trial, and reads what became of it."""

import glob
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from rayfl.config.build_record import NAMES, ROUNDS, SCORES, conflicts, own_components
from rayfl.config.identity import Identity
from rayfl.config.reading import read_for_folder
from rayfl.config.schema import Experiment
from rayfl.config.space import Point, describe
from rayfl.config.sweep_reading import experiment_of
from rayfl.config.sweep_schema import Sweep
from rayfl.core.errors import InputError, RunError, suggest
from rayfl.engine.choice import EngineVerdicts
from rayfl.launch import finds_gpu
from rayfl.runner.footprint import Footprint
from rayfl.runner.preparation import Prepared, prepare
from rayfl.storage.files import write_text
from rayfl.storage.folder import DamagedFolderError, RunFolder
from rayfl.storage.run_state import short_hash
from rayfl.storage.summary import Summary
from rayfl.storage.sweep_folder import SweepFolder, file_name
from rayfl.tune.kept_data import KeptData
from rayfl.tune.naming import FolderNames
from rayfl.tune.trial import final_results, without_final_diagnostics

TrialStatus = Literal["pending", "finished", "diverged", "failed", "stopped"]
_STOPPED = "stopped"  # a file in the folder of a trial that the scheduler ended. It holds the round.
_DURING_THE_SWEEP = (
    "during the sweep, so its trials cannot be compared. Run the same command: with the edit undone it goes "
    "on, and otherwise it starts afresh."
)


@dataclass(eq=False)
class Trial:
    """A trial of the search, or (with a `seed`) one of a study's runs of the winner."""

    label: str
    point: Point
    seed: int | None
    identity: Identity | None = field(default=None, repr=False)  # None if its values make no experiment
    name: str = ""  # of its folder, within the sweep's
    folder: Path | None = None
    stage: str = ""  # the name of its stage's folder
    splits: tuple[str, ...] = ()  # that it is scored on
    has_central: bool = False  # whether its source has a test set
    status: TrialStatus = "pending"
    error: str | None = None
    rounds: int = 0
    summary: Summary | None = field(default=None, repr=False)
    footprint: Footprint | None = field(default=None, repr=False)

    def __str__(self) -> str:
        if self.seed is not None:
            return f"{self.label} on seed {self.seed}"
        return f"{self.label} with {describe(self.point)}" if self.point else self.label

    @property
    def experiment(self) -> Experiment | None:
        return self.identity.experiment if self.identity else None

    @property
    def data(self) -> str | None:
        """A hash of the clients' rows, and of which clients count in the scores."""
        if not self.identity:
            return None
        experiment = self.identity.experiment
        sample = f" {experiment.eval.clients}" if experiment.eval.clients else ""
        if experiment.attack and experiment.attack.share:
            sample += f" faulty {experiment.attack.share}"
        return short_hash(f"{self.identity.inputs['data']} {experiment.new_clients}{sample}".encode())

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
        if retry and _can_be_brought_up_to_date(folder, summary):
            return
        if summary.status == "finished" or summary.status == "diverged":
            if not folder.has_damaged_results():
                self.status = summary.status
        elif (mark := self.folder / _STOPPED).exists():
            self.status = "stopped"
            with suppress(ValueError):
                self.rounds = int(mark.read_bytes())
        elif summary.status == "failed" and not retry:
            self.status = "failed"

    def keep_build_record(self) -> None:
        """Give one to a trial of release 1 that will not run again, so that a later change is noticed."""
        if self.status in ("diverged", "stopped") and self.summary and not self.summary.built:
            assert self.folder
            assert self.identity
            self.summary.built = self.identity.built
            RunFolder(self.folder).write_summary(self.summary)

    def end(self, stopped_at: int | None, error: str | None) -> None:
        assert self.folder
        if stopped_at is not None:
            write_text(self.folder / _STOPPED, str(stopped_at))
        self.read_back()
        if self.status == "pending":
            self.status, self.error = "failed", error or "its process died"


def forget_stops(folder: SweepFolder) -> None:
    """The trials that the scheduler ended will run again."""
    for run in folder.run_folders():
        (run.path / _STOPPED).unlink(missing_ok=True)


def _can_be_brought_up_to_date(folder: RunFolder, summary: Summary) -> bool:
    """Whether release 1 finished it. Running it again trains nothing, and adds what that did not record."""
    has_its_rounds = folder.checkpoints.last_round() == summary.rounds
    return summary.status == "finished" and not summary.built and has_its_rounds


class Planner:
    def __init__(self, sweep: Sweep, folder: Path | None = None) -> None:
        """`sweep` has a method for each cell. `folder` is the sweep's, if it may hold trials already."""
        self.sweep = sweep
        self.folder = folder
        self.names = FolderNames(folder)
        self._has_stages = folder is not None and any(SweepFolder(folder).stages.glob("*"))
        self._stored_settings = cache(_stored_settings)
        self._data = KeptData()
        self._verdicts: dict[str, EngineVerdicts] = defaultdict(EngineVerdicts)
        self._trials: dict[str, Trial] = {}
        self._code: dict[str, str] = {}  # the digests of the user's files, as first seen
        self.base, _ = read_for_folder(sweep.experiment, None, sweep.defaults)

    def trial(self, label: str, point: Point, seed: int | None = None) -> Trial:
        key = json.dumps([label, point, seed], default=repr)
        if key not in self._trials:
            self._trials[key] = trial = Trial(label, point, seed)
            name = file_name(self.sweep.cell(label).method)  # so a setting's label may change
            prefix = f"trials/{name}-" if seed is None else f"runs/{name}-seed{seed}-"
            try:
                prepared = self._prepare_as_stored(self.experiment(label, point, seed), prefix)
                if seed is None:
                    self._check_metric(prepared)
            except InputError as error:
                trial.status, trial.error = "failed", str(error)
                return trial
            trial.identity, federation = prepared.identity, prepared.job.federation
            trial.name, trial.stage = (
                self.names.trial(trial.identity, prefix),
                self.names.stage(trial.identity),
            )
            trial.splits, trial.has_central = tuple(federation.held_out), bool(len(federation.central))
            trial.footprint = Footprint.of(prepared)
        return self._trials[key]

    def experiment(self, label: str, point: Point, seed: int | None = None) -> Experiment:
        experiment = experiment_of(self.sweep, label, point)
        if seed is not None:
            data = experiment.data
            if self.sweep.repartition and not data.why_clients_are_fixed:
                data = data.model_copy(update={"redraw": seed})
            return experiment.model_copy(update={"seed": seed, "data": data})
        measured = [name for diagnostic in experiment.eval.diagnostics for name in diagnostic.metrics]
        needs_diagnostics = self.sweep.metric.removeprefix("val/") in measured
        return experiment if needs_diagnostics else without_final_diagnostics(experiment)

    @cached_property
    def _finds_gpu(self) -> bool:
        return finds_gpu(self.base.runtime)

    def prepare(self, experiment: Experiment, verdicts: EngineVerdicts | None = None) -> Prepared:
        data = self._data.of(experiment)
        prepared = prepare(experiment, data, self._has_stages, lambda _: self._finds_gpu, verdicts)
        for name, digest in prepared.identity.code.items():
            if self._code.setdefault(name, digest) != digest:
                raise RunError(f"{name} was edited {_DURING_THE_SWEEP}")
        return prepared

    def prepare_to_run(self, trial: Trial) -> Prepared:
        """It must meet the files that named its folder, or it could not be compared with earlier trials."""
        assert trial.identity
        prepared = self.prepare(trial.identity.experiment)
        if changed := _changed(trial.identity, prepared.identity):
            # What a model draws from a generator with no seed is different every time.
            changed -= _changed(prepared.identity, self.prepare(prepared.experiment).identity)
        if changed:
            raise RunError(f"{min(changed)} changed {_DURING_THE_SWEEP}")
        return prepared

    def has_finished(self, trial: Trial) -> bool:
        """In an earlier command."""
        with suppress(DamagedFolderError):
            if self.folder and self.names.is_stored(trial.name):
                return RunFolder(self.folder / trial.name).read_summary().status == "finished"
        return False

    def _prepare_as_stored(self, experiment: Experiment, prefix: str) -> Prepared:
        """A trial keeps the resolution of its engine that it, or else its stage, is stored under."""
        # Options of the user's own code may change what a network computes without changing its layers.
        own = [one.to_dict() for one in own_components((experiment.model, experiment.algorithm))]
        verdicts = self._verdicts[json.dumps(own)]
        prepared, names = self.prepare(experiment, verdicts), self.names
        if self.folder is None or names.is_stored(names.trial(prepared.identity, prefix)):
            return prepared
        for stored in self._stored_settings(self.folder, prefix):
            former = prepared.identity.with_stored_engine(experiment.engine, stored)
            if names.is_stored(names.trial(former, prefix)):
                return self.prepare(former.experiment, verdicts)
        if not names.is_stored(names.stage(prepared.identity)):
            for stored in self._stored_settings(self.folder, "stages/"):
                former = prepared.identity.with_stored_engine(experiment.engine, stored)
                if names.is_stored(names.stage(former)):
                    return self.prepare(former.experiment, verdicts)
        return prepared

    def _check_metric(self, prepared: Prepared) -> None:
        require_validation_data(prepared)
        known = prepared.experiment.metrics
        if (name := self.sweep.metric.removeprefix("val/")) not in known:
            raise InputError(f"metric: the experiment measures no {name!r}. {suggest(name, known)}")


def _changed(before: Identity, now: Identity) -> set[str]:
    inputs = (name for name, digest in now.inputs.items() if before.inputs.get(name) != digest)
    names = (f"the names of the {thing}" for thing in conflicts(before.built, now.built, NAMES))
    return {*inputs, *names, *conflicts(before.built, now.built, ROUNDS, SCORES)}


def _stored_settings(root: Path, prefix: str) -> list[dict[str, Any]]:
    """Of the run folders whose paths begin with `prefix`, the settings of one for each engine."""
    folders = map(RunFolder, sorted(root.glob(f"{glob.escape(prefix)}*")))
    found = [folder.read_trained_config() for folder in folders if folder.has_trained_config()]
    return list({repr(settings.get("engine")): settings for settings in found}.values())


def require_validation_data(prepared: Prepared) -> None:
    if "val" not in prepared.job.federation.held_out:
        raise InputError("there is no validation data to choose a trial on. Set data.split.val, such as 0.1")

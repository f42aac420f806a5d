"""What a sweep runs next: each method's search, wave by wave, and then its winner on the study's seeds."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from rayfl.config.sweep_schema import Sweep
from rayfl.storage.sweep_folder import SweepFolder
from rayfl.tune.planning import Planner, Trial
from rayfl.tune.searches import SEARCHES
from rayfl.tune.trial import TrialRun


@dataclass(frozen=True)
class EarlierSweep:
    """What the folder held before this command."""

    is_study: bool = False
    rounds: int = 0


class TrialQueue:
    """Trials that an earlier command finished are read back, and never handed out."""

    def __init__(
        self, sweep: Sweep, planner: Planner, folder: SweepFolder, is_study: bool, earlier: EarlierSweep
    ) -> None:
        self.sweep = sweep
        self.planner = planner
        self.folder = folder
        self.is_study = is_study
        self.has_runs = is_study or earlier.is_study  # `tune` starts none, but keeps a study's
        self.trials: dict[str, list[Trial]] = {label: [] for label in sweep.methods}
        self.winners: dict[str, Trial] = {}
        self.runs: dict[str, list[Trial]] = {}
        self.on_end: Callable[[Trial], None] = lambda trial: None
        self._earlier = earlier
        self._plans = {label: self._plan(label) for label in sweep.methods}
        self._waves: dict[str, list[Trial]] = {label: [] for label in sweep.methods}
        self._running: list[Trial] = []
        self._advance()

    @property
    def is_done(self) -> bool:
        return not self._waves

    @property
    def progress(self) -> tuple[int, int]:
        """How many trials and runs have ended, and how many there will be, as far as can be told."""
        ended = expected = 0
        for label, trials in self.trials.items():
            known = trials + (self.runs.get(label, []) if self.is_study else [])
            ended += sum(trial.status != "pending" for trial in known)
            if self.is_searching(label):
                planned = self.sweep.trials_of(label) if self.sweep.search == "optuna" else len(trials)
                expected += planned + (len(self.sweep.seeds) if self.is_study else 0)
            else:
                expected += len(known)
        return ended, expected

    def is_searching(self, label: str) -> bool:
        return label in self._waves and label not in self.runs

    def run_of(self, trial: Trial) -> TrialRun:
        assert trial.experiment
        assert trial.folder
        prepared, names, shorter = self.planner.prepare_to_run(trial), self.planner.names, None
        if 0 < self._earlier.rounds < trial.experiment.rounds:
            shorter = self.folder.path / names.stage(prepared.identity, self._earlier.rounds)
        names.save_former_places()
        return TrialRun(prepared, trial.folder, self.folder.path / trial.stage, shorter)

    def score(self, trial: Trial) -> float | None:
        return trial.results.get(self.sweep.metric)

    def take(self) -> Trial | None:
        """A trial that can start now; if possible, one that need not wait for another's federated stage."""
        taken = {trial.folder for trial in self._running}
        ready = [trial for trial in self._pending() if trial.folder not in taken]
        if not ready:
            return None
        busy = {trial.stage for trial in self._running}
        trial = min(ready, key=lambda trial: trial.stage in busy)
        self._running.append(trial)
        return trial

    def end(self, trial: Trial, stopped_at: int | None = None, error: str | None = None) -> None:
        self._running.remove(trial)
        trial.end(stopped_at, error)
        for twin in self._pending():
            if twin.folder == trial.folder:  # the method is the same in two settings
                twin.read_back()
        self._advance()
        self.on_end(trial)

    def _pending(self) -> list[Trial]:
        return [trial for wave in self._waves.values() for trial in wave if trial.status == "pending"]

    def _advance(self) -> None:
        for label in list(self._waves):
            while label in self._waves and all(trial.status != "pending" for trial in self._waves[label]):
                if (wave := next(self._plans[label], None)) is None:
                    del self._waves[label]
                else:
                    self._waves[label] = wave

    def _plan(self, label: str) -> Iterator[list[Trial]]:
        sweep, space, trials = self.sweep, self.sweep.space_of(label), self.trials[label]
        if space or not self.is_study:
            yield from self._search(label)
        else:  # a study has nothing to search for, but keeps the trial that `tune` made
            kept = self._read_back(self.planner.trial(label, {}), retry=False)
            if kept.summary and kept.status != "pending":
                trials.append(kept)
        if scores := {trial: score for trial in trials if (score := self._signed_score(trial)) is not None}:
            self.winners[label] = max(scores, key=scores.__getitem__)  # the first of equals
        if self.has_runs and (scores or not space):
            point = self.winners[label].point if scores else {}
            self.runs[label] = [
                self._read_back(self.planner.trial(label, point, seed), retry=self.is_study)
                for seed in sweep.seeds
            ]
            if self.is_study:
                yield self.runs[label]

    def _search(self, label: str) -> Iterator[list[Trial]]:
        sweep = self.sweep
        search = SEARCHES[sweep.search](sweep.space_of(label), sweep.trials_of(label), self.planner.base.seed)
        with suppress(StopIteration):
            points = next(search)
            while True:
                wave = [self._read_back(self.planner.trial(label, point)) for point in points]
                self.trials[label] += wave
                yield wave
                points = search.send([self._signed_score(trial) for trial in wave])

    def _read_back(self, trial: Trial, retry: bool = True) -> Trial:
        if trial.experiment:
            trial.folder = self.folder.path / trial.name
            trial.read_back(retry)
            trial.keep_build_record()
        return trial

    def _signed_score(self, trial: Trial) -> float | None:
        """The score, with a sign that makes higher better."""
        score = self.score(trial)
        return score if score is None or self.sweep.mode == "max" else -score

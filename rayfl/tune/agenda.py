"""What a sweep runs next: each method's search, wave by wave, and then its winner on the study's seeds."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from rayfl.experiment.sweep_folder import SweepFolder
from rayfl.tune.planning import Planner, Trial
from rayfl.tune.schema import Sweep
from rayfl.tune.searches import SEARCHES
from rayfl.tune.space import Point
from rayfl.tune.trial import Work


class Agenda:
    """Trials that an earlier command finished are read back, and never handed out."""

    def __init__(self, sweep: Sweep, planner: Planner, folder: SweepFolder, is_study: bool) -> None:
        self.sweep, self.planner, self.folder = sweep, planner, folder
        self.trials: dict[str, list[Trial]] = {label: [] for label in sweep.methods}
        self.winners: dict[str, Trial] = {}
        self.runs: dict[str, list[Trial]] = {}
        self.on_end: Callable[[Trial], None] = lambda trial: None
        self._is_study = is_study
        self._plans = {label: self._plan(label) for label in sweep.methods}
        self._waves: dict[str, list[Trial]] = {label: [] for label in sweep.methods}
        self._running: list[Trial] = []
        self._advance()

    @property
    def is_done(self) -> bool:
        return not self._waves

    @property
    def settled(self) -> int:
        return sum(
            t.status != "pending" for part in (self.trials, self.runs) for ts in part.values() for t in ts
        )

    @property
    def expected(self) -> int:
        """How many trials and runs there will be in all, as far as can be told."""
        total = 0
        for label, trials in self.trials.items():
            if self.is_searching(label):
                planned = self.sweep.trials_of(label) if self.sweep.search == "optuna" else len(trials)
                total += planned + self._is_study * len(self.sweep.seeds)
            else:
                total += len(trials) + len(self.runs.get(label, ()))
        return total

    def is_searching(self, label: str) -> bool:
        return label in self._waves and label not in self.runs

    def work(self, trial: Trial) -> Work:
        assert trial.experiment
        assert trial.folder
        return Work(self.planner.prepare(trial.experiment), trial.folder, self.folder.stages)

    def score(self, trial: Trial) -> float | None:
        return trial.results.get(self.sweep.metric)

    def take(self) -> Trial | None:
        """A trial that can start now; if possible, one that need not wait for another's federated stage."""
        ready = [
            t
            for wave in self._waves.values()
            for t in wave
            if t.status == "pending" and t not in self._running
        ]
        if not ready:
            return None
        busy = {trial.stage for trial in self._running}
        self._running.append(trial := min(ready, key=lambda trial: trial.stage in busy))
        return trial

    def end(self, trial: Trial, stopped: bool = False, error: str | None = None) -> None:
        self._running.remove(trial)
        trial.end(stopped, error)
        self._advance()
        self.on_end(trial)

    def _advance(self) -> None:
        for label in list(self._waves):
            while label in self._waves and all(trial.status != "pending" for trial in self._waves[label]):
                if (wave := next(self._plans[label], None)) is None:
                    del self._waves[label]
                    continue
                for trial in wave:
                    if trial.experiment:
                        trial.folder = self.folder.path / trial.name
                        trial.read_back()
                self._waves[label] = wave

    def _plan(self, label: str) -> Iterator[list[Trial]]:
        sweep, space = self.sweep, self.sweep.space_of(label)
        point: Point = {}
        if space or not self._is_study:
            search = SEARCHES[sweep.search](space, sweep.trials_of(label), self.planner.seed)
            with suppress(StopIteration):
                points = next(search)
                while True:
                    wave = [self.planner.trial(label, point) for point in points]
                    self.trials[label] += wave
                    yield wave
                    points = search.send([self._merit(trial) for trial in wave])
            merits = {
                trial: merit for trial in self.trials[label] if (merit := self._merit(trial)) is not None
            }
            if not merits:
                return
            self.winners[label] = max(merits, key=merits.__getitem__)  # the first of equals
            point = self.winners[label].point
        if self._is_study:
            self.runs[label] = [self.planner.trial(label, point, seed) for seed in sweep.seeds]
            yield self.runs[label]

    def _merit(self, trial: Trial) -> float | None:
        score = self.score(trial)
        return score if score is None or self.sweep.mode == "max" else -score

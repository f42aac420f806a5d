"""Rehearses each method of a sweep, so that one which cannot work is refused before any trial starts."""

from collections.abc import Iterator
from itertools import islice

from rayfl.config.sweep_reading import experiment_of
from rayfl.config.sweep_schema import Sweep
from rayfl.core.errors import InputError, RunError
from rayfl.core.notices import Caution
from rayfl.runner.rehearsal import rehearse
from rayfl.tune.cautions import attributed
from rayfl.tune.planning import Planner, Trial

_MOST_ATTEMPTS = 10  # for one method


def rehearse_methods(sweep: Sweep, planner: Planner, trials: list[Trial], is_study: bool) -> list[str]:
    """The cautions that are known before the first trial."""
    seed, cautions = sweep.seeds[0] if is_study else None, {}
    for label in sweep.methods:
        own = [trial for trial in trials if trial.label == label]
        if not _has_worked(planner, own[0], is_study):
            cautions[label] = [text for text in _rehearse(planner, own, seed) if isinstance(text, Caution)]
    return attributed(cautions, len(sweep.methods))


def _has_worked(planner: Planner, first: Trial, is_study: bool) -> bool:
    """A search leaves out the diagnostics that a study's runs take, so it shows nothing about those."""
    if not planner.has_finished(first):
        return False
    assert first.experiment
    complete = experiment_of(planner.sweep, first.label, first.point)
    return not is_study or complete.eval == first.experiment.eval or planner.names.is_stored("runs")


def _rehearse(planner: Planner, trials: list[Trial], seed: int | None) -> list[str]:
    """A method of which only some trials fail can still have a winner."""
    failures: list[InputError | RunError] = []
    for trial in islice(_with_new_values(trials), _MOST_ATTEMPTS):
        try:
            return rehearse(planner.prepare(planner.experiment(trial.label, trial.point, seed))).notices
        except (InputError, RunError) as error:
            failures.append(error)
    kind = InputError if isinstance(failures[0], InputError) else RunError
    raise kind(f"method {trials[0].label}: {failures[0]}") from failures[0]


def _with_new_values(trials: list[Trial]) -> Iterator[Trial]:
    """The first trial, and each that tries a new value. New names and whole numbers come before new rates."""
    seen: set[tuple[str, str]] = set()
    later = []
    for trial in trials:
        new = {key: value for key, value in trial.point.items() if (key, repr(value)) not in seen}
        seen.update((key, repr(value)) for key, value in new.items())
        if trial is trials[0] or not all(isinstance(value, float) for value in new.values()):
            yield trial
        elif new:
            later.append(trial)
    yield from later

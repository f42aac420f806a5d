"""What would make a sweep's findings misleading."""

from collections.abc import Iterator
from pathlib import Path

from rayfl.config.defaults import changed_defaults, describe_kept, with_kept_defaults
from rayfl.config.overrides import dotted
from rayfl.config.sweep_reading import trial_experiment
from rayfl.config.sweep_schema import Sweep
from rayfl.evaluation.metrics import OWN_METRICS
from rayfl.tune.planning import Trial
from rayfl.tune.trial_queue import TrialQueue


def cautions(queue: TrialQueue) -> list[str]:
    sweep, base = queue.sweep, queue.planner.base
    found = [f"{label}: {text}" for label in sweep.methods for text in _of_search(queue, label)]
    found += [text for label in sweep.methods for text in _of_inheritance(queue, label)]
    runs = [run for runs in queue.runs.values() for run in runs]
    trials = [trial for trials in queue.trials.values() for trial in trials]
    if runs and any(trial.point for trial in trials) and base.seed in sweep.seeds:
        found.append(f"Seed {base.seed} is also the one that the search used, so it is not a fresh seed.")
    if len({trial.data for trial in (*trials, *runs) if trial.data}) > 1:
        found.append("Data keys are set or searched, so not all scores were taken on the same data.")
    if sweep.scheduler and any(trial.experiment and trial.experiment.personalize for trial in trials):
        found.append("ASHA stops no trial that has a personalizer, since its score is known only at the end.")
    curves = [*OWN_METRICS, *(name for diagnostic in base.eval.curves for name in diagnostic.metrics)]
    if sweep.scheduler and sweep.metric.removeprefix("val/") not in curves:
        found.append(f"ASHA stopped no trial, since {sweep.metric} is measured only at the end.")
    found += [text for one in (*queue.winners.values(), *runs) if one.summary for text in one.summary.notices]
    return list(dict.fromkeys([*found, *_of_defaults(sweep, [*trials, *runs])]))


def _of_inheritance(queue: TrialQueue, label: str) -> Iterator[str]:
    """A baseline that sets only its algorithm still gets the experiment's personalizer."""
    chosen = {*dotted(queue.sweep.methods[label].set), *queue.sweep.space_of(label)}
    if "algorithm" in chosen and "personalize" not in chosen and len(queue.planner.base.personalize) == 1:
        title = queue.planner.base.personalize[0].title
        if title.casefold() not in label.casefold():
            yield (
                f"{label}: its scores are after the experiment's personalizer, {title}. "
                "For the algorithm alone, also set personalize: null."
            )


def _of_defaults(sweep: Sweep, trials: list[Trial]) -> Iterator[str]:
    """Where the folder keeps a default that has changed since."""
    if sweep.defaults is None or sweep.defaults == changed_defaults():
        return
    for trial in trials:
        if trial.experiment:
            today = trial_experiment(
                sweep.experiment, sweep.methods[trial.label].set | trial.point, Path.cwd()
            )
            yield from describe_kept(with_kept_defaults(today, sweep.defaults)[1])


def _of_search(queue: TrialQueue, label: str) -> Iterator[str]:
    trials, winner = queue.trials[label], queue.winners.get(label)
    for key, values in queue.sweep.space_of(label).items():
        if _had_no_effect(key, [trial for trial in trials if trial.status == "finished"]):
            yield f"{key} had no effect. Trials that differ only in it gave the same models, to the bit."
        elif winner and (edge := values.edge(winner.point[key])):
            yield f"the best {key}, {winner.point[key]}, is at the {edge} edge of its range."
    for status in ("diverged", "failed"):
        if ended_so := [trial for trial in trials if trial.status == status]:
            cause = (ended_so[0].error or "").rpartition("\n")[2]  # of a traceback, the error itself
            yield f"{len(ended_so)} of {len(trials)} trials {status}. The first: {cause}"


def _had_no_effect(key: str, trials: list[Trial]) -> bool:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(repr(trial.point | {key: None}), []).append(trial)
    return len(groups) < len(trials) and all(
        t.fingerprints == g[0].fingerprints for g in groups.values() for t in g
    )

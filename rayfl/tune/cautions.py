"""What would make a sweep's findings misleading."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rayfl.config.defaults import changed_defaults, describe_kept, with_kept_defaults
from rayfl.config.objectives import default_mode
from rayfl.config.overrides import dotted
from rayfl.config.sweep_schema import Cell, Sweep
from rayfl.config.trial_experiments import trial_experiment
from rayfl.core.errors import suggest
from rayfl.core.notices import Caution, prefixed
from rayfl.storage.sweep_folder import DIFFERENT_DATA
from rayfl.tune.planning import Trial
from rayfl.tune.trial_queue import TrialQueue


def notices(queue: TrialQueue) -> list[str]:
    """Each of them that bears on the table's scores is a `Caution`."""
    sweep, base = queue.sweep, queue.planner.base
    found = _by_method(sweep, {label: _of_search(queue, label) for label in sweep.methods})
    found += [text for label in sweep.methods for text in _of_inheritance(queue, label)]
    runs = [run for runs in queue.runs.values() for run in runs]
    trials = [trial for trials in queue.trials.values() for trial in trials]
    if runs and any(trial.point for trial in trials) and base.seed in sweep.seeds:
        text = f"Seed {base.seed} is also the one that the search used, so it is not a fresh seed."
        found.append(Caution(text))
    if _have_different_data(sweep, [*trials, *runs]):
        found.append(Caution(DIFFERENT_DATA))
    found += [*_of_settings(sweep), *_of_logged_columns(sweep, runs)]
    if sweep.mode == "max" and default_mode(sweep.metric) == "min" and any(trial.point for trial in trials):
        found.append(Caution(f"mode is max, so each winner is the trial with the highest {sweep.metric}."))
    if sweep.scheduler:
        found += _of_scheduler(queue, trials)
    found += attributed({label: _of_runs(queue, label) for label in sweep.methods}, len(sweep.methods))
    return list(dict.fromkeys([*found, *_of_defaults(sweep, [*trials, *runs])]))


def attributed(by_label: Mapping[str, Sequence[str]], methods: int) -> list[str]:
    """Each notice once. A caution begins with the methods that it is about, unless it is about all."""
    labels: dict[str, list[str]] = {}
    for label, texts in by_label.items():
        for text in dict.fromkeys(texts):
            labels.setdefault(text, []).append(label)
    return [
        prefixed(f"{', '.join(some)}: ", text) if _needs_labels(text, some, methods) else text
        for text, some in labels.items()
    ]


def _by_method(sweep: Sweep, by_label: Mapping[str, Iterable[str]]) -> list[str]:
    """Each notice begins with its methods, and with the settings in which it holds."""
    if not sweep.settings:
        return [prefixed(f"{label}: ", text) for label, texts in by_label.items() for text in texts]
    settings: dict[tuple[str, str], list[str]] = {}
    for label, texts in by_label.items():
        cell = sweep.cell(label)
        for text in texts:
            settings.setdefault((cell.method, text), []).append(cell.setting or "")
    methods: dict[tuple[str, str], list[str]] = {}
    for (method, text), own in settings.items():
        where = "every setting" if len(own) == len(sweep.settings) > 1 else ", ".join(own)
        methods.setdefault((where, text), []).append(method)
    return [prefixed(f"{Cell(', '.join(own), where)}: ", text) for (where, text), own in methods.items()]


def _needs_labels(text: str, labels: list[str], methods: int) -> bool:
    begins_with_them = text.startswith(f"{', '.join(labels)}: ")
    return isinstance(text, Caution) and len(labels) < methods and not begins_with_them


def _of_runs(queue: TrialQueue, label: str) -> list[str]:
    runs = [queue.winners.get(label), *queue.runs.get(label, ())]
    return [text for run in runs if run and run.summary for text in run.summary.marked_notices()]


def _have_different_data(sweep: Sweep, trials: list[Trial]) -> bool:
    """Apart from what the settings and `repartition` are there to change."""
    data: dict[object, set[str | None]] = {}
    for trial in trials:
        if trial.experiment:
            data.setdefault((sweep.cell(trial.label).setting, trial.experiment.data.redraw), set()).add(
                trial.data
            )
    return any(len(own) > 1 for own in data.values())


def _of_settings(sweep: Sweep) -> Iterator[str]:
    for cell in map(sweep.cell, sweep.methods):
        for key in cell.lacking:
            yield f"{cell.method} has no {key}, so that key of the settings does not change it."


def _of_logged_columns(sweep: Sweep, runs: list[Trial]) -> Iterator[str]:
    logged = {name for run in runs for name in run.results if name.startswith("log/")}
    for column in sweep.columns if runs else ():
        if column.startswith("log/") and column not in logged:
            yield Caution(
                f"columns: no method has logged {column.removeprefix('log/')!r}. {suggest(column, logged)}"
            )


def _of_scheduler(queue: TrialQueue, trials: list[Trial]) -> Iterator[str]:
    metric, base = queue.sweep.metric, queue.planner.base
    if any(trial.experiment and trial.experiment.personalize for trial in trials):
        yield "ASHA stops no trial that has a personalizer, since its score is known only at the end."
    if metric.removeprefix("val/") not in base.round_metrics:
        yield f"ASHA stopped no trial, since {metric} is measured only at the end."


def _of_inheritance(queue: TrialQueue, label: str) -> Iterator[str]:
    """A baseline that sets only its algorithm still gets the experiment's personalizer."""
    chosen = {*dotted(queue.sweep.methods[label].set), *queue.sweep.space_of(label)}
    if "algorithm" in chosen and "personalize" not in chosen and len(queue.planner.base.personalize) == 1:
        title = queue.planner.base.personalize[0].title
        if title.casefold() not in label.casefold():
            yield Caution(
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
            yield from describe_kept(with_kept_defaults(today, sweep.defaults)[1], today.new_clients)


def _of_search(queue: TrialQueue, label: str) -> Iterator[str]:
    trials, winner = queue.trials[label], queue.winners.get(label)
    if _have_different_data(queue.sweep, trials):
        yield Caution("its trials were scored on different data, so its search chose the easiest data too.")
    for key, values in queue.sweep.space_of(label).items():
        if _had_no_effect(key, [trial for trial in trials if trial.status == "finished"]):
            yield f"{key} had no effect. Trials that differ only in it gave the same models, to the bit."
        elif winner and (edge := values.edge(winner.point[key])):
            yield f"the best {key}, {winner.point[key]}, is at the {edge} edge of its range."
    runs = queue.runs.get(label, ())
    if runs and all(
        run.experiment and run.results.get("training/best_round") == run.experiment.rounds for run in runs
    ):
        yield "the last round was the best on every seed, so more rounds may score better."
    for status in ("diverged", "failed"):
        if ended_so := [trial for trial in trials if trial.status == status]:
            cause = (ended_so[0].error or "").rpartition("\n")[2]  # of a traceback, the error itself
            yield f"{len(ended_so)} of {len(trials)} trials {status}. The first: {cause}"


def _had_no_effect(key: str, trials: list[Trial]) -> bool:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(repr(trial.point | {key: None}), []).append(trial)
    return len(groups) < len(trials) and all(len(set(map(_outcome, own))) == 1 for own in groups.values())


def _outcome(trial: Trial) -> str:
    """The scores count too, since an option may change how the same weights predict."""
    scores = {name: value for name, value in trial.results.items() if name.startswith("val/")}
    return repr((trial.fingerprints, scores))

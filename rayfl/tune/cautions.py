"""What would make a sweep's findings misleading."""

from rayfl.core.errors import InputError, suggest
from rayfl.evaluation.metrics import CROSS_METRICS, METRICS
from rayfl.experiment.recording import TRAINING_MEASURES
from rayfl.tune.agenda import Agenda
from rayfl.tune.planning import Trial
from rayfl.tune.reading import experiment_of
from rayfl.tune.schema import Sweep


def check_columns(sweep: Sweep, trials: list[Trial]) -> None:
    known = {f"training/{name}" for name in TRAINING_MEASURES}
    for trial in trials:
        experiment = experiment_of(sweep, trial.label, trial.point)
        names = [
            *METRICS,
            *(name for diagnostic in experiment.eval.diagnostics for name in diagnostic.metrics),
        ]
        splits = ("val", "test", "new/val", "new/test") if experiment.new_clients else ("val", "test")
        known |= {f"{split}/{name}" for split in splits for name in names}
    for column in sweep.columns:
        if column not in known:
            raise InputError(f"columns: the experiment measures no {column!r}. {suggest(column, known)}")


def cautions(agenda: Agenda) -> list[str]:
    sweep, found = agenda.sweep, []
    for label, winner in agenda.winners.items():
        for key, values in sweep.space_of(label).items():
            if edge := values.edge(winner.point[key]):
                found.append(
                    f"{label}: the best {key}, {winner.point[key]}, is at the {edge} edge of its range."
                )
        statuses = [trial.status for trial in agenda.trials[label]]
        found += [
            f"{label}: {statuses.count(status)} of {len(statuses)} trials {status}."
            for status in ("diverged", "failed")
            if status in statuses
        ]
    runs = [run for runs in agenda.runs.values() for run in runs]
    if runs and agenda.winners and agenda.planner.seed in sweep.seeds:
        found.append(
            f"Seed {agenda.planner.seed} is also the one that the search used, so it is not a fresh seed."
        )
    if len({run.data for run in runs if run.data}) > 1:
        found.append("The methods set data keys, so they were not all scored on the same data.")
    if sweep.scheduler and any(t.experiment and t.experiment.personalize for t in agenda.winners.values()):
        found.append("ASHA stops no trial that has a personalizer, since its score is known only at the end.")
    if sweep.scheduler and sweep.metric.removeprefix("val/") in CROSS_METRICS:
        found.append(f"ASHA stopped no trial, since {sweep.metric} is measured only at the end.")
    return found

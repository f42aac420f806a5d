"""`rayfl.sweep` and `rayfl.study`."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rayfl.core.errors import InputError, RunError, failures_as_run_errors
from rayfl.experiment.reading import read_experiment
from rayfl.experiment.resuming import differences, settings_changes
from rayfl.experiment.schema import Experiment
from rayfl.experiment.summary import versions
from rayfl.experiment.sweep_folder import SweepFolder, SweepResult, SweepSummary, load_sweep
from rayfl.report.page import write_report
from rayfl.report.study_table import write_study_tables
from rayfl.runner.backends import LocalBackend
from rayfl.runner.run import new_folder
from rayfl.tune.agenda import Agenda
from rayfl.tune.cautions import cautions, check_columns
from rayfl.tune.display import SweepDisplay
from rayfl.tune.planning import Planner, Trial
from rayfl.tune.reading import read_sweep
from rayfl.tune.records import write_results, write_trials
from rayfl.tune.schema import Sweep, SweepLike

Out = str | os.PathLike[str] | None
# These decide which trials a method gets, so a folder holds one value of each.
_FIXED_KEYS = ("metric", "mode", "search", "scheduler", "space", "trials")


def sweep(
    sweep: SweepLike, out: Out = None, *, overrides: Mapping[str, Any] | None = None, quiet: bool = False
) -> SweepResult:
    """Search each method's settings on validation data, as `rayfl tune` does.

    The arguments and errors are those of `rayfl.run`, for a sweep file or a dict of its keys. A trial that
    fails or diverges is recorded, and never chosen; `RunError` means that some method has no winner.
    """
    return _carry_out(sweep, out, overrides, SweepDisplay(quiet), is_study=False)


def study(
    sweep: SweepLike, out: Out = None, *, overrides: Mapping[str, Any] | None = None, quiet: bool = False
) -> SweepResult:
    """As `rayfl.sweep`; then each method's winner runs on every seed, and the table is written.

    `RunError` comes after the table, if any of those runs failed or diverged.
    """
    return _carry_out(sweep, out, overrides, SweepDisplay(quiet), is_study=True)


def _carry_out(
    given: SweepLike, out: Out, overrides: Mapping[str, Any] | None, display: SweepDisplay, is_study: bool
) -> SweepResult:
    with failures_as_run_errors():
        sweep = read_sweep(given, overrides)
        experiment, planner = read_experiment(sweep.experiment), Planner(sweep)
        if out is not None:
            _check_folder(SweepFolder(Path(out).expanduser()), sweep, experiment)
        check_columns(sweep, planner.check(is_study))
    stem = "sweep" if isinstance(given, Mapping) else Path(given).stem
    summary = SweepSummary(kind="study" if is_study else "sweep", versions=versions())

    with _runner(sweep, experiment) as (place, run):
        folder = SweepFolder(new_folder(stem) if out is None else Path(out).expanduser())
        with folder.locked():
            folder.write_summary(summary)
            folder.write_config(sweep.to_dict())
            agenda = Agenda(sweep, planner, folder, is_study)

            def save(trial: Trial | None = None) -> None:
                write_trials(folder, agenda)
                if is_study:
                    write_results(folder, agenda)
                summary.best = {label: winner.point for label, winner in agenda.winners.items()}
                folder.write_summary(summary)
                display.update(agenda, trial)

            agenda.on_end = save
            try:
                with display.following(agenda, place, folder), failures_as_run_errors():
                    save()
                    if not agenda.is_done:
                        run(agenda)
            except BaseException as error:
                summary.status = "failed" if isinstance(error, Exception) else "interrupted"
                error.add_note(
                    f"Finished trials are saved. To resume, add --out {shlex.quote(str(folder.path))}"
                )
                with suppress(OSError):
                    folder.write_summary(summary)
                raise
            summary.status, summary.notices = "finished", cautions(agenda)
            folder.write_summary(summary)
            result = load_sweep(folder.path)
            if is_study:
                write_study_tables(result)
            write_report(result)
    display.conclude_sweep(result)
    _raise_for_failures(agenda)
    return result


@contextmanager
def _runner(sweep: Sweep, experiment: Experiment) -> Iterator[tuple[str, Callable[[Agenda], None]]]:
    if experiment.runtime.backend == "local":
        if sweep.scheduler:
            raise InputError("scheduler: asha runs on Ray Tune, so runtime.backend must be ray")
        yield "this process, a trial at a time", _run_here
        return
    from rayfl.tune.tuner import cluster_for, run_on_tune  # the local backend must work without Ray

    with cluster_for(experiment) as (plan, room):
        at_once = min(sweep.concurrency or room, room)
        each = str(plan) if plan.actors > 1 else str(plan).partition("with ")[2]
        yield (
            f"Ray Tune: {at_once} at a time, each on {each}",
            partial(run_on_tune, plan=plan, concurrency=at_once),
        )


def _run_here(agenda: Agenda) -> None:
    while trial := agenda.take():
        with suppress(InputError, RunError):  # it is in the trial's folder
            for _ in agenda.work(trial).run(LocalBackend()):
                pass
        agenda.end(trial)


def _check_folder(folder: SweepFolder, sweep: Sweep, experiment: Experiment) -> None:
    if folder.is_unused():
        return
    folder.read_summary()
    if not folder.config.exists():
        return  # it died while creating the folder
    stored, asked = folder.read_config(), sweep.to_dict()
    changes = [line for key in _FIXED_KEYS for line in differences(stored.get(key), asked[key], key)]
    changes += settings_changes(read_experiment(stored["experiment"]).to_dict(), experiment)
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(f"{folder.path} holds a different sweep:{listed}\nChoose another --out.")


def _raise_for_failures(agenda: Agenda) -> None:
    for label, trials in agenda.trials.items():
        if trials and label not in agenda.winners:
            raise RunError(f"no trial of {label} finished. The first {trials[0].status}: {trials[0].error}")
        for run in agenda.runs.get(label, ()):
            if run.status != "finished":
                raise RunError(f"{label} {run.status} on seed {run.seed}, as the table shows: {run.error}")

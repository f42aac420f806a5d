"""`rayfl.sweep` and `rayfl.study`."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rayfl.config.defaults import changed_defaults
from rayfl.config.reading import read_for_folder
from rayfl.config.schema import Runtime
from rayfl.config.sweep_reading import read_sweep
from rayfl.config.sweep_schema import Sweep, SweepLike, TableOptions
from rayfl.config.sweep_settings import with_a_method_for_each_cell
from rayfl.core.errors import InputError, RunError, failures_as_run_errors
from rayfl.core.notices import announcements_to
from rayfl.launch import new_folder, update_report
from rayfl.report.table_files import write_study_tables
from rayfl.runner.backends import LocalBackend
from rayfl.runner.callbacks import Callbacks, load_callbacks
from rayfl.runner.result import load
from rayfl.runner.sweep_result import SweepResult, load_sweep
from rayfl.storage.files import DiskFullError, DiskTooSmallError
from rayfl.storage.summary import versions
from rayfl.storage.sweep_folder import SweepFolder, SweepSummary
from rayfl.tune.cautions import notices
from rayfl.tune.display import SweepDisplay
from rayfl.tune.moving import with_paths_of
from rayfl.tune.planning import Planner, Trial, forget_stops
from rayfl.tune.records import winning_values, write_results, write_trials
from rayfl.tune.rehearsing import rehearse_methods
from rayfl.tune.trial_queue import EarlierSweep, TrialQueue
from rayfl.tune.validation import check_folder, check_trials, corrects_mode

Out = str | os.PathLike[str] | None


def sweep(
    sweep: SweepLike, out: Out = None, *, overrides: Mapping[str, Any] | None = None, quiet: bool = False
) -> SweepResult:
    """Search each method's settings on validation data, as `rayfl tune` does.

    The arguments and errors are those of `rayfl.run`, for a sweep file or a dict of its keys. A trial that
    fails or diverges is recorded, and never chosen; `RunError` means that some method has no winner.
    """
    return _run_sweep(sweep, out, overrides, SweepDisplay(quiet), is_study=False)


def study(
    sweep: SweepLike, out: Out = None, *, overrides: Mapping[str, Any] | None = None, quiet: bool = False
) -> SweepResult:
    """As `rayfl.sweep`; then each method's winner runs on every seed, and the table is written.

    `RunError` comes after the table, if any of those runs failed or diverged.
    """
    return _run_sweep(sweep, out, overrides, SweepDisplay(quiet), is_study=True)


def _run_sweep(
    given: SweepLike, out: Out, overrides: Mapping[str, Any] | None, display: SweepDisplay, is_study: bool
) -> SweepResult:
    with failures_as_run_errors(), announcements_to(display.notice):
        path = None if out is None else Path(out).expanduser()
        recorded = None if path is None else SweepFolder(path).recorded_defaults()
        sweep = read_sweep(given, overrides, recorded)
        cells = with_a_method_for_each_cell(sweep)
        planner = Planner(cells, path)
        load_callbacks(planner.base.runtime.callbacks)  # a wrong name is refused before any trial
        if path is not None:  # before the lock, which would be a new file in a stranger's folder
            check_folder(SweepFolder(path), sweep, planner.base)
        trials = check_trials(cells, planner, is_study)
        early_cautions = rehearse_methods(cells, planner, trials, is_study)
    stem = "sweep" if isinstance(given, Mapping) else Path(given).stem

    with _runner(sweep, planner.base.runtime, trials) as (place, run):
        folder = SweepFolder(path or new_folder(stem))
        with folder.locked():
            check_folder(folder, sweep, planner.base)  # another command may have taken it since
            sweep, earlier = _continued(folder, sweep, is_study)
            with failures_as_run_errors():
                planner.sweep = with_a_method_for_each_cell(sweep)
                queue, config = TrialQueue(planner.sweep, planner, folder, is_study, earlier), sweep.to_dict()
            summary = SweepSummary(kind="study" if queue.has_runs else "sweep", versions=versions())
            summary.changed_defaults = changed_defaults() if recorded is None else recorded
            folder.write_summary(summary)
            folder.write_config(config)

            def save(trial: Trial | None = None) -> None:
                write_trials(folder, queue)
                if queue.has_runs:
                    write_results(folder, queue)
                summary.best = winning_values(queue)
                folder.write_summary(summary)
                display.update(queue, trial)
                if trial and trial.folder and trial.summary and planner.base.runtime.callbacks:
                    callbacks = load_callbacks(planner.base.runtime.callbacks)
                    Callbacks(callbacks, display.warn).replay(load(trial.folder))

            queue.on_end = save
            try:
                with display.following(queue, place, early_cautions), failures_as_run_errors():
                    save()
                    if not queue.is_done:
                        run(queue)
            except BaseException as error:
                summary.status = "failed" if isinstance(error, Exception) else "interrupted"
                error.add_note(
                    f"Finished trials are saved. To resume, add --out {shlex.quote(str(folder.path))}"
                )
                with suppress(OSError):
                    folder.write_summary(summary)
                raise
            summary.status = "finished"
            summary.set_notices(notices(queue))
            folder.write_summary(summary)
            result = load_sweep(folder.path)
            if queue.has_runs:
                write_study_tables(result)
            display.conclude_sweep(result)
            update_report(result, planner.base.report)
    display.report_line(result.path)
    _raise_for_failures(queue)
    return result


def _continued(folder: SweepFolder, sweep: Sweep, is_study: bool) -> tuple[Sweep, EarlierSweep]:
    """`tune` leaves a study's own keys as they are, so that its runs and its table stay."""
    if not folder.config.exists():
        return sweep, EarlierSweep()
    stored = with_paths_of(folder.read_config(), sweep.to_dict())
    before, _ = read_for_folder(stored["experiment"], None, sweep.defaults)
    if corrects_mode(stored, sweep):
        forget_stops(folder)
    earlier = EarlierSweep(folder.read_summary_to_resume().kind == "study", before.rounds)
    if earlier.is_study and not is_study:
        baseline = stored["baseline"] if stored["baseline"] in sweep.methods else None
        kept = {"seeds": tuple(stored["seeds"]), "columns": tuple(stored["columns"]), "baseline": baseline}
        table, labels = stored.get("table", {}), {*sweep.methods, *sweep.settings, *stored["columns"]}
        latex = {label: text for label, text in table.get("latex", {}).items() if label in labels}
        kept |= {
            "repartition": stored.get("repartition", False),
            "table": TableOptions(**table | {"latex": latex}),
        }
        sweep = sweep.model_copy(update=kept)
    return sweep, earlier


@contextmanager
def _runner(
    sweep: Sweep, runtime: Runtime, trials: list[Trial]
) -> Iterator[tuple[str, Callable[[TrialQueue], None]]]:
    if runtime.backend == "local":
        yield "this process, a trial at a time", _run_here
        return
    # The local backend must work without Ray.
    from rayfl.distributed.connection import connected
    from rayfl.distributed.nodes import check_nodes
    from rayfl.tune.trainables import trial_plan, trials_in_memory
    from rayfl.tune.tuner import run_on_tune

    with connected(runtime.address):
        check_nodes()
        threads = max(trial.experiment.engine.threads for trial in trials if trial.experiment)
        plan, room = trial_plan(runtime, threads)
        fitting = trials_in_memory(plan, [trial.footprint for trial in trials if trial.footprint])
        at_once = min(sweep.concurrency or fitting, room)
        each = str(plan) if plan.actors > 1 else str(plan).partition("with ")[2]
        why = ", since memory is short" if at_once < room and not sweep.concurrency else ""
        yield (
            f"Ray Tune: {at_once} at a time{why}, each on {each}",
            partial(
                run_on_tune,
                plan=plan,
                concurrency=at_once,
                fills_cluster=at_once == room and not sweep.concurrency,
            ),
        )


def _run_here(queue: TrialQueue) -> None:
    while trial := queue.take():
        work, problem = queue.run_of(trial), None
        try:
            for _ in work.run(LocalBackend()):
                pass
        except (DiskFullError, DiskTooSmallError) as error:  # the disk must not choose the winner
            raise DiskFullError(str(error)) from error
        except (InputError, RunError) as error:
            problem = str(error)
        queue.end(trial, error=problem)


def _raise_for_failures(queue: TrialQueue) -> None:
    for label, trials in queue.trials.items():
        if queue.is_study and label in queue.runs:
            for run in queue.runs[label]:
                if run.status != "finished":
                    raise RunError(
                        f"{label} {run.status} on seed {run.seed}, as the table shows: {run.error}"
                    )
        elif label not in queue.winners:
            first = next((trial for trial in trials if trial.error), None)
            cause = f"{first} {first.status}: {first.error}" if first else "Choose another metric."
            raise RunError(f"no trial of {label} gave a {queue.sweep.metric}. {cause}")

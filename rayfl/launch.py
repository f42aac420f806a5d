"""`rayfl.run`: reads an experiment, opens its backend, shows its progress, and writes its report."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from rayfl.config.reading import ExperimentLike, read_experiment
from rayfl.config.schema import Runtime
from rayfl.core.errors import InputError, failures_as_run_errors
from rayfl.core.notices import Caution, announcements_to
from rayfl.report.terminal import Display
from rayfl.runner.backends import Backend, LocalBackend, needs_of
from rayfl.runner.callbacks import Callback, Callbacks, load_callbacks
from rayfl.runner.events import Event, Progress
from rayfl.runner.footprint import Footprint, require_room
from rayfl.runner.preparation import Prepared, prepare
from rayfl.runner.rehearsal import rehearse
from rayfl.runner.resources import finds_gpu_here
from rayfl.runner.result import Result, load
from rayfl.runner.resuming import begin_run, check_folder, prepare_for_folder, was_rehearsed
from rayfl.runner.sweep_result import SweepResult
from rayfl.storage.folder import RunFolder
from rayfl.storage.yaml_files import read_mapping


def run(
    experiment: ExperimentLike,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train, personalize, and write the run folder. A folder that holds part of the run is resumed.

    Args:
        experiment: The path of an experiment file, a dict of the same keys, or an `Experiment`.
        out: The run folder. By default, a new one under `runs/`.
        overrides: Changes to the experiment by dotted key, such as `{"train.lr": 0.1}`.
        quiet: Print nothing.
        callbacks: Are told of the run's start, rounds and end, after those of `runtime.callbacks`.

    Raises:
        InputError: The experiment cannot run as given. Nothing was trained or overwritten.
        RunError: The run failed, or (as `DivergenceError`) diverged. Its checkpoints remain.
    """
    display = Display(quiet)
    with failures_as_run_errors(), announcements_to(display.notice):
        if out is None:
            prepared = rehearse(prepare(read_experiment(experiment, overrides), finds_gpu=finds_gpu))
        else:
            folder = RunFolder(Path(out).expanduser())
            prepared = prepare_for_folder(folder, experiment, overrides, finds_gpu)
            if not was_rehearsed(folder, prepared):
                prepared = rehearse(prepared)
        prepared = replace(prepared, notices=[*prepared.notices, *_empty_file_cautions(experiment)])
    stem = Path(experiment).stem if isinstance(experiment, str | os.PathLike) else "run"
    path = new_folder(stem) if out is None else Path(out).expanduser()
    try:
        return execute(prepared, RunFolder(path), open_backend, display, callbacks)
    finally:
        if out is None:
            with suppress(OSError):
                os.removedirs(path)  # only if the run never began, and so left it empty


def _empty_file_cautions(experiment: ExperimentLike) -> list[str]:
    """An empty file is a valid experiment, but is more often one that was never saved."""
    if not isinstance(experiment, str | os.PathLike):
        return []
    path = Path(experiment)
    if not path.is_file() or read_mapping(path):  # a pipe cannot be read twice
        return []
    return [Caution(f"{path.name} holds no settings, so the run uses the defaults.")]


def new_folder(stem: str) -> Path:
    """A name under runs/ that nothing has yet."""
    name = f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    path, numbers = Path("runs", name), count(2)
    while True:
        try:
            path.mkdir(parents=True)  # claims it against a run that starts in the same second
        except FileExistsError:
            path = Path("runs", f"{name}-{next(numbers)}")
        except OSError as error:
            raise InputError(
                f"cannot create {path.absolute()}: {error.strerror}. Choose an --out."
            ) from error
        else:
            return path


def execute(
    prepared: Prepared,
    folder: RunFolder,
    backend_for: Callable[[Prepared], AbstractContextManager[Backend]],
    display: Display,
    callbacks: Sequence[Callback] = (),
) -> Result:
    listeners = Callbacks([*load_callbacks(prepared.experiment.runtime.callbacks), *callbacks], display.warn)
    check_folder(folder, prepared)  # before the lock, which would be a new file in a stranger's folder
    with failures_as_run_errors():
        require_room(prepared, folder.path)
    display.introduce(prepared)
    with folder.locked():
        begun = False
        try:
            # The backend closes before a failure is recorded, so nothing else is writing by then.
            with failures_as_run_errors(), backend_for(prepared) as backend:
                display.line("Runs on", backend)
                display.line("Folder", folder.path)
                begin_run(folder, prepared)
                begun = True
                for notice in folder.read_summary().marked_notices():
                    display.notice(notice)
                listeners.tell("on_start", folder.read_config(), folder.path)
                with closing(backend.run(prepared, folder)) as events:
                    heard = listeners.following(events)
                    display.follow(_importing_the_report(heard) if prepared.experiment.report else heard)
        except BaseException as error:
            if begun:
                _record_failure(folder, error, listeners, prepared.experiment.report)
            raise
        result = load(folder.path)
        display.conclude(result)
        update_report(result, prepared.experiment.report)
    listeners.tell("on_end", result)
    display.sign_off(result)
    return result


def _importing_the_report(events: Iterable[Event]) -> Iterator[Event]:
    """On Ray this process only waits for the rounds, so the import then delays nothing."""
    for event in events:
        yield event
        if isinstance(event, Progress) and event.done:
            import_module("rayfl.report.page")


def update_report(result: Result | SweepResult, is_wanted: bool) -> None:
    """Write the page and its figures; or, if they are not wanted, remove those that are now out of date."""
    if not is_wanted and not (result.path / "figures").exists():
        return
    from rayfl.report import page  # Matplotlib is a slow import, which the first round should not wait for

    if is_wanted:
        page.write_report(result)
    else:
        page.remove_report(result.path)


def _record_failure(folder: RunFolder, error: BaseException, listeners: Callbacks, report: bool) -> None:
    folder.record_failure(error)
    with suppress(OSError):  # a full disk must not hide the first error
        if isinstance(error, Exception):
            update_report(load(folder.path), report)
        else:
            saved, out = folder.read_summary().rounds, shlex.quote(str(folder.path))
            error.add_note(f"{saved} rounds are saved. To resume, add --out {out}")
        listeners.tell("on_end", load(folder.path))


def finds_gpu(runtime: Runtime) -> bool:
    """On the cluster that the run will join, or else on this machine."""
    if runtime.backend == "ray" and (runtime.joins_a_cluster or "ray" in sys.modules):
        with suppress(ImportError):  # opening the backend reports it
            from rayfl.distributed.backend import cluster_has_gpu

            if (answer := cluster_has_gpu(runtime)) is not None:
                return answer
    return finds_gpu_here(runtime)


def open_backend(prepared: Prepared) -> AbstractContextManager[Backend]:
    runtime = prepared.experiment.runtime
    if runtime.backend == "local":
        return nullcontext(LocalBackend())
    try:
        from rayfl.distributed.backend import ray_backend  # the local backend must work without Ray
    except ImportError as error:
        raise InputError(f"Ray cannot be imported ({error}). Set runtime.backend=local.") from error
    return ray_backend(runtime, needs_of(prepared, Footprint.of(prepared)))

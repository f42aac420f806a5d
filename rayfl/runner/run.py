"""`rayfl.run`."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from rayfl.core.errors import InputError, failures_as_run_errors
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.footprint import require_room
from rayfl.experiment.preparation import Prepared, prepare
from rayfl.experiment.reading import ExperimentLike, read_experiment
from rayfl.experiment.result import Result, load
from rayfl.experiment.resuming import begin_run, check_folder
from rayfl.runner.backends import Backend, open_backend
from rayfl.runner.callbacks import Audience, Callback, load_callbacks
from rayfl.runner.display import Display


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
    with failures_as_run_errors():
        prepared = prepare(read_experiment(experiment, overrides))
    stem = Path(experiment).stem if isinstance(experiment, str | os.PathLike) else "run"
    path = new_folder(stem) if out is None else Path(out).expanduser()
    try:
        return execute(prepared, RunFolder(path), open_backend, Display(quiet), callbacks)
    finally:
        if out is None:
            with suppress(OSError):
                os.removedirs(path)  # only if the run never began, and so left it empty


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
    audience = Audience([*load_callbacks(prepared.experiment.runtime.callbacks), *callbacks], display.warn)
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
                for notice in folder.read_summary().notices:
                    display.notice(notice)
                audience.tell("on_start", folder.read_config(), folder.path)
                with closing(backend.run(prepared, folder)) as events:
                    display.follow(audience.following(events))
        except BaseException as error:
            if begun:
                _record_failure(folder, error, audience)
            raise
        result = load(folder.path)
        write_report(result)
    audience.tell("on_end", result)
    display.conclude(result)
    return result


def write_report(result: Result) -> None:
    from rayfl.report import page  # Matplotlib is a slow import, which the first round should not wait for

    page.write_report(result)


def _record_failure(folder: RunFolder, error: BaseException, audience: Audience) -> None:
    folder.record_failure(error)
    with suppress(OSError):  # a full disk must not hide the first error
        if isinstance(error, Exception):
            write_report(load(folder.path))
        else:
            saved, out = folder.read_summary().rounds, shlex.quote(str(folder.path))
            error.add_note(f"{saved} rounds are saved. To resume, add --out {out}")
        audience.tell("on_end", load(folder.path))

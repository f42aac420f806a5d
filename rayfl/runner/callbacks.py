"""Tells the user's own objects about a run, so that they can pass it on to a tracker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rayfl.core.errors import InputError, failures_as_run_errors
from rayfl.core.user_code import load_object
from rayfl.runner.events import Event, Progress
from rayfl.runner.result import Result
from rayfl.runner.round_log import numbers_of


class Callback:
    """It runs in the process that asked for the run, and can change no result."""

    def on_start(self, config: dict[str, Any], folder: Path) -> None:
        """With the contents of config.yaml. A resumed run starts again, in the same folder."""

    def on_round(self, row: dict[str, float]) -> None:
        """With the values that the round has in rounds.parquet."""

    def on_end(self, result: Result) -> None:
        """Also when the run has failed or been interrupted: see `result.status`."""


def load_callbacks(references: Iterable[str]) -> list[Callback]:
    callbacks = []
    for reference in references:
        if not (isinstance(kind := load_object(reference), type) and issubclass(kind, Callback)):
            raise InputError(f"runtime.callbacks: {reference} must be a subclass of rayfl.Callback")
        with failures_as_run_errors():
            callbacks.append(kind())
    return callbacks


class Callbacks:
    """A callback that raises is reported and dropped: a tracker's outage must not cost the run."""

    def __init__(self, callbacks: Sequence[Callback], warn: Callable[[str], None]) -> None:
        self._callbacks, self._warn = list(callbacks), warn

    def tell(self, hook: str, *arguments: Any) -> None:
        for callback in list(self._callbacks):
            try:
                getattr(callback, hook)(*arguments)
            except Exception as error:
                self._callbacks.remove(callback)
                self._warn(f"{type(callback).__name__}.{hook} raised {error!r}. The run goes on without it.")

    def following(self, events: Iterable[Event]) -> Iterator[Event]:
        latest = 0  # a driver that takes up a checkpoint plays some rounds again
        for event in events:
            if isinstance(event, Progress) and event.row and event.done > latest:
                latest = event.done
                self._round(event.row)
            yield event

    def replay(self, result: Result) -> None:
        self.tell("on_start", result.config, result.path)
        for row in result.rounds.to_pylist():
            self._round(numbers_of(row))
        self.tell("on_end", result)

    def _round(self, row: dict[str, float | None]) -> None:
        self.tell("on_round", {name: value for name, value in row.items() if value is not None})

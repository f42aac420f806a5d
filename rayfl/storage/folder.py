"""The files of a run folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from rayfl.core.errors import DivergenceError, InputError, reading
from rayfl.storage.checkpoints import Checkpoints
from rayfl.storage.files import FORMAT, PARTIAL_SUFFIX, write_text
from rayfl.storage.summary import Summary
from rayfl.storage.yaml_files import dump_yaml, read_mapping

_LOCK = ".lock"


S = TypeVar("S", bound=BaseModel)


class Folder(Generic[S]):
    """What the folders of runs and sweeps have in common."""

    kind: str
    summary_type: type[S]
    config: Path

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.html"

    def is_unused(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        with reading(self.path, "a folder"):
            names = {entry.name for entry in self.path.iterdir()}
        return names <= {_LOCK, self.summary.name + PARTIAL_SUFFIX}

    def read_summary(self) -> S:
        if not self.summary.is_file():
            raise InputError(f"{self.path} is not a {self.kind} folder: it has no {self.summary.name}")
        with reading(self.summary, f"the summary of a rayfl {self.kind}"):
            content = json.loads(self.summary.read_bytes())
            if not isinstance(content, dict) or "rayfl" not in content.get("versions", ()):
                raise ValueError("something else wrote it")
            if content["format"] > FORMAT:
                raise InputError(
                    f"{self.path} has format {content['format']}, from rayfl {content['versions']['rayfl']}. "
                    f"This version reads formats up to {FORMAT}: upgrade rayfl."
                )
            if (kind := "sweep" if "kind" in content else "run") != self.kind:
                raise InputError(f"{self.path} holds a {kind}, not a {self.kind}")
            return self.summary_type.model_validate(content)

    def recorded_defaults(self) -> dict[str, Any] | None:
        """None if the folder holds no summary of its kind yet."""
        try:
            return self.read_summary().model_dump()["changed_defaults"]
        except InputError:
            return None

    def write_summary(self, summary: S) -> None:
        write_text(self.summary, summary.model_dump_json(indent=2) + "\n")

    def read_config(self) -> dict[str, Any]:
        return read_mapping(self.config)

    def write_config(self, settings: dict[str, Any]) -> None:
        write_text(self.config, dump_yaml(settings))

    def is_locked(self) -> bool:
        try:
            with FileLock(self.path / _LOCK, blocking=False):
                return False
        except Timeout:
            return True

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Keep other processes from writing here. The lock goes when its process does."""
        lock = FileLock(self.path / _LOCK)
        created = [path for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=wait)
        except Timeout as error:
            raise InputError(
                f"another process is writing to {self.path}. Wait, or choose another --out."
            ) from error
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):
                if not wait and self.is_unused():  # nothing was written, so leave no trace
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for path in created:
                        path.rmdir()


class RunFolder(Folder[Summary]):
    kind, summary_type = "run", Summary

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.config = self.path / "config.yaml"
        self.rounds = self.path / "rounds.parquet"
        self.clients = self.path / "clients.parquet"
        self.matrix = self.path / "matrix.parquet"
        self.labels = self.path / "labels.parquet"
        self.diagnostics = self.path / "diagnostics"
        self.model = self.path / "model.safetensors"
        self.scores = self.path / "scores"
        self.tensorboard = self.path / "tensorboard"
        self.stop_request = self.path / ".stop"  # while it exists, a driver actor saves and ends
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        # What the checkpoints were trained with, whatever the user has since done to config.yaml.
        self.trained_config = self.path / "checkpoints" / self.config.name

    def scores_file(self, key: str) -> Path:
        return self.scores / f"{key}.safetensors"

    def read_trained_config(self) -> dict[str, Any]:
        return read_mapping(self.trained_config if self.trained_config.exists() else self.config)

    def write_trained_config(self, settings: dict[str, Any]) -> None:
        write_text(self.trained_config, dump_yaml(settings))

    def record_failure(self, error: BaseException) -> None:
        with suppress(OSError):  # a full disk must not hide the first error
            summary = self.read_summary()
            summary.status = "interrupted"
            if isinstance(error, Exception):
                summary.status = "diverged" if isinstance(error, DivergenceError) else "failed"
                summary.error = str(error)
            self.write_summary(summary)

"""The files of a run folder."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from rayfl.core.errors import DivergenceError, InputError, reading
from rayfl.storage.checkpoints import Checkpoints
from rayfl.storage.files import FORMAT, PARTIAL_SUFFIX, write_text
from rayfl.storage.summary import BuildRecord, Summary
from rayfl.storage.tables import is_readable
from rayfl.storage.yaml_files import dump_yaml, read_mapping

_LOCK = ".lock"
# Every release writes these keys of an experiment, and runtime.callbacks after them.
_EXPERIMENT_KEYS = {"seed", "data", "task", "model", "algorithm", "rounds", "train", "eval", "personalize"}
# The part of a summary that changes as the run goes on, and that a resume makes again.
_PROGRESS = {
    *("status", "error", "rounds", "best_round", "fingerprint", "results", "fingerprints"),
    *("training", "training_loss", "test_errors", "logged"),
}

S = TypeVar("S", bound=BaseModel)


class DamagedFolderError(InputError):
    """A folder's summary or settings are missing, or are not as rayfl wrote them."""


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
        try:
            return self._summary_from(json.loads(self.summary.read_bytes()))
        except InputError:
            raise
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            problem = f"{self.summary} is missing."
            if not self.has_own_files():
                problem = f"{self.path} is not a {self.kind} folder: it has no {self.summary.name}"
        except OSError as error:
            raise InputError(f"cannot read {self.summary}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError):
            problem = f"{self.summary} cannot be read as the summary of a rayfl {self.kind}."
        raise DamagedFolderError(f"{problem} {self.how_to_mend()}" if self.has_own_files() else problem)

    def _summary_from(self, content: Any) -> S:
        version = content["versions"]["rayfl"]
        if content["format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {content['format']}, from rayfl {version}. "
                f"This version reads formats up to {FORMAT}: upgrade rayfl."
            )
        if (kind := "sweep" if "kind" in content else "run") != self.kind:
            raise InputError(f"{self.path} holds a {kind}, not a {self.kind}")
        return self.summary_type.model_validate(content)

    def read_summary_to_resume(self) -> S:
        """In place of a damaged summary, what the other files show of it."""
        try:
            return self.read_summary()
        except DamagedFolderError:
            if (summary := self._recovered_summary()) is None:
                raise
            return summary

    def _recovered_summary(self) -> S | None:
        raise NotImplementedError

    def has_own_files(self) -> bool:
        """Whether files other than the summary show that rayfl made this folder."""
        raise NotImplementedError

    def how_to_mend(self) -> str:
        return (
            f"To write it again, repeat the command that made the {self.kind}, with "
            f"--out {shlex.quote(str(self.path))}. Finished rounds are kept."
        )

    def recorded_defaults(self) -> dict[str, Any] | None:
        """None if the folder holds no summary of its kind yet."""
        try:
            return self.read_summary_to_resume().model_dump()["changed_defaults"]
        except InputError:
            return {} if self.has_own_files() else None  # as in release 1

    def write_summary(self, summary: S) -> None:
        write_text(self.summary, summary.model_dump_json(indent=2) + "\n")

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
        self.model_description = self.path / "model.json"
        self.jackknife = self.path / "jackknife.parquet"
        self.client_names = self.path / "checkpoints" / "names.parquet"  # if clients.parquet lacks some
        self.code = self.path / "code"
        self.init = self.path / "init.safetensors"
        self.scores = self.path / "scores"
        self.tensorboard = self.path / "tensorboard"
        self.stop_request = self.path / ".stop"  # while it exists, a driver actor saves and ends
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        # What the checkpoints were trained with, whatever the user has since done to config.yaml.
        self.trained_config = self.path / "checkpoints" / self.config.name
        # A second copy of those settings, and of the summary's hashes. Release 1 wrote none.
        self.backup = self.path / "checkpoints" / "backup.json"

    def scores_file(self, key: str) -> Path:
        return self.scores / f"{key}.safetensors"

    def read_config(self) -> dict[str, Any]:
        """In place of a damaged config.yaml, the settings that the run was trained with."""
        return _whole_experiment(self.config) or self.read_trained_config()

    def read_trained_config(self) -> dict[str, Any]:
        if (settings := self._trained_settings() or _whole_experiment(self.config)) is None:
            raise DamagedFolderError(
                f"{self.trained_config} and {self.config} are damaged or missing, so the run's settings are "
                f"not known. Restore one, or delete {self.trained_config.parent} to train from the start."
            )
        return settings

    def has_trained_config(self) -> bool:
        return self.has_own_files() or _whole_experiment(self.config) is not None

    def write_trained_config(self, settings: dict[str, Any]) -> None:
        write_text(self.trained_config, dump_yaml(settings))
        self._back_up("settings", settings)

    def write_summary(self, summary: Summary) -> None:
        super().write_summary(summary)
        self._back_up("summary", summary.model_dump(mode="json", exclude=_PROGRESS))

    def has_own_files(self) -> bool:
        return self._trained_settings() is not None

    def build_record(self) -> BuildRecord:
        """Empty for a run of release 1, and for one that has not begun."""
        try:
            return self.read_summary_to_resume().built
        except DamagedFolderError:
            return {}

    def has_damaged_results(self) -> bool:
        """Whether a report could not read them. A table that was deleted is only left out."""
        tables = (*self.path.glob("*.parquet"), *self.diagnostics.glob("*.parquet"))
        return not (all(map(is_readable, tables)) and self.has_trained_config())

    def _trained_settings(self) -> dict[str, Any] | None:
        return _whole_experiment(self.trained_config) or self._read_backup().get("settings")

    def _recovered_summary(self) -> Summary | None:
        try:
            summary = self._summary_from(self._read_backup()["summary"])
        except InputError:
            raise
        except (ValueError, LookupError, TypeError):
            return None
        summary.status, summary.rounds = "interrupted", self.checkpoints.last_round()
        return summary

    def _read_backup(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            if isinstance(content := json.loads(self.backup.read_bytes()), dict):
                return content
        return {}

    def _back_up(self, part: str, content: dict[str, Any]) -> None:
        if (backup := self._read_backup()).get(part) != content:
            write_text(self.backup, json.dumps(backup | {part: content}, indent=2) + "\n")

    def record_failure(self, error: BaseException) -> None:
        with suppress(OSError):  # a full disk must not hide the first error
            summary = self.read_summary()
            summary.status = "interrupted"
            if isinstance(error, Exception):
                summary.status = "diverged" if isinstance(error, DivergenceError) else "failed"
                summary.error = str(error)
            self.write_summary(summary)


def _whole_experiment(path: Path) -> dict[str, Any] | None:
    """A file that was cut short is often still YAML, but it lacks the last keys."""
    with suppress(InputError):
        settings = read_mapping(path, is_stored=True)
        runtime = settings.get("runtime")
        has_its_end = isinstance(runtime, dict) and isinstance(runtime.get("callbacks"), list)
        if (
            settings.keys() >= _EXPERIMENT_KEYS
            and has_its_end
            and settings.get("report", True) in (True, False)
        ):
            return settings
    return None

"""The files of a run folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from rayfl.core.errors import InputError, reading
from rayfl.experiment.summary import Summary
from rayfl.experiment.yaml_files import dump_yaml, read_mapping
from rayfl.simulation.checkpoints import Checkpoints
from rayfl.simulation.storage import FORMAT, PARTIAL_SUFFIX, atomically, write_text

_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.config = path / "config.yaml"
        self.summary = path / "summary.json"
        self.rounds = path / "rounds.parquet"
        self.clients = path / "clients.parquet"
        self.matrix = path / "matrix.parquet"
        self.labels = path / "labels.parquet"
        self.diagnostics = path / "diagnostics"
        self.model = path / "model.safetensors"
        self.scores = path / "scores"
        self.tensorboard = path / "tensorboard"
        self.report = path / "report.html"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def is_unused(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        return {entry.name for entry in self.path.iterdir()} <= {_LOCK, self.summary.name + PARTIAL_SUFFIX}

    def read_summary(self) -> Summary:
        if not self.summary.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.summary.name}")
        with reading(self.summary, "the summary of a rayfl run"):
            content = json.loads(self.summary.read_bytes())
            if not isinstance(content, dict) or "rayfl" not in content.get("versions", ()):
                raise ValueError("something else wrote it")
            if content["format"] > FORMAT:
                raise InputError(
                    f"{self.path} has format {content['format']}, from rayfl {content['versions']['rayfl']}. "
                    f"This version reads formats up to {FORMAT}: upgrade rayfl."
                )
            return Summary.model_validate(content)

    def write_summary(self, summary: Summary) -> None:
        write_text(self.summary, summary.model_dump_json(indent=2) + "\n")

    def read_config(self) -> dict[str, Any]:
        return read_mapping(self.config)

    def write_config(self, settings: dict[str, Any]) -> None:
        write_text(self.config, dump_yaml(settings))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from writing here. The lock goes when its process does."""
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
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


def write_table(path: Path, table: pa.Table) -> None:
    with atomically(path) as scratch:
        pq.write_table(table.replace_schema_metadata({"rayfl_format": str(FORMAT)}), scratch)


def read_table(path: Path) -> pa.Table:
    """An empty table where the run has not got as far as writing one."""
    if not path.exists():
        return pa.table({})
    with reading(path, "Parquet"):
        return pq.ParquetFile(path).read()

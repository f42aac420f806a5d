"""The files of a sweep's folder. Its trials, runs and shared stages are ordinary run folders."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel

from rayfl.storage.files import FORMAT
from rayfl.storage.folder import Folder
from rayfl.storage.tables import read_table
from rayfl.storage.yaml_files import read_mapping


class SweepSummary(BaseModel):
    format: int = FORMAT
    kind: Literal["sweep", "study"]
    status: Literal["running", "finished", "failed", "interrupted"] = "running"
    best: dict[str, dict[str, Any]] = {}  # each method's winning values
    notices: list[str] = []
    changed_defaults: dict[str, Any] = {}  # when the folder was made; see config/defaults.py
    versions: dict[str, str]


def file_name(label: str) -> str:
    """The label, with what a file system would refuse or misread written as %XX."""
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', lambda found: f"%{ord(found[0]):02X}", label)[:80]
    return name.encode()[:160].decode(errors="ignore")  # a file system counts bytes


class SweepFolder(Folder[SweepSummary]):
    kind, summary_type = "sweep", SweepSummary

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.config = self.path / "sweep.yaml"
        self.trials = self.path / "trials.parquet"
        self.results = self.path / "results.parquet"
        self.best = self.path / "best"
        self.stages = self.path / "stages"


@dataclass(frozen=True)
class SweepResult:
    """What a sweep or a study stored."""

    path: Path
    status: str
    best: dict[str, dict[str, Any]]  # each method's winning values
    summary: dict[str, Any] = field(repr=False)  # summary.json
    config: dict[str, Any] = field(repr=False)  # sweep.yaml
    trials: pa.Table = field(repr=False)  # trials.parquet
    results: pa.Table = field(repr=False)  # results.parquet; empty unless it is a study


def load_sweep(path: str | os.PathLike[str]) -> SweepResult:
    """Open the folder of a sweep or a study, finished or not."""
    folder = SweepFolder(Path(path))
    summary = folder.read_summary()
    tables = read_table(folder.trials), read_table(folder.results)
    return SweepResult(
        folder.path, summary.status, summary.best, summary.model_dump(), read_mapping(folder.config), *tables
    )

"""The files of a sweep's folder. Its trials, runs and shared stages are ordinary run folders."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.storage.files import FORMAT
from rayfl.storage.folder import DamagedFolderError, Folder, RunFolder
from rayfl.storage.summary import versions
from rayfl.storage.yaml_files import read_mapping

# Every release writes these keys of a sweep, and `columns` after them.
_SWEEP_KEYS = {"experiment", "metric", "mode", "scheduler", "space", "methods", "seeds", "baseline"}
DIFFERENT_DATA = "Data keys are set or searched, so not all scores were taken on the same data."


class SweepSummary(BaseModel):
    format: int = FORMAT
    kind: Literal["sweep", "study"]
    status: Literal["running", "finished", "failed", "interrupted"] = "running"
    best: dict[str, dict[str, Any]] = {}  # each method's winning values; with `settings`, those by setting
    notices: list[str] = []
    cautions: list[str] = []  # those of the notices that report something suspect
    changed_defaults: dict[str, Any] = {}  # when the folder was made; see config/defaults.py
    versions: dict[str, str]

    @model_validator(mode="after")
    def _marks_the_caution_of_release_1(self) -> Self:
        if DIFFERENT_DATA in self.notices and DIFFERENT_DATA not in self.cautions:
            self.cautions.append(DIFFERENT_DATA)
        return self

    def set_notices(self, notices: Iterable[str]) -> None:
        given = list(notices)
        self.notices = list(dict.fromkeys(map(str, given)))
        self.cautions = list(dict.fromkeys(str(notice) for notice in given if isinstance(notice, Caution)))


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
        self.former_places = self.path / "moved.json"

    def run_folders(self) -> list[RunFolder]:
        found = (
            path for kind in ("stages", "trials", "runs") for path in sorted(self.path.glob(f"{kind}/*"))
        )
        return [RunFolder(path) for path in found if path.is_dir()]

    def read_config(self) -> dict[str, Any]:
        if (settings := self._whole_config()) is not None:
            return settings
        if not self.config.exists():
            raise DamagedFolderError(f"{self.config} is missing. {self.how_to_mend()}")
        raise DamagedFolderError(f"{self.config} is damaged. Delete it. {self.how_to_mend()}")

    def has_own_files(self) -> bool:
        return (self.trials.exists() or self.stages.exists()) and self._whole_config() is not None

    def _whole_config(self) -> dict[str, Any] | None:
        """A file that was cut short is often still YAML, but it lacks the last keys."""
        with suppress(InputError):
            settings = read_mapping(self.config, is_stored=True)
            if settings.keys() >= _SWEEP_KEYS and settings.get("columns") is not None:
                return settings
        return None

    def _recovered_summary(self) -> SweepSummary | None:
        if not self.has_own_files():
            return None
        kind: Literal["sweep", "study"] = "study" if self.results.exists() else "sweep"
        summary = SweepSummary(kind=kind, status="interrupted", versions=versions())
        # The oldest run was made with the defaults that the sweep's folder was.
        for folder in sorted(self.run_folders(), key=lambda folder: folder.path.stat().st_mtime):
            if (defaults := folder.recorded_defaults()) is not None:
                summary.changed_defaults = defaults
                break
        return summary

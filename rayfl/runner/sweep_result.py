"""The folder of a sweep or a study, opened for reading."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rayfl.core.errors import InputError, suggest
from rayfl.runner.result import Result, Shown, load
from rayfl.storage.folder import DamagedFolderError
from rayfl.storage.sweep_folder import SweepFolder
from rayfl.storage.tables import read_table

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class SweepResult(Shown):
    """What a sweep or a study stored."""

    path: Path
    status: str
    best: dict[str, dict[str, Any]]  # each method's winning values; with `settings`, those by setting
    summary: dict[str, Any] = field(repr=False)  # summary.json
    config: dict[str, Any] = field(repr=False)  # sweep.yaml
    trials: pa.Table = field(repr=False)  # trials.parquet
    results: pa.Table = field(repr=False)  # results.parquet; empty unless it is a study

    def frame(self, name: str = "table") -> "pd.DataFrame":
        """`table` has the numbers of a study's table.csv. `trials` and `results` are those members."""
        tables = {"trials": self.trials, "results": self.results}
        if name == "table":
            return self._table_frame()
        if name not in tables:
            raise InputError(f"a sweep has no table {name!r}. {suggest(name, ['table', *tables])}")
        return tables[name].to_pandas()

    def _table_frame(self) -> "pd.DataFrame":
        from rayfl.report.notebook import study_frame

        return study_frame(self)

    def run(
        self, method: str, setting: str | None = None, *, seed: int | None = None, trial: int | None = None
    ) -> Result:
        """The run behind a row: by default, a study's first seed or a sweep's winner."""
        if seed is not None and trial is not None:
            raise InputError("give a seed of the study or a trial of the search, not both")
        is_trial = trial is not None or (seed is None and self.summary["kind"] != "study")
        rows = (self.trials if is_trial else self.results).to_pylist()
        wanted: dict[str, object] = {"method": method, "setting": setting, "seed": seed, "trial": trial}
        for column, value in wanted.items():
            known = list(dict.fromkeys(row.get(column) for row in rows))
            if value is None and (column != "setting" or len(known) == 1):
                continue
            if value not in known:
                problem = f"say which {column}" if value is None else f"there is no {column} {value!r}"
                raise InputError(
                    f"{problem}. {suggest(value, (str(one) for one in known if one is not None))}"
                )
            rows = [row for row in rows if row.get(column) == value]
        if is_trial and trial is None:
            rows = [row for row in rows if row["best"]]
        if not (rows and rows[0].get("folder")):
            raise InputError(f"{method} has no such run, since no trial of its search has won")
        return load(self.path / rows[0]["folder"])


def load_sweep(path: str | os.PathLike[str]) -> SweepResult:
    """Open the folder of a sweep or a study, finished or not."""
    folder = SweepFolder(Path(path))
    summary = folder.read_summary()
    if summary.status == "finished":
        for path in (folder.trials, folder.results) if summary.kind == "study" else (folder.trials,):
            if not path.exists():
                raise DamagedFolderError(f"{path} is missing. {folder.how_to_mend()}")
    tables = read_table(folder.trials), read_table(folder.results)
    return SweepResult(
        folder.path, summary.status, summary.best, summary.model_dump(), folder.read_config(), *tables
    )

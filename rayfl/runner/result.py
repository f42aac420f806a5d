"""A run folder, opened for reading."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch import nn

from rayfl.core.errors import failures_as_run_errors
from rayfl.runner.restoring import restore_model
from rayfl.storage.folder import RunFolder
from rayfl.storage.summary import Results, Status
from rayfl.storage.tables import read_table


@dataclass(frozen=True)
class Result:
    """What a run stored. Opening one runs none of the user's code, and needs none of the data."""

    path: Path
    status: Status
    fingerprint: str | None
    results: Results = field(repr=False)  # by label, then split, then metric
    summary: dict[str, Any] = field(repr=False)  # summary.json
    config: dict[str, Any] = field(repr=False)  # config.yaml
    rounds: pa.Table = field(repr=False)  # rounds.parquet
    clients: pa.Table = field(repr=False)  # clients.parquet

    def table(self, name: str) -> pa.Table:
        """`matrix`, `labels`, or a diagnostic's own, such as `epochs`. It is empty if the run has none."""
        folder = RunFolder(self.path)
        return read_table(
            {"matrix": folder.matrix, "labels": folder.labels}.get(
                name, folder.diagnostics / f"{name}.parquet"
            )
        )

    def model(
        self,
        client: str | int | None = None,
        method: str | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
    ) -> nn.Module:
        """A finished run's model, in evaluation mode. Unlike all else here, it needs the run's data and code.

        Args:
            client: The id of the client whose own model is wanted. By default, the global model.
            method: A label of `results`. By default, for a client, the last one.
            overrides: Where the data or the code is now, as in `{"data.source": ...}`.
        """
        with failures_as_run_errors():
            return restore_model(RunFolder(self.path), client, method, overrides).module


def load(path: str | os.PathLike[str]) -> Result:
    """Open a run folder, finished or not."""
    folder = RunFolder(Path(path))
    summary = folder.read_summary()
    return Result(
        path=folder.path,
        status=summary.status,
        fingerprint=summary.fingerprint,
        results=summary.results,
        summary=summary.model_dump(),
        config=folder.read_config(),
        rounds=read_table(folder.rounds),
        clients=read_table(folder.clients),
    )

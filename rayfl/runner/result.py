"""A run folder, opened for reading."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from torch import nn

from rayfl.core.errors import InputError, failures_as_run_errors, suggest
from rayfl.core.tensors import State, Tensors, unflatten
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.runner.restoring import finished_summary, restore_model
from rayfl.storage.checkpoints import load_tensors
from rayfl.storage.folder import RunFolder
from rayfl.storage.summary import Results, Status
from rayfl.storage.tables import read_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Shown:
    """What a notebook shows of a run or a sweep. The report's code is imported only when it is asked for."""

    def figures(self, size: str = "page") -> dict[str, "Figure"]:
        """Every figure of the report, by name. With `size="column"`, they fit the columns of a paper."""
        from rayfl.report.notebook import figures_of

        return figures_of(self, size)

    def figure(self, name: str, size: str = "page") -> "Figure":
        from rayfl.report.notebook import figures_of

        return figures_of(self, size, name)[name]

    def _repr_html_(self) -> str:
        from rayfl.report.notebook import as_html

        return as_html(self)


@dataclass(frozen=True)
class Result(Shown):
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
        """`results`, a Parquet file's name, or a diagnostic's. It is empty if the run has not written it."""
        folder = RunFolder(self.path)
        files = {"matrix": folder.matrix, "labels": folder.labels, "jackknife": folder.jackknife}
        own = (path.stem for path in folder.diagnostics.glob("*.parquet"))
        files |= {one: folder.diagnostics / f"{one}.parquet" for one in (*DIAGNOSTICS.entries, *own)}
        tables = {"results": self._results_table(), "rounds": self.rounds, "clients": self.clients}
        if name not in tables and name not in files:
            raise InputError(f"a run has no table {name!r}. {suggest(name, [*tables, *files])}")
        return tables[name] if name in tables else read_table(files[name])

    def frame(self, name: str = "results") -> "pd.DataFrame":
        """`table(name)`, for pandas."""
        return self.table(name).to_pandas()

    def _results_table(self) -> pa.Table:
        rows = [
            {"method": label, "split": split, **metrics}
            for label, splits in self.results.items()
            for split, metrics in splits.items()
        ]
        return pa.table({name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))})

    def weights(self) -> Tensors:
        """The weights that all clients share, as a state dict."""
        folder = RunFolder(self.path)
        finished_summary(folder)
        return load_tensors(folder.model)

    def state(self, client: str | int | None = None) -> State:
        """`client.state` as the run has ended; or, without a client's id, `server.state`."""
        folder = RunFolder(self.path)
        best_round = finished_summary(folder).best_round
        if client is None:
            return unflatten(folder.checkpoints.read_final(best_round, None))
        listed = read_table(folder.client_names) if folder.client_names.exists() else self.clients
        names = listed["client"].unique().to_pylist()
        if len(names) < self.summary["clients"]:
            return {}  # the run lists all clients if any has a state
        if str(client) not in names:
            raise InputError(f"the run has no client {str(client)!r}. {suggest(client, names)}")
        saved = folder.checkpoints.read_final(best_round, names.index(str(client)))
        return unflatten(unflatten(saved).get("state", {}))

    def model(
        self,
        client: str | int | None = None,
        method: str | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        stored_code: bool = False,
    ) -> nn.Module:
        """A finished run's model, in evaluation mode. Unlike all else here, it needs the run's data and code.

        Args:
            client: The id of the client whose own model is wanted. By default, the global model.
            method: A label of `results`. By default, for a client, the last one.
            overrides: Where the data or the code is now, as in `{"data.source": ...}`.
            stored_code: Run the folder's copy of the user's code, in place of today's files.
        """
        with failures_as_run_errors():
            return restore_model(RunFolder(self.path), client, method, overrides, stored_code).module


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

"""What scoring finds, as arrays with a row for each client. An entry that was not measured is NaN."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rayfl.data.dataset import Array

# Arrays by name, where the names are not rayfl's to choose: a task's metrics, or a diagnostic's entries.
ScoreColumns = dict[str, Array]


@dataclass
class SplitScores:
    """Some clients' scores on one held-out split."""

    own: Array  # the score of each client's model on its own data
    loss: Array
    metrics: ScoreColumns = field(default_factory=dict)  # the task's further ones
    cross: Array | None = None  # each model's score on each client of the panel, if the models differ
    # By row, the model's output for the client's own data, if a metric is no mean over samples.
    outputs: dict[int, Array] = field(default_factory=dict)
    # Each of the task's metrics without each block of the jackknife. Only the final test scores have them.
    replicates: ScoreColumns = field(default_factory=dict)


@dataclass
class ScoreRecord:
    """All that is known about some clients' models."""

    splits: dict[str, SplitScores] = field(default_factory=dict)
    diagnostics: dict[str, ScoreColumns] = field(default_factory=dict)
    diverged: Array | None = None  # if clients made their own models
    digests: Array | None = None  # of personalized models
    logged: ScoreColumns = field(default_factory=dict)  # by the clients, as they made their own models

    def place(self, part: "ScoreRecord", positions: Sequence[int], length: int) -> None:
        """Write the rows of `part` at `positions` of this record, which has `length` rows."""

        def placed(old: Array | None, new: Array | None) -> Array | None:
            return old if new is None else _placed(old, new, positions, length)

        for split, new in part.splits.items():
            old = self.splits.setdefault(split, SplitScores(new.own[:0], new.loss[:0]))
            old.own = _placed(old.own, new.own, positions, length)
            old.loss = _placed(old.loss, new.loss, positions, length)
            old.cross = placed(old.cross, new.cross)
            old.outputs |= {positions[row]: output for row, output in new.outputs.items()}
            _place_columns(old.metrics, new.metrics, positions, length)
            _place_columns(old.replicates, new.replicates, positions, length)
        _place_columns(self.logged, part.logged, positions, length)
        for name, columns in part.diagnostics.items():
            _place_columns(self.diagnostics.setdefault(name, {}), columns, positions, length)
        self.diverged = placed(self.diverged, part.diverged)
        self.digests = placed(self.digests, part.digests)

    def to_columns(self) -> ScoreColumns:
        """The arrays that have a row for each client, under the names that they are stored by."""
        columns = {"diverged": self.diverged, "digest": self.digests}
        for split, scores in self.splits.items():
            columns |= {
                f"{split}/own": scores.own,
                f"{split}/loss": scores.loss,
                f"{split}/cross": scores.cross,
            }
            columns |= {f"{split}/metric/{name}": values for name, values in scores.metrics.items()}
            columns |= {f"{split}/replicates/{name}": values for name, values in scores.replicates.items()}
        columns |= {f"logged/{name}": values for name, values in self.logged.items()}
        for diagnostic, entries in self.diagnostics.items():
            columns |= {f"{diagnostic}/{name}": values for name, values in entries.items()}
        return {name: values for name, values in columns.items() if values is not None}

    @classmethod
    def from_columns(cls, columns: ScoreColumns, diagnostics: Iterable[str]) -> "ScoreRecord":
        record = cls(diverged=columns.get("diverged"), digests=columns.get("digest"))
        for split in ("val", "test"):
            if found := columns_under(columns, split):
                metrics = columns_under(found, "metric")
                record.splits[split] = SplitScores(found["own"], found["loss"], metrics, found.get("cross"))
                record.splits[split].replicates = columns_under(found, "replicates")
        record.logged = columns_under(columns, "logged")
        record.diagnostics = {name: columns_under(columns, name) for name in diagnostics}
        return record


def stack_rows(rows: Sequence[ScoreColumns]) -> ScoreColumns:
    """Columns with one more dimension, which counts the rows."""
    columns: ScoreColumns = {}
    for position, row in enumerate(rows):
        one = {name: np.asarray(value)[None] for name, value in row.items()}
        _place_columns(columns, one, [position], len(rows))
    return columns


def columns_under(columns: ScoreColumns, group: str) -> ScoreColumns:
    """Those named `GROUP/NAME`, by name and in order."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): columns[name] for name in sorted(columns) if name.startswith(prefix)}


def _place_columns(columns: ScoreColumns, part: ScoreColumns, positions: Sequence[int], length: int) -> None:
    for name, values in part.items():
        columns[name] = _placed(columns.get(name), values, positions, length)


def _placed(old: Array | None, values: Array, positions: Sequence[int], length: int) -> Array:
    """`old` with `values` written at `positions`. It grows, since clients' rows may differ in shape."""
    if old is None:
        old = values[:0]
    shape = (length, *map(max, old.shape[1:], values.shape[1:]))
    column = old
    if old.shape != shape:
        column = np.full(shape, np.nan if values.dtype.kind == "f" else 0, values.dtype)
        column[tuple(map(slice, old.shape))] = old
    index: tuple[Any, ...] = (list(positions), *map(slice, values.shape[1:]))
    column[index] = values
    return column

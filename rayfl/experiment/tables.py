"""The columns of a run folder's Parquet files."""

import numpy as np
import pyarrow as pa

from rayfl.data.federation import Federation
from rayfl.evaluation.metrics import Scores
from rayfl.simulation.checkpoints import Log
from rayfl.simulation.job import Job
from rayfl.simulation.state import RunState

_COUNTS = ("round", "participants", "excluded", "bytes_up", "bytes_down")

ScoresByLabel = dict[str, dict[str, Scores]]  # and then by split


def rounds_table(log: Log) -> pa.Table:
    """Evaluation columns are empty in the rounds that were not evaluated."""
    names = dict.fromkeys(name for row in log for name in row)
    schema = pa.schema([(name, pa.int64() if name in _COUNTS else pa.float64()) for name in names])
    return pa.Table.from_pylist(log, schema)


def clients_table(scores: ScoresByLabel, job: Job, state: RunState) -> pa.Table:
    parts, federation = [], job.federation
    for label, splits in scores.items():
        for split, values in splits.items():
            on_others, worst = values.on_others()
            measured = {
                "score": values.own,
                "loss": values.loss,
                "global": on_others,
                "worst": worst,
            } | values.further
            columns = {
                "method": pa.repeat(label, federation.clients),
                "client": federation.names,
                "split": pa.repeat(split, federation.clients),
                "samples": values.samples,
                **{name: pa.array(column, from_pandas=True) for name, column in measured.items()},
                "train_samples": federation.train.sizes(),
                "visits": state.visits,
                "staleness": pa.array(state.round - state.last_visit, mask=state.visits == 0),
                "new": job.is_new,
            }
            parts.append(pa.table(columns))
    return pa.concat_tables(parts, promote_options="default")


def matrix_table(scores: ScoresByLabel, federation: Federation) -> pa.Table | None:
    """A[client, other], for the methods that give each client a model of its own."""
    parts, names = [], pa.array(federation.names)
    for label, splits in scores.items():
        for split, values in splits.items():
            if len(values.cross) > 1:
                rows, columns = np.indices(values.cross.shape).reshape(2, -1)
                matrix = {"client": names.take(rows), "other": names.take(values.panel[columns])}
                constant = {"method": pa.repeat(label, len(rows)), "split": pa.repeat(split, len(rows))}
                parts.append(
                    pa.table(constant | matrix | {"score": pa.array(values.cross.ravel(), from_pandas=True)})
                )
    return pa.concat_tables(parts) if parts else None


def labels_table(federation: Federation) -> pa.Table:
    """How many training samples each client has of each class that it holds."""
    owners, classes = (
        np.repeat(np.arange(federation.clients), federation.train.sizes()),
        len(federation.classes),
    )
    pairs, counts = np.unique(owners * classes + federation.y[federation.train.numbers], return_counts=True)
    labels = np.array(federation.classes)[pairs % classes]
    return pa.table({"client": federation.names[pairs // classes], "label": labels, "samples": counts})

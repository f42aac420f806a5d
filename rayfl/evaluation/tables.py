"""The tables of a run folder that have a row for each scored client."""

import numpy as np
import pyarrow as pa

from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.records import ScoreColumns
from rayfl.simulation.job import Job
from rayfl.storage.run_state import RunState

_MATRIX_CELLS = 1_000_000

ScoresByLabel = dict[str, dict[str, Scores]]  # and then by split


def clients_table(
    scores: ScoresByLabel, job: Job, state: RunState, logged: dict[str, ScoreColumns]
) -> pa.Table:
    """`logged` has what the clients have logged, by label."""
    parts, federation = [], job.scored_federation
    visits, last_visit = state.visits[job.scored], state.last_visit[job.scored]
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
                **{name: _or_null(column, values.has_model) for name, column in measured.items()},
                "train_samples": federation.train.sizes(),
                "visits": visits,
                "staleness": pa.array(state.round - last_visit, mask=visits == 0),
                "new": job.is_new[job.scored],
                **{
                    f"log/{name}": _or_null(one, values.has_model)
                    for name, one in sorted(logged[label].items())
                },
            }
            parts.append(pa.table(columns))
    return pa.concat_tables(parts, promote_options="default")


def _or_null(column: Array, is_known: Array) -> pa.Array:
    return pa.array(np.where(is_known, column, np.nan), from_pandas=True)


def matrix_table(scores: ScoresByLabel, federation: Federation) -> pa.Table | None:
    """A[client, other], for the methods that give each client a model of its own.

    In a large federation it has the panel's clients alone.
    """
    parts, names = [], pa.array(federation.names)
    for label, splits in scores.items():
        for split, values in splits.items():
            if len(values.cross) > 1:
                listed = np.arange(federation.clients) if values.cross.size <= _MATRIX_CELLS else values.panel
                rows, columns = (
                    a.ravel() for a in np.meshgrid(listed, range(len(values.panel)), indexing="ij")
                )
                cells = pa.array(values.cross[rows, columns], from_pandas=True)
                matrix = {"client": names.take(rows), "other": names.take(values.panel[columns])}
                constant = {"method": pa.repeat(label, len(rows)), "split": pa.repeat(split, len(rows))}
                parts.append(pa.table(constant | matrix | {"score": cells}))
    return pa.concat_tables(parts) if parts else None


def labels_table(federation: Federation) -> pa.Table:
    """How many training samples each client has of each class that it holds."""
    clients, classes, counts = federation.class_counts()
    labels = np.array(federation.classes, str)[classes]
    return pa.table({"client": federation.names[clients], "label": labels, "samples": counts})

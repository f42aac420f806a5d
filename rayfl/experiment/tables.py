"""The columns of rounds.parquet and clients.parquet."""

import pyarrow as pa

from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.evaluation.metrics import Scores
from rayfl.simulation.checkpoints import Log

_COUNTS = ("round", "participants", "excluded", "bytes_up", "bytes_down")


def rounds_table(log: Log) -> pa.Table:
    """Evaluation columns are empty in the rounds that were not evaluated."""
    names = dict.fromkeys(name for row in log for name in row)
    schema = pa.schema([(name, pa.int64() if name in _COUNTS else pa.float64()) for name in names])
    return pa.Table.from_pylist(log, schema)


def clients_table(scores: dict[str, dict[str, Scores]], federation: Federation, visits: Array) -> pa.Table:
    """`scores` is by label, then by split."""
    parts = []
    for label, splits in scores.items():
        for split, values in splits.items():
            on_others, worst = values.on_others()
            measured = {"score": values.own, "loss": values.loss, "global": on_others, "worst": worst}
            columns = {
                "method": [label] * federation.clients,
                "client": federation.names,
                "split": [split] * federation.clients,
                "samples": values.samples,
                **{
                    name: pa.array(column, from_pandas=True) for name, column in measured.items()
                },  # NaN: empty
                "train_samples": federation.train.sizes(),
                "visits": visits,
            }
            parts.append(pa.table(columns))
    return pa.concat_tables(parts)

"""The log of the rounds: a row of numbers for each, which may also say who diverged."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from rayfl.config.schema import Experiment
from rayfl.core.notices import Caution
from rayfl.data.dataset import Array
from rayfl.evaluation.coverage import examples
from rayfl.storage.checkpoints import Log
from rayfl.storage.tables import rounds_table

# Lists of clients' indices. A row has one only if it is not empty.
EXCLUDED = "excluded_clients"
EXCLUDED_AT_THE_END = "excluded_from_conclude"
LOGGED = "logged_columns"  # the list of those that the method has logged, if it has
OWN_LOSS = "has_own_loss"  # True if `train_loss` is not the task's loss, and False if it is
NEXT_DIVERGED = "next_round_diverged"  # True in the last row of a run that went back to its best round
SHARED_METRICS = ("local", "pooled")  # that an evaluation takes of an algorithm's shared model too


def numbers_of(row: dict[str, Any]) -> dict[str, float | None]:
    return {name: value for name, value in row.items() if not isinstance(value, list | bool)}


def is_built_in(column: str, row: dict[str, Any]) -> bool:
    """Whether the row has the column from rayfl. A method may log its own `epsilon`, say."""
    return column in row and column not in row.get(LOGGED, ())


def score_columns(experiment: Experiment) -> set[str]:
    """Those that an evaluation may fill."""
    further = (f"central_{name}" for name in experiment.task.metrics[1:])
    names = (*experiment.metrics, "central", *further, *(f"shared_{name}" for name in SHARED_METRICS))
    return {f"{split}/{name}" for split in ("val", "test") for name in names}


def log_table(log: Log, clients: Array) -> pa.Table:
    table = rounds_table(list(map(numbers_of, log)))
    if any(EXCLUDED in row for row in log):
        names = [clients[row.get(EXCLUDED, [])].tolist() for row in log]
        table = table.append_column(EXCLUDED, pa.array(names, pa.list_(pa.string())))
    return table


def last_logged(log: Log) -> dict[str, float]:
    """The last value of each column that the method has logged."""
    return {name: row[name] for row in log for name in row.get(LOGGED, ())}


def kind_of_loss(log: Log) -> Literal["task", "own"] | None:
    """Release 1 did not record it."""
    if any(row.get(OWN_LOSS) for row in log):
        return "own"
    return "task" if all(OWN_LOSS in row for row in log) else None


def exclusion_cautions(log: Log, clients: Array) -> Iterator[Caution]:
    if counts := Counter(client for row in log for client in row.get(EXCLUDED, ())):
        each = np.array([f"{clients[client]} ({count})" for client, count in counts.most_common()])
        yield Caution(
            "Updates that diverged were left out of their rounds. The clients, and how often: "
            f"{examples(each)}. rounds.parquet lists them all in {EXCLUDED}."
        )
    if log and (last := log[-1].get(EXCLUDED_AT_THE_END)):
        who = examples(clients[last])
        yield Caution(f"These clients diverged after the last round, and keep their earlier state: {who}.")


def rounds_to_target(
    log: Log, target: float, is_due: Callable[[int], bool], is_scored: Callable[[dict[str, Any]], bool]
) -> tuple[dict[str, float], list[Caution]]:
    """As a fresh run would count them, even if `eval.every` has changed on a resume."""
    measures, cautions = {}, []
    for split in ("val", "test"):
        for row in (row for row in log if is_due(row["round"])):
            if not is_scored(row):
                text = (
                    f"The rounds to eval.target are unknown: round {row['round']} was played under another "
                    "eval.every, and has no scores. Run with another --out to count them."
                )
                cautions.append(Caution(text))
                break
            if row.get(f"{split}/pooled", -1) >= target:
                measures[f"rounds_to_{split}_target"] = float(row["round"])
                if is_built_in("simulated_seconds", row):
                    measures[f"simulated_seconds_to_{split}_target"] = row["simulated_seconds"]
                break
    return measures, cautions

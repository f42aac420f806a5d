"""Writes each method's scores to the run folder, as they come."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.evaluation.jackknife import Replicates, standard_error
from rayfl.evaluation.labels import ScoredModel, new_clients_label
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.records import ScoreColumns
from rayfl.evaluation.scoring import Scoring
from rayfl.evaluation.tables import clients_table, labels_table, matrix_table
from rayfl.runner.round_log import is_built_in
from rayfl.simulation.job import Job
from rayfl.storage.checkpoints import Log
from rayfl.storage.folder import RunFolder
from rayfl.storage.run_state import RunState
from rayfl.storage.summary import Results
from rayfl.storage.tables import write_table

_TOTALS = ("seconds", "bytes_up", "bytes_down")
_LATEST = ("epsilon", "noise_multiplier", "simulated_seconds")
_OBSERVED = [name for diagnostic in DIAGNOSTICS.entries.values() for name in diagnostic.round_metrics]
TRAINING_MEASURES = (
    *_TOTALS,
    *_LATEST,
    *(name + summary for name in _OBSERVED for summary in ("", "_min", "_max")),
    *("rounds_to_val_target", "rounds_to_test_target", "best_round"),
    *("simulated_seconds_to_val_target", "simulated_seconds_to_test_target"),
)


class Recorder:
    def __init__(self, job: Job, state: RunState, folder: RunFolder) -> None:
        self._job, self._state, self._folder = job, state, folder
        self._scores: dict[str, dict[str, Scores]] = {}
        self._tables: dict[str, list[pa.Table]] = {}
        self._logged: dict[str, ScoreColumns] = {}
        self._replicates: list[dict[str, object]] = []
        write_table(folder.labels, labels_table(job.scored_federation))

    def record(self, model: ScoredModel, scoring: Scoring, scores: dict[str, Scores]) -> Results:
        """The method's results; new clients' are under a label of their own."""
        job, folder, label = self._job, self._folder, model.label
        self._scores[label], self._logged[label] = scores, scoring.record.logged
        if not (model.is_personalized or model.is_shared):
            of_rounds = {name: values[job.scored] for name, values in self._state.logged.items()}
            self._logged[label] = of_rounds | scoring.record.logged
        write_table(folder.clients, clients_table(self._scores, job, self._state, self._logged))
        if (matrix := matrix_table(self._scores, job.scored_federation)) is not None:
            write_table(folder.matrix, matrix)
        for name, table in scoring.tables().items():
            self._tables.setdefault(name, []).append(
                table.add_column(0, "method", pa.repeat(label, len(table)))
            )
            write_table(
                folder.diagnostics / f"{name}.parquet",
                pa.concat_tables(self._tables[name], promote_options="default"),
            )
        results = {label: {split: values.metrics() for split, values in scores.items()}}
        if job.is_new.any():
            results[new_clients_label(label)] = {
                split: replace(v, counted=job.is_new[job.scored]).metrics() for split, v in scores.items()
            }
        return results

    def record_replicates(self, label: str, replicates: Replicates) -> dict[str, float]:
        """Of the method's test scores. It gives their standard errors."""
        if replicates:
            self._replicates += [
                {"method": label, "metric": name, "replicates": values.tolist()}
                for name, values in replicates.items()
            ]
            write_table(self._folder.jackknife, pa.Table.from_pylist(self._replicates))
        return {name: standard_error(values) for name, values in replicates.items()}

    def logged_means(self, label: str) -> dict[str, float]:
        """Of what the recorded method's clients have logged, over those that took part in the rounds."""
        counted = ~self._job.is_new[self._job.scored]
        known = {name: values[counted & ~np.isnan(values)] for name, values in self._logged[label].items()}
        return {name: float(values.mean()) for name, values in sorted(known.items()) if len(values)}


def training_measures(log: Log) -> dict[str, float]:
    """What the rounds add up to."""
    measures = {name: float(sum(row[name] for row in log)) for name in _TOTALS}
    for name in _LATEST:
        if log and is_built_in(name, log[-1]):
            measures[name] = log[-1][name]
    for name in _OBSERVED:
        if values := [row[name] for row in log if name in row]:
            measures |= {name: float(np.mean(values)), f"{name}_min": min(values), f"{name}_max": max(values)}
    return measures

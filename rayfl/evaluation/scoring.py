"""The driver's half of scoring: it hands out the clients, and gathers their scores."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from rayfl.data.dataset import Array
from rayfl.evaluation import jackknife
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.pooling import OwnOutputs
from rayfl.evaluation.records import ScoreColumns, ScoreRecord, columns_under
from rayfl.evaluation.score_task import ScoreTask
from rayfl.simulation.executor import Executor
from rayfl.simulation.job import Job
from rayfl.simulation.personalization import personal_cohorts
from rayfl.simulation.plan import Cohort, form_cohorts, task_count
from rayfl.storage.checkpoints import load_tensors, save_tensors
from rayfl.storage.run_state import RunState, short_hash

# Clients that have the same model are scored together, in groups of this many.
_GROUP_SIZE = 64


class Scoring:
    """The scores of one method, filled in a few clients at a time. It can be saved and taken up again."""

    def __init__(
        self,
        job: Job,
        personalizer: str | None,
        panel: Array,
        diagnostics: Sequence[Diagnostic] = (),
        is_shared: bool = False,
    ) -> None:
        """With `is_shared`, the global model is scored even if clients have models of their own.

        The `panel` has places among the scored clients.
        """
        self._job, self._clients, self._federation = job, job.scored, job.scored_federation
        self._personalizer = personalizer
        self._panel = panel
        self._diagnostics = diagnostics
        self._has_one_model = is_shared or not (job.has_personal_models or personalizer)
        self._is_done = np.zeros(len(self._clients), bool)
        self.record = ScoreRecord()
        # Only the final scoring has a panel.
        self._takes_replicates = len(panel) > 0 and len(self._clients) <= jackknife.MOST_CLIENTS

    @property
    def done(self) -> int:
        """How many clients have been scored."""
        return int(self._is_done.sum())

    @property
    def has_one_model(self) -> bool:
        """Whether all clients are scored with the shared model."""
        return self._has_one_model

    @property
    def diverged(self) -> Array:
        """The names of the clients that diverged as they made their models."""
        names, diverged = self._federation.names, self.record.diverged
        return names[:0] if diverged is None else names[diverged]

    def save(self, path: Path) -> None:
        columns = self.record.to_columns() | {"done": self._is_done, "panel": self._panel}
        for split, scores in self.record.splits.items():
            if outputs := [scores.outputs[client] for client in sorted(scores.outputs)]:
                columns[f"outputs/{split}"] = np.concatenate(outputs)
        save_tensors(path, {name: torch.from_numpy(array) for name, array in columns.items()})

    def load(self, path: Path) -> None:
        columns = {name: tensor.numpy() for name, tensor in load_tensors(path).items()}
        self.record = ScoreRecord.from_columns(columns, [diagnostic.name for diagnostic in self._diagnostics])
        self._is_done = columns["done"]
        # Release 1 took none, and all clients must have them or none.
        self._takes_replicates &= any(scores.replicates for scores in self.record.splits.values())
        for split, outputs in columns_under(columns, "outputs").items():
            sizes = self._federation.splits[split].sizes() * self._is_done
            parts = np.split(outputs, sizes.cumsum()[:-1])
            self.record.splits[split].outputs = {c: part for c, part in enumerate(parts) if len(part)}

    def advance(self, state: RunState, executor: Executor) -> Iterator[None]:
        """Score the clients that are still missing, pausing after each task. `state` does not change."""
        job, clients, panel = self._job, len(self._clients), self._clients[self._panel]
        if self._has_one_model:
            cohorts = form_cohorts(self._clients, self._federation.train.sizes(), _GROUP_SIZE)
        else:
            cohorts = personal_cohorts(job, self._personalizer)
        cohorts = [cohort for cohort in cohorts if not self._is_done[self._clients.searchsorted(cohort[0])]]

        # Quick work goes out in as few tasks as the workers and memory allow, and slow work by cohorts.
        is_own_data_only = self._personalizer is None and not len(self._panel)
        is_quick = not self._diagnostics and (self._has_one_model or is_own_data_only)
        state_bytes = 0 if self._has_one_model else state.clients.largest
        count = len(cohorts)
        if is_quick:
            count = min(count, max(executor.workers, task_count(clients, state_bytes)))
        shares = [cohorts[start::count] for start in range(count)]

        def task(share: list[Cohort]) -> ScoreTask:
            saved = {} if self._has_one_model and is_quick else state.saved_by(_members(share))
            return ScoreTask(
                share,
                saved,
                self._personalizer,
                panel,
                self._diagnostics,
                self._has_one_model,
                self._takes_replicates,
            )

        for share, part in zip(shares, executor.map(map(task, shares), state.broadcast), strict=True):
            places = self._clients.searchsorted(_members(share)).tolist()
            self.record.place(part, places, clients)
            self._is_done[places] = True
            yield

    def scores(self) -> dict[str, Scores]:
        """By split. The metrics count the clients that took part in training."""
        federation, blocks, scores = self._federation, self._federation.jackknife_block, {}
        for split in federation.held_out:
            found, rows = self.record.splits[split], federation.splits[split]
            outputs = OwnOutputs(self._job.network.task, found.outputs, rows, federation.y)
            scores[split] = Scores(
                own=found.own,
                loss=found.loss,
                samples=rows.sizes(),
                panel=self._panel,
                cross=found.own[None, self._panel] if found.cross is None else found.cross,
                counted=~self._job.is_new[self._clients],
                further=dict(sorted(found.metrics.items())) | self._diagnostic_metrics(split),
                task_metrics=self._job.network.task.metrics,
                untrained=None if self._has_one_model else federation.train.sizes() == 0,
                outputs=outputs if found.outputs else None,
                share=federation.clients / (self._job.federation.clients - len(self._job.faulty)),
                client_replicates=found.replicates,
                blocks=blocks[rows.numbers] if found.replicates and blocks is not None else None,
            )
        return scores

    def tables(self) -> dict[str, pa.Table]:
        """By diagnostic, for those that give more than metrics."""
        scores, tables = self.scores(), {}
        for diagnostic in self._diagnostics:
            columns = self.record.diagnostics.get(diagnostic.name, {})
            if (table := diagnostic.table(columns, scores, self._federation)) is not None:
                tables[diagnostic.name] = table
        return tables

    def fingerprint(self) -> str:
        """A hash of every scored client's personalized model."""
        assert self.record.digests is not None
        return short_hash(self.record.digests.tobytes())

    def _diagnostic_metrics(self, split: str) -> ScoreColumns:
        metrics: ScoreColumns = {}
        for diagnostic in self._diagnostics:
            columns = columns_under(self.record.diagnostics.get(diagnostic.name, {}), split)
            metrics |= {name: column for name, column in columns.items() if column.ndim == 1}
        return metrics


def _members(cohorts: list[Cohort]) -> Cohort:
    return tuple(client for cohort in cohorts for client in cohort)

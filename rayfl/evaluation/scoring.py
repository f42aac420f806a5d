"""Scores a run's models on every client, after personalizing them if asked. The state never changes."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rayfl.data.dataset import Array
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.records import ScoreColumns, put, under
from rayfl.evaluation.score_task import ScoreTask
from rayfl.simulation.executor import Executor
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Cohort, form_cohorts, task_count
from rayfl.storage.run_state import RunState, short_hash

# Clients that have the same model are scored together, in groups of this many.
_GROUP_SIZE = 64


class Scoring:
    """The scores of one method, filled in a few clients at a time. `sheet` can be saved and resumed."""

    def __init__(
        self,
        job: Job,
        label: str | None,
        panel: Array,
        diagnostics: Sequence[Diagnostic] = (),
        sheet: ScoreColumns | None = None,
        shared: bool = False,
    ) -> None:
        """With `shared`, no client has its private weights."""
        self._is_shared = shared or not (job.has_personal_models or label)
        self._job = job
        self._label = label
        self._panel = panel
        self._diagnostics = diagnostics
        self.sheet = sheet or {"done": np.zeros(job.federation.clients, bool), "panel": panel}

    @property
    def done(self) -> int:
        return int(self.sheet["done"].sum())

    def advance(self, state: RunState, executor: Executor) -> Iterator[None]:
        """Score the clients that are still missing, pausing after each task."""
        job, clients = self._job, self._job.federation.clients
        is_shared = self._is_shared
        size = job.personal_cohort_size if self._label else _GROUP_SIZE if is_shared else job.cohort_size
        groups = form_cohorts(np.arange(clients), job.federation.train.sizes(), size)
        groups = [group for group in groups if not self.sheet["done"][group[0]]]
        # Quick work goes out in as few tasks as the workers and memory allow, and slow work by cohorts.
        is_quick = not self._diagnostics and (is_shared or (self._label is None and not len(self._panel)))
        fewest = max(executor.workers, task_count(clients, 0 if is_shared else state.clients.largest))
        count = min(fewest, len(groups)) if is_quick else len(groups)
        shares = [groups[start::count] for start in range(count)]

        def task(share: list[Cohort]) -> ScoreTask:
            saved = {} if is_shared and is_quick else state.saved_by(_members(share))
            return ScoreTask(share, saved, self._label, self._panel, self._diagnostics, is_shared)

        for share, rows in zip(shares, executor.map(map(task, shares), state.broadcast), strict=True):
            members = _members(share)
            put(self.sheet, clients, members, rows | {"done": np.ones(len(members), bool)})
            yield

    def scores(self) -> dict[str, Scores]:
        """By split. The metrics count the clients that took part in training."""
        federation, scores = self._job.federation, {}
        for split in federation.held_out:
            own, loss = self.sheet[f"{split}/own"], self.sheet[f"{split}/loss"]
            cross = self.sheet.get(f"{split}/cross", own[None, self._panel])
            further = under(self.sheet, f"{split}/metric/") | {
                name: column
                for diagnostic in self._diagnostics
                for name, column in under(self.sheet, f"{diagnostic.name}/{split}/").items()
                if column.ndim == 1
            }
            sizes = federation.splits[split].sizes()
            scores[split] = Scores(own, loss, sizes, self._panel, cross, ~self._job.is_new, further)
        return scores

    def tables(self) -> dict[str, pa.Table]:
        """By diagnostic, for those that give more than metrics."""
        scores, federation = self.scores(), self._job.federation
        tables = {
            d.name: d.table(under(self.sheet, f"{d.name}/"), scores, federation) for d in self._diagnostics
        }
        return {name: table for name, table in tables.items() if table is not None}

    def fingerprint(self) -> str:
        """A hash of every client's personalized model."""
        return short_hash(self.sheet["digest"].tobytes())


def _members(groups: list[Cohort]) -> Cohort:
    return tuple(client for group in groups for client in group)

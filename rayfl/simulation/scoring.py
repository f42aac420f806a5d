"""Scores a run's models on every client, after personalizing them if asked. The state never changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rayfl.core.errors import DivergenceError
from rayfl.core.tensors import Tensors, digest, first_not_finite
from rayfl.data.dataset import Array
from rayfl.engine.client import EngineClient
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic, Subject
from rayfl.evaluation.diagnostics.epochs import Epochs
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.scoring import score_clients
from rayfl.evaluation.sheet import Sheet, put, sheet_of, under
from rayfl.simulation.executor import Executor
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Cohort, form_cohorts, task_count
from rayfl.simulation.state import Broadcast, RunState, short_hash
from rayfl.simulation.worker import Worker

# Clients that have the same model are scored together, in groups of this many.
_GROUP_SIZE = 64


@dataclass(frozen=True)
class ScoreTask:
    """Scores each client's model on its own data and on the panel's."""

    groups: list[Cohort]
    saved: dict[int, Tensors]
    label: str | None  # of a personalizer
    panel: Array
    diagnostics: Sequence[Diagnostic]

    def __call__(self, worker: Worker, broadcast: Broadcast) -> Sheet:
        if self.label is not None:
            return self._personalized(worker, broadcast, self.label)
        job = worker.job
        sheet = {} if job.private else self._shared(worker, broadcast)
        if job.private or self.diagnostics:
            occasion, rows = worker.occasion(broadcast, 0, job.training), []
            for cohort in self.groups:
                for client in worker.clients(occasion, cohort, self.saved):
                    rows.append(self._row(worker, client, client.weights, client.weights, bool(job.private)))
            sheet |= sheet_of(rows)
        return sheet

    def _shared(self, worker: Worker, broadcast: Broadcast) -> Sheet:
        network, federation, sheet = worker.job.network, worker.job.federation, {}
        network.load(broadcast.weights)
        for split in federation.held_out:
            parts = [
                score_clients(network, federation, split, np.array(g), worker.device) for g in self.groups
            ]
            sheet[f"{split}/own"], sheet[f"{split}/loss"] = np.concatenate(parts, axis=1)
        return sheet

    def _personalized(self, worker: Worker, broadcast: Broadcast, label: str) -> Sheet:
        job, stage = worker.job, worker.job.personalizations[label]
        worker, rows = worker.personalizing(label), []
        occasion = worker.occasion(
            Broadcast(stage.rename(broadcast.weights), broadcast.extras),
            0,
            stage.method.training(job.training),
        )
        occasion = replace(occasion, keeps_epochs=any(isinstance(d, Epochs) for d in self.diagnostics))
        saved = {client: stage.rename(tensors, "weights/") for client, tensors in self.saved.items()}
        for cohort in self.groups:
            clients = worker.clients(occasion, cohort, saved)
            starts = [client.weights for client in clients]
            worker.run(stage.method.personalize, occasion, [client for client in clients if client.samples])
            for client, start in zip(clients, starts, strict=True):
                fault = first_not_finite(client.weights)
                if fault and job.on_divergence == "stop":
                    raise DivergenceError(
                        f"client {job.federation.names[client.index]} diverged under {label}: tensor "
                        f"{fault} is not finite. Lower its lr, or set on_divergence: exclude to go on."
                    )
                weights = start if fault else client.weights
                outcome = {
                    "diverged": np.array(bool(fault)),
                    "digest": np.frombuffer(digest(weights), np.uint8),
                }
                rows.append(outcome | self._row(worker, client, start, weights, is_scored=True))
        return sheet_of(rows)

    def _row(
        self, worker: Worker, client: EngineClient, start: Tensors, weights: Tensors, is_scored: bool
    ) -> Sheet:
        job = worker.job
        job.network.load(weights)
        subject = Subject(
            *(job.network, job.federation, worker.device, job.seed, self.panel),
            *(client.index, client.state, weights, start, client.epoch_weights),
        )
        row = subject.scores() if is_scored else {}
        for diagnostic in self.diagnostics:
            row |= {f"{diagnostic.name}/{key}": value for key, value in diagnostic.measure(subject).items()}
        return row


class Scoring:
    """The scores of one method, filled in a few clients at a time. `sheet` can be saved and resumed."""

    def __init__(
        self,
        job: Job,
        label: str | None,
        panel: Array,
        diagnostics: Sequence[Diagnostic] = (),
        sheet: Sheet | None = None,
    ) -> None:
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
        is_shared = not job.private and self._label is None
        size = _GROUP_SIZE if is_shared else job.cohort_size
        groups = form_cohorts(np.arange(clients), job.federation.train.sizes(), size)
        groups = [group for group in groups if not self.sheet["done"][group[0]]]
        # Quick work goes out in as few tasks as the workers and memory allow, and slow work by cohorts.
        is_quick = not self._diagnostics and (is_shared or (self._label is None and not len(self._panel)))
        fewest = max(executor.workers, task_count(clients, 0 if is_shared else state.clients.largest))
        count = min(fewest, len(groups)) if is_quick else len(groups)
        shares = [groups[start::count] for start in range(count)]

        def task(share: list[Cohort]) -> ScoreTask:
            saved = {} if is_shared and is_quick else state.saved_by(_members(share))
            return ScoreTask(share, saved, self._label, self._panel, self._diagnostics)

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
            further = {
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

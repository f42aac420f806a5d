"""Scores a run's models on every client, after personalizing them if asked. The state never changes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rayfl.core.errors import DivergenceError
from rayfl.core.methods import Personalizer
from rayfl.core.tensors import Tensors, digest, first_not_finite
from rayfl.data.dataset import Array
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.scoring import score_clients
from rayfl.simulation.executor import Executor
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Cohort, form_cohorts
from rayfl.simulation.state import Broadcast, RunState, short_hash
from rayfl.simulation.worker import Worker

# Clients that have the same model are scored together, in groups of this many.
_GROUP_SIZE = 64

# Named columns, each with a row per client.
Sheet = dict[str, Array]


@dataclass(frozen=True)
class SharedScoreTask:
    """Scores the server's model."""

    groups: list[Cohort]

    def __call__(self, worker: Worker, broadcast: Broadcast) -> Sheet:
        network, federation = worker.job.network, worker.job.federation
        network.load(broadcast.weights)
        sheet = {}
        for split in federation.held_out:
            parts = [
                score_clients(network, federation, split, np.array(g), worker.device) for g in self.groups
            ]
            sheet[f"{split}/own"], sheet[f"{split}/loss"] = np.concatenate(parts, axis=1)
        return sheet


@dataclass(frozen=True)
class PersonalScoreTask:
    """Scores each client's own model, on its own data and on the panel's."""

    groups: list[Cohort]
    saved: dict[int, Tensors]
    personalizer: Personalizer | None
    panel: Array

    def __call__(self, worker: Worker, broadcast: Broadcast) -> Sheet:
        job, method = worker.job, self.personalizer
        occasion = worker.occasion(broadcast, 0, method.training(job.training) if method else job.training)
        rows = []
        for cohort in self.groups:
            clients = worker.clients(occasion, cohort, self.saved)
            starts = [client.weights for client in clients]
            if method:
                worker.run(method.personalize, occasion, clients)
            rows += [
                self._row(worker, c.index, start, c.weights) for c, start in zip(clients, starts, strict=True)
            ]
        return {column: np.array([row[column] for row in rows]) for column in rows[0]}

    def _row(self, worker: Worker, client: int, start: Tensors, weights: Tensors) -> Sheet:
        job = worker.job
        row: Sheet = {}
        if self.personalizer:
            fault = first_not_finite(weights)
            if fault and job.on_divergence == "stop":
                raise DivergenceError(
                    f"client {job.federation.names[client]} diverged under {self.personalizer.title}: tensor "
                    f"{fault} is not finite. Lower its lr, or set on_divergence: exclude to go on."
                )
            weights = start if fault else weights
            row |= {"diverged": np.array(bool(fault)), "digest": np.frombuffer(digest(weights), np.uint8)}
        job.network.load(weights)
        others = self.panel != client
        for split in job.federation.held_out:
            everyone = np.append(client, self.panel[others])
            scores, losses = score_clients(job.network, job.federation, split, everyone, worker.device)
            cross = np.full(len(self.panel), scores[0])
            cross[others] = scores[1:]
            row |= {f"{split}/own": scores[0], f"{split}/loss": losses[0], f"{split}/cross": cross}
        return row


class Scoring:
    """The scores of one method, filled in a few clients at a time. `sheet` can be saved and resumed."""

    def __init__(
        self, job: Job, personalizer: Personalizer | None, panel: Array, sheet: Sheet | None = None
    ) -> None:
        self._job = job
        self._personalizer = personalizer
        self._panel = panel
        self.sheet = sheet or {"done": np.zeros(job.federation.clients, bool), "panel": panel}

    @property
    def done(self) -> int:
        return int(self.sheet["done"].sum())

    def advance(self, state: RunState, executor: Executor) -> Iterator[None]:
        """Score the clients that are still missing, pausing after each task."""
        job, everyone = self._job, np.arange(self._job.federation.clients)
        is_shared = not job.private and self._personalizer is None
        groups = form_cohorts(
            everyone, job.federation.train.sizes(), _GROUP_SIZE if is_shared else job.cohort_size
        )
        groups = [group for group in groups if not self.sheet["done"][group[0]]]
        # Quick work goes out in one task per worker, and slow work a cohort at a time.
        is_quick = is_shared or (self._personalizer is None and not len(self._panel))
        count = min(executor.workers, len(groups)) if is_quick else len(groups)
        shares = [groups[start::count] for start in range(count)]

        def task(share: list[Cohort]) -> SharedScoreTask | PersonalScoreTask:
            if is_shared:
                return SharedScoreTask(share)
            return PersonalScoreTask(share, state.saved_by(_members(share)), self._personalizer, self._panel)

        for share, rows in zip(shares, executor.map(map(task, shares), state.broadcast), strict=True):
            members = list(_members(share))
            for column, values in rows.items():
                if column not in self.sheet:
                    self.sheet[column] = np.zeros((len(everyone), *values.shape[1:]), values.dtype)
                self.sheet[column][members] = values
            self.sheet["done"][members] = True
            yield

    def scores(self) -> dict[str, Scores]:
        """By split."""
        federation, scores = self._job.federation, {}
        for split in federation.held_out:
            own, loss = self.sheet[f"{split}/own"], self.sheet[f"{split}/loss"]
            cross = self.sheet.get(f"{split}/cross", own[None, self._panel])
            scores[split] = Scores(own, loss, federation.splits[split].sizes(), self._panel, cross)
        return scores

    def fingerprint(self) -> str:
        """A hash of every client's personalized model."""
        return short_hash(self.sheet["digest"].tobytes())


def _members(groups: list[Cohort]) -> Cohort:
    return tuple(client for group in groups for client in group)

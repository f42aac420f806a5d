"""The clients' half of a round: a task trains part of the round's tree, and returns one partial sum."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rayfl.core.errors import DivergenceError
from rayfl.core.randomness import seed_of
from rayfl.core.tensors import Tensors, copied, first_not_finite
from rayfl.core.transfers import download_in_place
from rayfl.core.uploads import Totals
from rayfl.data.dataset import Array
from rayfl.engine.client import EngineClient, RoundContext, RoundObserver
from rayfl.simulation.aggregation import Aggregator
from rayfl.simulation.common_fit import suits_common_fit, sum_of_common_fit
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Cohort, Tree
from rayfl.simulation.updates import UPDATE
from rayfl.simulation.worker import Worker
from rayfl.storage.run_state import Broadcast
from rayfl.storage.saved_states import SavedState
from rayfl.storage.shared_memory import SharedSlot
from rayfl.storage.shared_states import share_state


@dataclass
class PartialSum:
    totals: Totals = field(default_factory=Totals)
    observations: Totals = field(default_factory=Totals)  # the server never sees these
    saved: dict[int, SavedState] = field(default_factory=dict)  # the clients' new states
    loss_sum: float = 0.0
    samples_seen: int = 0
    hits: float = 0.0
    predicted: int = 0
    has_own_loss: bool = False
    logged: dict[int, dict[str, float]] = field(default_factory=dict)  # by client
    bytes_up: int = 0
    excluded: dict[int, str] = field(default_factory=dict)  # why, by client

    def include(self, client: EngineClient, aggregator: Aggregator, slot: SharedSlot | None = None) -> None:
        for key, upload in client.uploads.items():
            aggregator.add(self.totals, client.index, key, upload)
            self.bytes_up += upload.size_in_bytes()
        for key, upload in client.observations.items():
            self.observations.add(client.index, key, upload)
        state = client.to_save()
        # One that is not finite stays here, for `is_finite` to find.
        can_share = slot and all(t.is_cpu for t in state.values()) and not first_not_finite(state)
        shared = share_state(slot, state) if slot and can_share else None
        self.saved[client.index] = shared or copied(state, None)
        self.loss_sum += client.loss_sum
        self.samples_seen += client.samples_seen
        self.hits += client.hits
        self.predicted += client.predicted
        self.has_own_loss |= client.has_own_loss
        if client.log:
            self.logged[client.index] = client.logged()

    def add(self, other: "PartialSum") -> "PartialSum":
        self.totals.merge(other.totals)
        self.observations.merge(other.observations)
        self.saved |= other.saved
        self.loss_sum += other.loss_sum
        self.samples_seen += other.samples_seen
        self.hits += other.hits
        self.predicted += other.predicted
        self.has_own_loss |= other.has_own_loss
        self.logged |= other.logged
        self.bytes_up += other.bytes_up
        self.excluded |= other.excluded
        return self

    def read_only(self) -> "PartialSum":
        """Itself, with its tensors marked so that adding to it makes new ones."""
        for total in (*self.totals.sums.values(), *self.observations.sums.values()):
            total.is_borrowed = True
        return self

    def owned(self) -> "PartialSum":
        """Itself, with copies in place of the tensors that it only reads. It must have no states."""
        self.totals.copy_borrowed()
        self.observations.copy_borrowed()
        return self

    def on_cpu(self) -> "PartialSum":
        """Itself, after one download of all that lay on a GPU."""
        download_in_place([*self.totals.holders(), *self.observations.holders(), *self._held_states()])
        return self

    def is_finite(self) -> bool:
        states_are_finite = not any(map(first_not_finite, self._held_states()))
        return math.isfinite(self.loss_sum) and states_are_finite and self.totals.is_finite()

    def _held_states(self) -> list[Tensors]:
        return [state for state in self.saved.values() if isinstance(state, dict)]


@dataclass(frozen=True)
class TrainTask:
    round: int
    tree: Tree
    saved: dict[int, SavedState]
    stragglers: dict[int, float] = field(default_factory=dict)
    rows: dict[int, Array] = field(default_factory=dict)
    observers: Sequence[RoundObserver] = ()
    concludes: bool = False  # whether this is the algorithm's closing phase, and not a round
    earlier_visits: int = 0  # of these clients in this round
    slots: dict[int, SharedSlot] = field(default_factory=dict)  # for the new states, by client

    def __call__(self, worker: Worker, broadcast: Broadcast) -> PartialSum:
        job = worker.job
        training = job.training if self.concludes else job.training.in_round(self.round, job.rounds)
        context = worker.context(broadcast, self.round, training)
        context = replace(context, observers=self.observers, stragglers=self.stragglers)
        if self.earlier_visits:
            context = replace(context, seed=seed_of(job.seed, "visit", self.earlier_visits))
        # Checking each of many single clients would take as long as adding it. A GPU would be waited for.
        depth = 0 if job.keeps_clients_apart or worker.device.type != "cpu" else math.inf
        return self.tree.fold(partial(self._checked, worker, context), PartialSum.add, depth)

    def _checked(self, worker: Worker, context: RoundContext, part: Tree) -> PartialSum:
        def trained(checks_each: bool) -> PartialSum:
            return part.fold(
                lambda leaf: self._train(worker, context, leaf.clients, checks_each), PartialSum.add
            ).on_cpu()

        # One NaN spoils a sum, so checking the sum checks every update, at a fraction of the cost.
        if common := self._by_common_fit(worker, context, part):
            return common
        result = trained(checks_each=False)
        return result if result.is_finite() else trained(checks_each=True)

    def _by_common_fit(self, worker: Worker, context: RoundContext, part: Tree) -> PartialSum | None:
        job = worker.job
        if self.concludes or self.rows or not suits_common_fit(job, context):
            return None
        if not (found := sum_of_common_fit(worker, context, part, self.saved, self.slots)):
            return None
        samples = context.training.epochs * int(job.federation.train.sizes(np.array(part.clients)).sum())
        result = PartialSum(found.totals, saved=found.saved, loss_sum=found.loss_sum, samples_seen=samples)
        result.bytes_up = part.size * found.bytes_up
        result.has_own_loss = context.training.flooding is not None
        if job.network.predicts_classes:
            result.hits, result.predicted = found.hits, samples
        return result

    def _train(self, worker: Worker, context: RoundContext, cohort: Cohort, checks_each: bool) -> PartialSum:
        job, algorithm = worker.job, worker.job.algorithm
        result = PartialSum(Totals(borrows=job.keeps_clients_apart))

        def upload(client: EngineClient) -> None:
            finish_uploads(job, client, context, self.concludes)
            if checks_each and (fault := _first_not_finite(client)):
                who = f"client {job.federation.names[client.index]}"
                result.excluded[client.index] = f"{who} diverged in round {self.round}: {fault} is not finite"
            else:
                result.include(client, job.aggregator, self.slots.get(client.index))
            client.release()

        clients = worker.clients(context, cohort, self.saved, self.rows)
        worker.run(algorithm.conclude if self.concludes else algorithm.train, context, clients, then=upload)
        if result.excluded and job.on_divergence == "stop":
            raise DivergenceError(
                f"{result.excluded[min(result.excluded)]}. "
                "Lower train.lr, or set on_divergence: exclude to leave it out."
            )
        result.totals.settle()
        return result


@dataclass(frozen=True)
class TreeWork:
    """A tree of clients to train. The executor chooses where to cut it."""

    tree: Tree
    task_of: Callable[[Tree], TrainTask]  # a subtree's
    keep: Callable[[Mapping[int, SavedState]], None]  # takes the clients' new states as they are made
    state_bytes: int  # expected of one client


def finish_uploads(job: Job, client: EngineClient, context: RoundContext, concludes: bool = False) -> None:
    """Once the client has trained: its weights, unless it has sent them, and then the client-side steps."""
    if not concludes and "weights" not in client.uploads:
        client.send_weights(weight=job.algorithm.weight(client))
    for step in job.steps_of(concludes):
        client.uploads = step.on_client(client, client.uploads, context.weights)


def _first_not_finite(client: EngineClient) -> str | None:
    for key, upload in client.uploads.items():
        if name := first_not_finite(upload.formed()):
            if key == UPDATE:
                return "its update"
            return f"tensor {name}" if key == "weights" else f"tensor {name} of the upload {key!r}"
    if name := first_not_finite(client.to_save()):
        return f"its saved tensor {name}"
    return None if math.isfinite(client.loss_sum) else "its loss"

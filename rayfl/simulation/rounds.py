"""The driver's half of a round. Each line of this outline is a seam, with a component of the job on it.

who takes part, and from which model     job.sampler
train                                    job.algorithm.train
the updates' client-side steps           job.update_steps
combine                                  job.aggregator
the server-side steps                    job.update_steps
the algorithm's update                   job.algorithm.update
commit
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TypeVar

import numpy as np

from rayfl.core.errors import DivergenceError, RunError
from rayfl.core.randomness import seed_of, seed_python, seed_torch
from rayfl.core.server import Server
from rayfl.core.tensors import Tensors, copied, first_not_finite, flatten, size_in_bytes, unflatten
from rayfl.core.uploads import Totals
from rayfl.data.dataset import Array
from rayfl.engine.client import RoundObserver
from rayfl.simulation.client_losses import measure_losses
from rayfl.simulation.executor import Executor
from rayfl.simulation.job import Job
from rayfl.simulation.participation import Group, Selection
from rayfl.simulation.plan import Cohort, Tree, form_cohorts
from rayfl.simulation.training import PartialSum, TrainTask, TreeWork
from rayfl.storage.client_store import ClientStore
from rayfl.storage.run_state import Broadcast, RunState

T = TypeVar("T")


@dataclass(frozen=True)
class RoundReport:
    row: dict[str, float | None]  # for rounds.parquet
    exclusions: dict[int, str]  # why each of these clients was left out
    logged: list[str]  # the columns of `row` that the method has logged
    renamed: dict[str, str]  # the entries whose names were taken, and their columns
    has_own_loss: bool  # whether `train_loss` is anything but the task's loss


@dataclass(frozen=True)
class _Outcome:
    """What a round has made, before it is committed. The clients' new states are drafts in their store."""

    broadcast: Broadcast
    server: Tensors
    included: Array  # the participants whose uploads count
    total: PartialSum = field(default_factory=PartialSum)
    reply_bytes: int = 0
    log: dict[str, float] = field(default_factory=dict)

    @property
    def exclusions(self) -> dict[int, str]:
        return dict(sorted(self.total.excluded.items()))


def first_state(job: Job, clients: ClientStore | None = None) -> RunState:
    """The state before round 1. Without a store of `clients`, their states stay in memory."""
    shared = copied({name: tensor for name, tensor in job.initial.items() if name not in job.private})
    server = Server(job.network.layout, job.federation.clients, shared, rounds=job.rounds)
    job.algorithm.start(server)
    for step in job.update_steps:
        step.start(server)
    broadcast = Broadcast(server.weights, flatten(server.broadcast))
    visits, last_visit = np.zeros((2, job.federation.clients), np.int64)
    if clients is None:
        clients = ClientStore(len(visits))
    return RunState(0, broadcast, flatten(server.state), visits, last_visit, clients)


def run_round(
    job: Job,
    state: RunState,
    executor: Executor,
    observers: Sequence[RoundObserver] = (),
    reserved: Collection[str] = (),
) -> RoundReport:
    """Advance `state` by one round. If anything fails, it is left as it was.

    `reserved` has the columns that the caller may add to the row.
    """
    started, round = time.perf_counter(), state.round + 1
    selection = job.sampler.select(state, partial(measure_losses, state, executor))
    broadcast_bytes = state.broadcast.nbytes
    outcome = _exchange(job, state, executor, selection, observers, concludes=False)
    total, included = outcome.total, outcome.included

    returning = included[state.visits[included] > 0]
    staleness = float(np.mean(round - state.last_visit[returning])) if len(returning) else None
    state.round = round  # first, so that an interrupt among these lines leaves the log a round behind
    state.broadcast, state.server, state.schedule = outcome.broadcast, outcome.server, selection.schedule
    state.note_visits(included)
    state.clients.commit()
    state.note_logged(total.logged)

    bytes_down = selection.downloads * broadcast_bytes + outcome.reply_bytes
    row: dict[str, float | None] = {
        "round": round,
        "seconds": time.perf_counter() - started,
        "participants": len(selection.participants),
        "excluded": len(total.excluded),
        "train_loss": total.loss_sum / total.samples_seen if total.samples_seen else None,
        **({"train_accuracy": total.hits / total.predicted} if total.predicted else {}),
        "bytes_up": total.bytes_up if selection.communicates else 0,
        "bytes_down": bytes_down if selection.communicates else 0,
        "staleness": staleness,
    }
    for observer in observers:
        row |= observer.round_columns(total.observations)
    row |= selection.columns
    for step in job.update_steps:
        row |= step.columns(state)
    logged, renamed = [], {}
    for side, values in (("server", outcome.log), ("client", _means(total.logged))):
        for name, value in values.items():
            column = name
            if name in row or name in reserved or name == "train_accuracy":
                column = renamed[f"{side}.log[{name!r}]"] = f"{side}_{name}"
            row[column] = value
            logged.append(column)
    return RoundReport(row, outcome.exclusions, logged, renamed, total.has_own_loss)


def _means(by_client: dict[int, dict[str, float]]) -> dict[str, float]:
    """Each name's mean over the clients that have logged it."""
    values: dict[str, list[float]] = {}
    for _, logged in sorted(by_client.items()):
        for name, value in logged.items():
            values.setdefault(name, []).append(value)
    return {name: sum(own) / len(own) for name, own in values.items()}


def conclude(job: Job, state: RunState, executor: Executor) -> dict[int, str]:
    """The algorithm's closing phase, on every client that could have taken part. It gives the exclusions."""
    everyone = job.sampler.selection_of(np.sort(job.sampler.eligible), state)
    outcome = _exchange(job, state, executor, everyone, (), concludes=True)
    state.broadcast, state.server, state.is_concluded = outcome.broadcast, outcome.server, True
    state.clients.commit()
    state.note_logged(outcome.total.logged)
    return outcome.exclusions


def _exchange(
    job: Job,
    state: RunState,
    executor: Executor,
    selection: Selection,
    observers: Sequence[RoundObserver],
    concludes: bool,
) -> _Outcome:
    """The selected clients train, and the server updates. Nothing is committed."""
    state.clients.discard_drafts()
    needs_updates = not any(step.acts_without_updates for step in job.steps_of(concludes))
    if needs_updates and not selection.groups:  # no one has come, so the round passes and nothing changes
        return _Outcome(state.broadcast, state.server, selection.participants)

    sums = (_train(job, state, executor, group, observers, concludes) for group in selection.groups)
    total = reduce(PartialSum.add, sums) if selection.groups else PartialSum()
    included = selection.participants
    if total.excluded:
        included = included[~np.isin(included, list(total.excluded))]
    if needs_updates and not len(included):
        first = total.excluded[min(total.excluded)]
        raise DivergenceError(f"every participant diverged; {first}. Lower train.lr.")

    server = _update_server(job, state, total.totals, included, concludes)
    broadcast, kept = Broadcast(server.weights, flatten(server.broadcast)), flatten(server.state)
    replies = {client: flatten({"state": flatten(reply)}) for client, reply in server.replies.items()}
    for tensors in (broadcast.weights, broadcast.extras, kept, *replies.values()):
        if name := first_not_finite(tensors):
            raise DivergenceError(
                f"the server's update diverged in round {server.round}: tensor {name} is not finite"
            )
    log = {str(name): float(value) for name, value in server.log.items()}
    for client, reply in replies.items():
        state.clients.draft({client: state.clients.drafted(client) | copied(reply)})
    return _Outcome(broadcast, kept, included, total, sum(map(size_in_bytes, replies.values())), log)


def _train(
    job: Job,
    state: RunState,
    executor: Executor,
    group: Group,
    observers: Sequence[RoundObserver],
    concludes: bool,
) -> PartialSum:
    """The sum of a group's uploads. The clients' new states become drafts as they arrive."""
    # Before any client has trained, a state is taken to be as large as the model.
    state_bytes = state.clients.largest if state.round and not concludes else size_in_bytes(job.initial)
    # Taken now, since a task that runs again must not meet the drafts that it has made itself.
    drafted = {c: state.clients.drafted(c) for c in group.clients.tolist()} if group.earlier_visits else None

    def task(part: Tree) -> TrainTask:
        return TrainTask(
            round=state.round + 1,
            tree=part,
            saved=state.saved_by(part.clients) if drafted is None else {**_only(part.clients, drafted)},
            stragglers=_only(part.clients, group.stragglers),
            rows=_only(part.clients, group.rows),
            observers=observers,
            concludes=concludes,
            earlier_visits=group.earlier_visits,
        )

    return executor.train(
        TreeWork(_plan(job, group), task, state.clients.draft, state_bytes), group.broadcast
    )


def _only(clients: Cohort, by_client: dict[int, T]) -> dict[int, T]:
    return {client: by_client[client] for client in clients if client in by_client}


def _plan(job: Job, group: Group) -> Tree:
    sizes = job.federation.train.sizes(group.clients)
    size_of = dict(zip(group.clients.tolist(), sizes.tolist(), strict=True))
    cohorts = form_cohorts(group.clients, sizes, 1 if job.keeps_clients_apart else job.cohort_size)
    return Tree({cohort: sum(map(size_of.__getitem__, cohort)) for cohort in cohorts})


def _update_server(job: Job, state: RunState, totals: Totals, participants: Array, concludes: bool) -> Server:
    """Combine the uploads, take the server-side steps, and make the algorithm's update, all on copies."""
    weights, round = copied(state.broadcast.weights), state.round + 1
    server = Server(
        layout=job.network.layout,
        clients=job.federation.clients,
        weights=dict(weights),
        round=round,
        rounds=job.rounds,
        participants=participants.tolist(),
        state=unflatten(copied(state.server)),
        broadcast=unflatten(copied(state.broadcast.extras)),
    )
    server.received = job.aggregator.combine(totals, server)
    server.collected = {key: dict(sorted(values.items())) for key, values in totals.each.items()}
    seed_torch(seed_of(job.seed, round, "server"))
    seed_python(seed_of(job.seed, round, "server"))
    for step in reversed(job.steps_of(concludes)):
        step.on_server(server)
    update = job.algorithm.conclude_server if concludes else job.algorithm.update
    update(server)
    if {n: t.shape for n, t in server.weights.items()} != {n: t.shape for n, t in weights.items()}:
        raise RunError(f"{job.algorithm.name} changed the names or shapes of the server's weights")
    return server

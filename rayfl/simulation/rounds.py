"""The driver's half of a round: sample, hand out, add in order, update the server, commit."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rayfl.core.errors import DivergenceError, RunError
from rayfl.core.randomness import seed_of, seed_python, seed_torch
from rayfl.core.server import Server
from rayfl.core.tensors import Tensors, copied, first_not_finite, flatten, size_in_bytes, unflatten
from rayfl.core.uploads import Totals
from rayfl.data.dataset import Array
from rayfl.evaluation.diagnostics.gradient_divergence import gradient_divergence
from rayfl.simulation.executor import Executor
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Tree, form_cohorts, sample_participants, task_count
from rayfl.simulation.training import PartialSum, TrainTask
from rayfl.storage.client_store import ClientStore
from rayfl.storage.run_state import Broadcast, RunState


@dataclass(frozen=True)
class RoundReport:
    row: dict[str, float | None]  # for rounds.parquet
    exclusions: list[str]


def first_state(job: Job, clients: ClientStore | None = None) -> RunState:
    """The state before round 1. Without a store of `clients`, their states stay in memory."""
    shared = copied({name: tensor for name, tensor in job.initial.items() if name not in job.private})
    server = Server(job.network.layout, job.federation.clients, shared, rounds=job.rounds)
    job.algorithm.start(server)
    broadcast = Broadcast(server.weights, flatten(server.broadcast))
    visits, last_visit = np.zeros((2, job.federation.clients), np.int64)
    clients = ClientStore(len(visits)) if clients is None else clients
    return RunState(0, broadcast, flatten(server.state), visits, last_visit, clients)


def run_round(job: Job, state: RunState, executor: Executor, measures_gradients: bool = False) -> RoundReport:
    """Advance `state` by one round. If anything fails, it is left as it was."""
    started, round, conditions = time.perf_counter(), state.round + 1, job.conditions
    online = conditions.online(len(job.eligible), round)
    sampled = sample_participants(job.eligible, job.participants, job.seed, round, online)
    participants = conditions.reporting(sampled, job.seed, round)
    slow = {} if job.algorithm.pools_data else conditions.straggling(sampled, job.seed, round)
    stragglers = {client: slow[client] for client in participants.tolist() if client in slow}
    sent = len(sampled) * (size_in_bytes(state.broadcast.weights) + size_in_bytes(state.broadcast.extras))

    state.clients.discard_drafts()
    total, outcome = PartialSum(), _Outcome(state.broadcast, state.server, 0, {})
    included = participants
    if len(participants):  # if all have dropped out, the round passes and nothing changes
        total, included = _train(job, state, executor, participants, stragglers, measures_gradients)
        outcome = _outcome(state, _update_server(job, state, total.totals, included, job.algorithm.update))

    returning = included[state.visits[included] > 0]
    staleness = float(np.mean(round - state.last_visit[returning])) if len(returning) else None
    state.round = round  # first, so that an interrupt among these lines leaves the log a round behind
    state.broadcast, state.server = outcome.broadcast, outcome.server
    state.visits[included] += 1
    state.last_visit[included] = round
    state.clients.commit()

    travels = not job.algorithm.pools_data
    row = {
        "round": round,
        "seconds": time.perf_counter() - started,
        "participants": len(participants),
        "excluded": len(total.excluded),
        "train_loss": total.loss_sum / total.samples_seen if total.samples_seen else None,
        "bytes_up": travels * total.bytes_up,
        "bytes_down": travels * (sent + outcome.reply_bytes),
        "staleness": staleness,
        **gradient_divergence(total.gradients),
    }
    if not conditions.are_ideal:
        dropped = len(sampled) - len(participants)
        row |= {"available": len(online), "dropped": dropped, "stragglers": len(stragglers)}
    return RoundReport(
        row | {name: float(value) for name, value in outcome.log.items() if name not in row},
        [total.excluded[client] for client in sorted(total.excluded)],
    )


def conclude(job: Job, state: RunState, executor: Executor) -> list[str]:
    """The algorithm's work after the last round, on every client that could have taken part."""
    state.clients.discard_drafts()
    total, included = _train(job, state, executor, np.sort(job.eligible), {}, False, concludes=True)
    outcome = _outcome(
        state, _update_server(job, state, total.totals, included, job.algorithm.conclude_server)
    )
    state.broadcast, state.server, state.is_concluded = outcome.broadcast, outcome.server, True
    state.clients.commit()
    return [total.excluded[client] for client in sorted(total.excluded)]


def _train(
    job: Job,
    state: RunState,
    executor: Executor,
    participants: Array,
    stragglers: dict[int, float],
    measures_gradients: bool,
    concludes: bool = False,
) -> tuple[PartialSum, Array]:
    """The participants' sum, and those who are in it. Their new states become drafts as they arrive."""
    tree = _plan(job, participants)
    # Before any client has trained, a state is taken to be as large as the model.
    state_bytes = state.clients.largest if state.round and not concludes else size_in_bytes(job.initial)
    fewest = task_count(len(participants), state_bytes)
    depth = max(tree.cut_depth(executor.workers), math.ceil(math.log2(fewest)))

    def task(part: Tree) -> TrainTask:
        saved = state.saved_by((0,) if job.algorithm.pools_data else part.clients)
        slow = {client: stragglers[client] for client in part.clients if client in stragglers}
        return TrainTask(state.round + 1, part, saved, measures_gradients, slow, concludes)

    def receive(_: Tree) -> PartialSum:
        result = next(results)
        state.clients.draft(result.saved)
        result.saved = {}
        return result

    results = executor.map(map(task, tree.cut(depth)), state.broadcast)
    total = tree.fold(receive, PartialSum.add, depth)
    if not len(included := np.setdiff1d(participants, list(total.excluded))):
        first = total.excluded[min(total.excluded)]
        raise DivergenceError(f"every participant diverged; {first}. Lower train.lr.")
    return total, included


def _plan(job: Job, participants: Array) -> Tree:
    if job.algorithm.pools_data:
        return Tree(tuple(participants.tolist()))
    train = job.federation.train
    cohorts = form_cohorts(participants, train.sizes(participants), job.cohort_size)
    return Tree.balanced({cohort: int(train.sizes(np.array(cohort)).sum()) for cohort in cohorts})


def _update_server(
    job: Job, state: RunState, totals: Totals, participants: Array, update: Callable[[Server], None]
) -> Server:
    """The algorithm's update, made on copies."""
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
        received=totals.results(weights),
        collected={key: dict(sorted(values.items())) for key, values in totals.each.items()},
    )
    seed_torch(seed_of(job.seed, round, "server"))
    seed_python(seed_of(job.seed, round, "server"))
    update(server)
    if {n: t.shape for n, t in server.weights.items()} != {n: t.shape for n, t in weights.items()}:
        raise RunError(f"{job.algorithm.name} changed the names or shapes of the server's weights")
    return server


@dataclass(frozen=True)
class _Outcome:
    broadcast: Broadcast
    server: Tensors
    reply_bytes: int
    log: dict[str, float]


def _outcome(state: RunState, server: Server) -> _Outcome:
    """What the server has made, checked. Its replies join the clients' drafts."""
    replies = {client: flatten({"state": flatten(reply)}) for client, reply in server.replies.items()}
    broadcast, kept = Broadcast(server.weights, flatten(server.broadcast)), flatten(server.state)
    for tensors in (broadcast.weights, broadcast.extras, kept, *replies.values()):
        if name := first_not_finite(tensors):
            raise DivergenceError(
                f"the server's update diverged in round {server.round}: tensor {name} is not finite"
            )
    for client, reply in replies.items():
        state.clients.draft({client: state.clients.drafted(client) | copied(reply)})
    return _Outcome(broadcast, kept, sum(map(size_in_bytes, replies.values())), server.log)

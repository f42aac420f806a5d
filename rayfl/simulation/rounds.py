"""The driver's half of a round: sample, hand out, add in order, update the server, commit."""

import time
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
from rayfl.simulation.plan import Tree, form_cohorts, sample_participants
from rayfl.simulation.state import Broadcast, RunState
from rayfl.simulation.training import PartialSum, TrainTask


@dataclass(frozen=True)
class RoundReport:
    row: dict[str, float | None]  # for rounds.parquet
    exclusions: list[str]


def play_round(
    job: Job, state: RunState, executor: Executor, measures_gradients: bool = False
) -> RoundReport:
    """Advance `state` by one round. If anything fails, it is left as it was."""
    started, round = time.perf_counter(), state.round + 1
    participants = sample_participants(job.eligible, job.participants, job.seed, round)
    tree = _plan(job, participants)
    depth = tree.cut_depth(executor.workers)
    tasks = (
        TrainTask(
            round,
            part,
            state.saved_by((0,) if job.algorithm.pools_data else part.clients),
            measures_gradients,
        )
        for part in tree.cut(depth)
    )
    results = executor.map(tasks, state.broadcast)
    total = tree.fold(lambda _: next(results), PartialSum.add, depth)
    exclusions = [total.excluded[client] for client in sorted(total.excluded)]
    if not total.saved:
        raise DivergenceError(f"every participant diverged; {exclusions[0]}. Lower train.lr.")

    included = np.setdiff1d(participants, list(total.excluded))
    server = _update_server(job, state, total.totals, round, included)
    replies = {client: flatten({"state": flatten(reply)}) for client, reply in server.replies.items()}
    broadcast, server_state = Broadcast(server.weights, flatten(server.broadcast)), flatten(server.state)
    for tensors in (broadcast.weights, broadcast.extras, server_state, *replies.values()):
        if name := first_not_finite(tensors):
            raise DivergenceError(
                f"the server's update diverged in round {round}: tensor {name} is not finite"
            )
    sent = len(participants) * (
        size_in_bytes(state.broadcast.weights) + size_in_bytes(state.broadcast.extras)
    )

    state.round, state.broadcast, state.server = round, broadcast, server_state
    returning = included[state.visits[included] > 0]
    staleness = float(np.mean(round - state.last_visit[returning])) if len(returning) else None
    state.visits[included] += 1
    state.last_visit[included] = round
    _store(state, total.saved, replies)

    travels = not job.algorithm.pools_data
    row = {
        "round": round,
        "seconds": time.perf_counter() - started,
        "participants": len(participants),
        "excluded": len(exclusions),
        "train_loss": total.loss_sum / total.samples_seen if total.samples_seen else None,
        "bytes_up": travels * total.bytes_up,
        "bytes_down": travels * (sent + sum(map(size_in_bytes, replies.values()))),
        "staleness": staleness,
        **gradient_divergence(total.gradients),
    }
    return RoundReport(
        row | {name: float(value) for name, value in server.log.items() if name not in row}, exclusions
    )


def _plan(job: Job, participants: Array) -> Tree:
    if job.algorithm.pools_data:
        return Tree(tuple(participants.tolist()))
    train = job.federation.train
    cohorts = form_cohorts(participants, train.sizes(participants), job.cohort_size)
    return Tree.balanced({cohort: int(train.sizes(np.array(cohort)).sum()) for cohort in cohorts})


def _update_server(job: Job, state: RunState, totals: Totals, round: int, participants: Array) -> Server:
    """The algorithm's update, made on copies."""
    weights = copied(state.broadcast.weights)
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
    job.algorithm.update(server)
    if {n: t.shape for n, t in server.weights.items()} != {n: t.shape for n, t in weights.items()}:
        raise RunError(f"{job.algorithm.name} changed the names or shapes of the server's weights")
    return server


def _store(state: RunState, saved: dict[int, Tensors], replies: dict[int, Tensors]) -> None:
    for client, tensors in saved.items():
        if tensors:
            state.clients[client] = tensors
        else:
            state.clients.pop(client, None)
    for client, reply in replies.items():
        state.clients[client] = state.clients.get(client, {}) | copied(reply)

"""A fast path for rounds in which every client makes one plain fit, as in FedAvg, FedProx and SCAFFOLD.

A small client's kernels take no longer than the Python around them. So the algorithm is asked what it does
only once for each kind of client, and each client brings only its batches and its state. The sums and the
states have the same bits as without the fast path.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rayfl.core.methods import has_common_fit
from rayfl.core.uploads import Totals, Upload
from rayfl.data.dataset import Array
from rayfl.engine.batching import keyed_order, model_seed
from rayfl.engine.client import EngineClient, RoundContext
from rayfl.engine.contract import Fit, Fitted
from rayfl.simulation.aggregation import Aggregator
from rayfl.simulation.common_states import CommonStates
from rayfl.simulation.common_work import CommonClient, CommonWork
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Tree
from rayfl.simulation.updates import UPDATE, VECTOR
from rayfl.simulation.worker import Worker
from rayfl.storage.saved_states import SavedState
from rayfl.storage.shared_memory import SharedSlot

_STREAM = "train"
# With a single sample, a fit has another mode. `Totals` treats a very large weight in another way.
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 2**20


class CommonSum(NamedTuple):
    totals: Totals
    saved: dict[int, SavedState]  # the new states
    bytes_up: int  # of each client
    loss_sum: float
    hits: float


def suits_common_fit(job: Job, context: RoundContext) -> bool:
    tells_apart = any(step.tells_clients_apart for step in job.update_steps)
    has_usual_uploads = not (tells_apart or job.private) and type(job.aggregator) is Aggregator
    is_undisturbed = not (context.observers or context.stragglers) and context.step_limit is None
    has_steps = context.training.epochs > 0 and context.training.batch_size >= _FEWEST_SAMPLES
    is_compiled = job.engine.name == "compiled"
    return (
        is_compiled and has_common_fit(job.algorithm) and has_usual_uploads and is_undisturbed and has_steps
    )


def sum_of_common_fit(
    worker: Worker,
    context: RoundContext,
    tree: Tree,
    saved: Mapping[int, SavedState],
    slots: Mapping[int, SharedSlot],
) -> CommonSum | None:
    """Of a tree of single clients. None if any needs the usual path, or if anything is not finite."""
    rows = {client: worker.job.federation.train.of(client) for client in tree.clients}
    if not all(_FEWEST_SAMPLES <= len(own) <= _MOST_SAMPLES for own in rows.values()):
        return None
    if not (work := _work_of(worker, context, tree)):
        return None
    states, clients = CommonStates(context.weights, saved, slots), {}
    for client, own in zip(rows, _own_slots(context, rows, work), strict=True):
        keys = states.keys_of(client)
        if keys is None or not (kind := work.kind_of(context, len(rows[client]), states, keys)):
            return None
        clients[client] = CommonClient(*kind, own)

    if worker.job.update_steps:
        totals, bytes_up = _sum_through_steps(worker, context, tree, work, clients)
    else:
        totals = work.sum(tree, clients, states)
        bytes_up = sum(total.value.nbytes for total in totals.sums.values())
    losses = {index: client.slots["loss_sum"].tolist() for index, client in clients.items()}
    loss_sum = tree.fold(lambda leaf: losses[leaf.clients[0]][0], float.__add__)
    if not (math.isfinite(loss_sum) and math.isfinite(states.sum[0]) and totals.is_finite()):
        return None
    return CommonSum(totals, states.saved, bytes_up, loss_sum, sum(hits for _, hits in losses.values()))


def _work_of(worker: Worker, context: RoundContext, tree: Tree) -> CommonWork | None:
    if not (worker.common_work and worker.common_work.suits(context)):
        [stand_in] = worker.clients(context, tree.clients[:1], {})
        if not (repeated := worker.engine.repeated(_plain_fit(stand_in))):
            return None
        worker.common_work = CommonWork(worker.job, context, repeated)
    worker.common_work.start_from(context)
    return worker.common_work


def _own_slots(context: RoundContext, rows: Mapping[int, Array], work: CommonWork) -> list[dict[str, Array]]:
    keys = [(context.seed, context.round, client) for client in rows]
    orders = [keyed_order(rows[key[2]], key, _STREAM, context.training.epochs) for key in keys]
    checked, ends = work.repeated.source.checked(np.concatenate(orders)), accumulate(map(len, orders))
    seeds = np.array([[model_seed(key, _STREAM, 0)] for key in keys], np.int64)
    losses = np.zeros((len(rows), 2), np.float32)
    return [
        {"rows": checked[end - len(order) : end], "seed": seed, "loss_sum": loss}
        for order, end, seed, loss in zip(orders, ends, seeds, losses, strict=True)
    ]


def _sum_through_steps(
    worker: Worker, context: RoundContext, tree: Tree, work: CommonWork, clients: dict[int, CommonClient]
) -> tuple[Totals, int]:
    """And the bytes that each client sends."""
    [stand_in], bytes_up = worker.clients(context, tree.clients[:1], {}), 0

    def train(leaf: Tree) -> Totals:
        nonlocal bytes_up
        [(index,)], totals = leaf.work, Totals(borrows=True)
        weights = work.trained(clients[index])
        uploads = {"weights": Upload("mean", weights, clients[index].weight)}
        for step in worker.job.update_steps:
            uploads = step.on_client(stand_in, uploads, context.weights)
        for key, upload in uploads.items():
            # The sum may borrow them.
            own = {n: t.clone() if t is weights.get(n) else t for n, t in upload.tensors.items()}
            totals.add(index, key, replace(upload, tensors=own))
        if update := totals.sums.get((UPDATE, VECTOR)):
            update.is_borrowed = False  # the steps have made it, so the others can be added to it in place
        bytes_up = sum(upload.size_in_bytes() for upload in uploads.values())
        return totals

    return tree.fold(train, _merged), bytes_up


def _merged(left: Totals, right: Totals) -> Totals:
    left.merge(right)
    return left


def _plain_fit(client: EngineClient) -> Fit:
    fits = []

    def note(fit: Fit) -> Fitted:
        fits.append(fit)
        return Fitted({}, 0.0, [])

    client.begin(note)
    client.fit()
    return fits[0]

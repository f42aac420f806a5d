"""A fast path for rounds in which every client makes the same plain fit, as in FedAvg and FedProx.

A small client's kernels take no longer than the Python around them. So the algorithm is asked for its fit
only once, and each client brings only its batches. The sum has the same bits as without the fast path.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from rayfl.core.methods import has_common_fit
from rayfl.core.tensors import size_in_bytes
from rayfl.core.uploads import Total, Totals, Upload
from rayfl.data.dataset import Array
from rayfl.engine.batching import batch_sizes, keyed_order, model_seed
from rayfl.engine.client import EngineClient, RoundContext
from rayfl.engine.contract import Fit, Fitted
from rayfl.simulation.aggregation import Aggregator
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Cohort, Tree
from rayfl.simulation.updates import UPDATE, VECTOR
from rayfl.simulation.worker import Worker

if TYPE_CHECKING:
    from rayfl.engine.compiled.repeated_fit import NewWeights

_STREAM = "train"
# With a single sample, a fit has another mode. `Totals` treats a very large weight in another way.
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 2**20


@dataclass
class _Sum:
    """As in a `Total`, the weighted sum is the multiple `factor` of the tensors."""

    weights: "NewWeights"
    factor: float
    weight: float


def suits_common_fit(job: Job, context: RoundContext) -> bool:
    tells_apart = any(step.tells_clients_apart for step in job.update_steps)
    has_usual_uploads = not (tells_apart or job.private) and type(job.aggregator) is Aggregator
    is_undisturbed = not (context.observers or context.stragglers) and context.step_limit is None
    has_steps = context.training.epochs > 0 and context.training.batch_size >= _FEWEST_SAMPLES
    is_compiled = job.engine.name == "compiled"
    return (
        is_compiled and has_common_fit(job.algorithm) and has_usual_uploads and is_undisturbed and has_steps
    )


class CommonSum(NamedTuple):
    totals: Totals
    bytes_up: int  # of each client
    loss_sum: float
    hits: float


def sum_of_common_fit(worker: Worker, context: RoundContext, tree: Tree) -> CommonSum | None:
    """Of a tree of single clients. None if any needs the usual path."""
    job, training = worker.job, context.training
    rows = {client: job.federation.train.of(client) for client in tree.clients}
    if not all(_FEWEST_SAMPLES <= len(own) <= _MOST_SAMPLES for own in rows.values()):
        return None
    [stand_in] = worker.clients(context, tree.clients[:1], {})
    fit = _fit_of(job, stand_in)
    if not (repeated := worker.engine.repeated(fit)):
        return None

    counts = set(map(len, rows.values()))
    sizes = {count: batch_sizes(count, training.batch_size) * training.epochs for count in counts}
    if not all(map(repeated.takes_one_call, sizes.values())):
        return None

    @cache
    def weight_of(samples: int) -> float:
        stand_in.samples = samples
        return float(job.algorithm.weight(stand_in))

    # All the Python comes first, since the kernels would push it out of the processor's caches.
    calls: list[Callable[[], object]] = []
    spare: list[NewWeights] = []  # the memory that was freed last is the likeliest to be in cache
    losses: dict[Cohort, Array] = {}
    bytes_up = size_in_bytes(context.weights)

    keys = {client: (context.seed, context.round, client) for client in rows}
    orders = {
        client: keyed_order(rows[client], key, _STREAM, training.epochs) for client, key in keys.items()
    }
    seeds = {client: model_seed(key, _STREAM, 0) for client, key in keys.items()}

    def train(leaf: Tree) -> _Sum:
        [(client,)] = leaf.work
        count = len(rows[client])
        weights, weight = spare.pop() if spare else repeated.new_weights(), weight_of(count)
        call, losses[leaf.clients] = repeated.call(orders[client], sizes[count], seeds[client], weights)
        calls.append(call)
        return _Sum(weights, weight, weight)

    def add(left: _Sum, right: _Sum) -> _Sum:
        alpha = right.factor / left.factor
        calls.append(partial(torch._foreach_add_, left.weights.tensors, right.weights.tensors, alpha=alpha))
        spare.append(right.weights)
        return _Sum(left.weights, left.factor, left.weight + right.weight)

    def train_through_steps(leaf: Tree) -> Totals:
        nonlocal bytes_up
        trained, totals = train(leaf), Totals(borrows=True)
        calls.pop()()
        tensors = dict(zip(fit.trained, trained.weights.tensors, strict=True))
        uploads = {"weights": Upload("mean", tensors, trained.weight)}
        for step in job.update_steps:
            uploads = step.on_client(stand_in, uploads, context.weights)
        if not uploads["weights"].tensors:  # or the sum would borrow them
            spare.append(trained.weights)
        for key, upload in uploads.items():
            totals.add(leaf.clients[0], key, upload)
        if update := totals.sums.get((UPDATE, VECTOR)):
            update.is_borrowed = False  # the steps have made it, so the others can be added to it in place
        bytes_up = sum(upload.size_in_bytes() for upload in uploads.values())
        return totals

    if job.update_steps:
        totals = tree.fold(train_through_steps, _merged)
    else:
        whole, totals = tree.fold(train, add), Totals(borrows=True)
        for call in calls:
            call()
        for name, tensor in zip(fit.trained, whole.weights.tensors, strict=True):
            totals.sums["weights", name] = Total(tensor, whole.weight, tensor.dtype, whole.factor)
    loss_sum = tree.fold(lambda leaf: losses[leaf.clients].item(0), float.__add__)
    return CommonSum(totals, bytes_up, loss_sum, sum(one.item(1) for one in losses.values()))


def _merged(left: Totals, right: Totals) -> Totals:
    left.merge(right)
    return left


def _fit_of(job: Job, client: EngineClient) -> Fit:
    fits = []

    def note(fit: Fit) -> Fitted:
        fits.append(fit)
        return Fitted({}, 0.0, [])

    client.begin(note)
    job.algorithm.train(client)
    [fit] = fits
    return fit

"""A fast path for rounds in which every client makes one plain fit, as in FedAvg, FedProx and SCAFFOLD.

A small client's kernels take no longer than the Python around them. So the algorithm is asked what it does
only once for each kind of client, and each client brings only its batches and its state. The sums and the
states have the same bits as without the fast path.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from rayfl.core.methods import has_common_fit
from rayfl.core.tensors import Tensors
from rayfl.core.uploads import Total, Totals, Upload
from rayfl.data.dataset import Array
from rayfl.engine.batching import batch_sizes, keyed_order, model_seed
from rayfl.engine.client import EngineClient, RoundContext
from rayfl.engine.contract import Fit, Fitted
from rayfl.engine.formulas import ClientKind
from rayfl.simulation.aggregation import Aggregator
from rayfl.simulation.common_client import formulas_of
from rayfl.simulation.common_states import CommonStates, is_like
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Tree
from rayfl.simulation.updates import UPDATE, VECTOR
from rayfl.simulation.worker import Worker
from rayfl.storage.saved_states import SavedState
from rayfl.storage.shared_memory import SharedSlot

if TYPE_CHECKING:
    from rayfl.engine.compiled.repeated_fit import RepeatedFit, Uploads

_STREAM = "train"
# With a single sample, a fit has another mode. `Totals` treats a very large weight in another way.
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 2**20


@dataclass
class _Sum:
    """As in a `Total`, the weighted sum of the weights is the multiple `factor` of the tensors."""

    uploads: "Uploads"
    factor: float
    weight: float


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
    job, training = worker.job, context.training
    rows = {client: job.federation.train.of(client) for client in tree.clients}
    if not all(_FEWEST_SAMPLES <= len(own) <= _MOST_SAMPLES for own in rows.values()):
        return None
    [stand_in] = worker.clients(context, tree.clients[:1], {})
    fit = _plain_fit(stand_in)
    if not (repeated := worker.engine.repeated(fit)):
        return None
    received = {key: one for key, one in context.broadcast.items() if is_like(one, fit.weights)}
    repeated.receive(received)

    states = CommonStates(fit.weights, saved, slots)
    kinds: dict[tuple[int, tuple[str, ...]], tuple[ClientKind, float]] = {}
    by_client = {}
    for client, own in rows.items():
        if (keys := states.keys_of(client)) is None:
            return None
        if (len(own), keys) not in kinds:
            sizes = batch_sizes(len(own), training.batch_size) * training.epochs
            formulas, weight = formulas_of(job, context, len(own), len(sizes), keys)
            kind = ClientKind(formulas, sizes, (states.layout(keys), states.layout(tuple(formulas.state))))
            has_only_weights = not (formulas.sums or formulas.state)
            if not (formulas.received <= received.keys() and repeated.takes_one_call(kind)):
                return None
            if job.update_steps and not has_only_weights:
                return None
            kinds[len(own), keys] = kind, weight
        by_client[client] = kinds[len(own), keys]

    work = _CommonWork(repeated, states, by_client, _own_slots(context, rows, repeated))
    if job.update_steps:
        totals, bytes_up = work.sum_through_steps(tree, fit.trained, job, stand_in, context.weights)
    else:
        totals = work.sum(tree, fit.trained)
        bytes_up = sum(total.value.nbytes for total in totals.sums.values())
    losses = {client: own["loss_sum"].tolist() for client, own in work.own_slots.items()}
    loss_sum = tree.fold(lambda leaf: losses[leaf.clients[0]][0], float.__add__)
    if not (math.isfinite(loss_sum) and math.isfinite(states.sum[0]) and totals.is_finite()):
        return None
    return CommonSum(totals, states.saved, bytes_up, loss_sum, sum(hits for _, hits in losses.values()))


def _own_slots(
    context: RoundContext, rows: Mapping[int, Array], repeated: "RepeatedFit"
) -> dict[int, dict[str, Array]]:
    """By client."""
    keys = [(context.seed, context.round, client) for client in rows]
    orders = [
        keyed_order(own, key, _STREAM, context.training.epochs)
        for own, key in zip(rows.values(), keys, strict=True)
    ]
    checked, ends = repeated.source.checked(np.concatenate(orders)), accumulate(map(len, orders))
    seeds = np.array([[model_seed(key, _STREAM, 0)] for key in keys], np.int64)
    losses = np.zeros((len(rows), 2), np.float32)
    return {
        client: {"rows": checked[end - len(order) : end], "seed": seed, "loss_sum": loss}
        for client, order, end, seed, loss in zip(rows, orders, ends, seeds, losses, strict=True)
    }


class _CommonWork:
    def __init__(
        self,
        repeated: "RepeatedFit",
        states: CommonStates,
        kinds: Mapping[int, tuple[ClientKind, float]],
        own_slots: dict[int, dict[str, Array]],
    ) -> None:
        """`kinds` has each client's kind and its weight in the mean."""
        self._repeated, self._states, self._kinds, self.own_slots = repeated, states, kinds, own_slots
        self._calls: list[Callable[[], object]] = []  # that are yet to be made
        self._spare: list[Uploads] = []  # the memory that was freed last is the likeliest to be in cache

    def sum(self, tree: Tree, names: tuple[str, ...]) -> Totals:
        # All the Python comes first, since the kernels would push it out of the processor's caches.
        whole, totals = tree.fold(self._train, self._add), Totals(borrows=True)
        self._make_calls()
        for key, tensors in whole.uploads.sums.items():
            for name, tensor in zip(names, tensors, strict=True):
                totals.sums[key, name] = Total(tensor, None, tensor.dtype)
        for name, tensor in zip(names, whole.uploads.weights, strict=True):
            totals.sums["weights", name] = Total(tensor, whole.weight, tensor.dtype, whole.factor)
        return totals

    def sum_through_steps(
        self, tree: Tree, names: tuple[str, ...], job: Job, stand_in: EngineClient, start: Tensors
    ) -> tuple[Totals, int]:
        """And the bytes that each client sends."""
        bytes_up = 0

        def train(leaf: Tree) -> Totals:
            nonlocal bytes_up
            trained, totals = self._train(leaf), Totals(borrows=True)
            self._make_calls()
            tensors = dict(zip(names, trained.uploads.weights, strict=True))
            uploads = {"weights": Upload("mean", tensors, trained.weight)}
            for step in job.update_steps:
                uploads = step.on_client(stand_in, uploads, start)
            if not uploads["weights"].tensors:  # or the sum would borrow them
                self._spare.append(trained.uploads)
            for key, upload in uploads.items():
                totals.add(leaf.clients[0], key, upload)
            if update := totals.sums.get((UPDATE, VECTOR)):
                update.is_borrowed = (
                    False  # the steps have made it, so the others can be added to it in place
                )
            bytes_up = sum(upload.size_in_bytes() for upload in uploads.values())
            return totals

        return tree.fold(train, _merged), bytes_up

    def _train(self, leaf: Tree) -> _Sum:
        [(client,)] = leaf.work
        (kind, weight), own = self._kinds[client], self.own_slots[client]
        uploads = self._spare.pop() if self._spare else self._repeated.new_uploads(kind.formulas.sums)
        if kind.formulas.state:
            own = own | self._states.slots_of(client, kind, self._calls)
        self._calls += self._repeated.calls(kind, own, uploads)
        return _Sum(uploads, weight, weight)

    def _add(self, left: _Sum, right: _Sum) -> _Sum:
        ours, theirs, alpha = left.uploads, right.uploads, right.factor / left.factor
        self._calls.append(partial(torch._foreach_add_, ours.weights, theirs.weights, alpha=alpha))
        self._calls += (partial(torch._foreach_add_, ours.sums[k], theirs.sums[k]) for k in ours.sums)
        self._spare.append(theirs)
        return _Sum(ours, left.factor, left.weight + right.weight)

    def _make_calls(self) -> None:
        for call in self._calls:
            call()
        self._calls.clear()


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

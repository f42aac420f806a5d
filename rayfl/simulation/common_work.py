"""What a worker keeps of a common fit from round to round: its memory, and each kind of client's calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from rayfl.core.tensors import Tensors
from rayfl.core.uploads import Total, Totals
from rayfl.data.dataset import Array
from rayfl.engine.batching import batch_sizes
from rayfl.engine.client import RoundContext
from rayfl.engine.formulas import ClientKind
from rayfl.simulation.common_client import formulas_of
from rayfl.simulation.common_states import CommonStates, is_like
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Tree

if TYPE_CHECKING:
    from rayfl.engine.compiled.repeated_fit import RepeatedFit, Uploads

_MOST_KINDS = 1024

Calls = list[Callable[[], object]]


class CommonClient(NamedTuple):
    kind: ClientKind
    weight: float  # in the mean
    slots: dict[str, Array]


@dataclass
class _Sum:
    """As in a `Total`, the weighted sum of the weights is the multiple `factor` of the tensors."""

    uploads: "Uploads"
    factor: float
    weight: float


class CommonWork:
    def __init__(self, job: Job, context: RoundContext, repeated: "RepeatedFit") -> None:
        self._job, self._training, self.repeated = job, context.training, repeated
        self._received = _received(context)
        self._kinds: dict[tuple[int, tuple[str, ...]], tuple[ClientKind, float] | None] = {}
        self._spare: list[Uploads] = []  # the memory that was freed last is the likeliest to be in cache

    def suits(self, context: RoundContext) -> bool:
        is_alike = context.training == self._training and _received(context) == self._received
        return is_alike and len(self._kinds) < _MOST_KINDS

    def start_from(self, context: RoundContext) -> None:
        self.repeated.start_from(context.weights, {key: context.broadcast[key] for key in self._received})

    def kind_of(
        self, context: RoundContext, samples: int, states: CommonStates, keys: tuple[str, ...]
    ) -> tuple[ClientKind, float] | None:
        """Of a client whose state has these keys; and its weight. None if it needs the usual path."""
        if (samples, keys) not in self._kinds:
            sizes = batch_sizes(samples, self._training.batch_size) * self._training.epochs
            formulas, weight = formulas_of(self._job, context, samples, len(sizes), keys)
            kind = ClientKind(formulas, sizes, (states.layout(keys), states.layout(tuple(formulas.state))))
            is_quick = formulas.received <= self._received and self.repeated.takes_one_call(kind)
            suits_steps = not (self._job.update_steps and (formulas.sums or formulas.state))
            self._kinds[samples, keys] = (kind, weight) if is_quick and suits_steps else None
        return self._kinds[samples, keys]

    def sum(self, tree: Tree, clients: dict[int, CommonClient], states: CommonStates) -> Totals:
        # All the Python comes first, since the kernels would push it out of the processor's caches.
        calls: Calls = []

        def train(leaf: Tree) -> _Sum:
            [(index,)] = leaf.work
            kind, weight, slots = clients[index]
            if kind.formulas.state:
                slots = slots | states.slots_of(index, kind, calls)
            return _Sum(self._add_calls(kind, slots, calls), weight, weight)

        def add(left: _Sum, right: _Sum) -> _Sum:
            ours, theirs, alpha = left.uploads, right.uploads, right.factor / left.factor
            calls.append(partial(torch._foreach_add_, ours.weights, theirs.weights, alpha=alpha))
            calls.extend(partial(torch._foreach_add_, ours.sums[key], theirs.sums[key]) for key in ours.sums)
            self._spare.append(theirs)
            return _Sum(ours, left.factor, left.weight + right.weight)

        whole, totals = tree.fold(train, add), Totals(borrows=True)
        _make_calls(calls)
        for key, tensors in whole.uploads.sums.items():
            for name, tensor in zip(self.repeated.names, tensors, strict=True):
                totals.sums[key, name] = Total(tensor.clone(), None, tensor.dtype)
        for name, tensor in zip(self.repeated.names, whole.uploads.weights, strict=True):
            totals.sums["weights", name] = Total(tensor.clone(), whole.weight, tensor.dtype, whole.factor)
        self._spare.append(whole.uploads)
        return totals

    @contextmanager
    def trained(self, client: CommonClient) -> Iterator[Tensors]:
        """The weights of a client without a state, in memory that the next client will use."""
        calls: Calls = []
        uploads = self._add_calls(client.kind, client.slots, calls)
        _make_calls(calls)
        yield dict(zip(self.repeated.names, uploads.weights, strict=True))
        self._spare.append(uploads)

    def _add_calls(self, kind: ClientKind, slots: dict[str, Array], calls: Calls) -> "Uploads":
        uploads = self._spare.pop() if self._spare else self.repeated.new_uploads(kind.formulas.sums)
        calls += self.repeated.calls(kind, slots, uploads)
        return uploads


def _received(context: RoundContext) -> set[str]:
    return {key for key, tensors in context.broadcast.items() if is_like(tensors, context.weights)}


def _make_calls(calls: Calls) -> None:
    for call in calls:
        call()

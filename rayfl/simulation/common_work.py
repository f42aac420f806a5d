"""What a worker keeps of a common fit from round to round: its memory, and each kind of client's calls."""

from collections.abc import Callable, Sequence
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
    from rayfl.engine.compiled.repeated_fit import RepeatedFit

_MOST_KINDS = 1024

Calls = list[Callable[[], object]]


class CommonClient(NamedTuple):
    kind: ClientKind
    weight: float  # in the mean
    slots: dict[str, Array]


class _Sum(NamedTuple):
    """As in a `Total`, the weighted sum of the weights is the multiple `factor` of the tensors."""

    factor: float
    weight: float


@dataclass
class _Turn:
    """A client, and the additions that follow it."""

    client: int
    depth: int  # how many unfinished sums there are before it
    alphas: list[float]  # each is the factor of the later sum, as it is added to the one before


class CommonWork:
    def __init__(self, job: Job, context: RoundContext, repeated: "RepeatedFit") -> None:
        self._job, self._training, self.repeated = job, context.training, repeated
        self._received = _received(context)
        self._kinds: dict[tuple[int, tuple[str, ...]], tuple[ClientKind, float] | None] = {}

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
        turns, whole = _turns(tree, clients)
        for turn in turns:
            kind, _, slots = clients[turn.client]
            if kind.formulas.state:
                slots = slots | states.slots_of(turn.client, kind, calls)
            # How PyTorch rounds an addition with a factor depends on its build, so it keeps those.
            count = next((place for place, alpha in enumerate(turn.alphas) if alpha != 1), len(turn.alphas))
            calls += self.repeated.calls(kind, slots, turn.depth, count)
            for depth, alpha in zip(range(turn.depth - count, 0, -1), turn.alphas[count:], strict=False):
                calls += self._additions(kind, depth, alpha)
        _make_calls(calls)

        totals = Totals(borrows=True)
        for key in kind.formulas.sums:
            for name, tensor in self.repeated.sum_at(0, key).items():
                totals.sums[key, name] = Total(tensor.clone(), None, tensor.dtype)
        for name, tensor in self.repeated.weights_at(0).items():
            totals.sums["weights", name] = Total(tensor.clone(), whole.weight, tensor.dtype, whole.factor)
        return totals

    def trained(self, client: CommonClient) -> Tensors:
        """The weights of a client without a state, in memory that the next client will use."""
        _make_calls(self.repeated.calls(client.kind, client.slots, depth=0, count=0))
        return dict(self.repeated.weights_at(0))

    def _additions(self, kind: ClientKind, depth: int, alpha: float) -> Calls:
        """Of the uploads in that place of the stack, to those in the place before."""
        models = [(self.repeated.weights_at, alpha)]
        models += [(partial(self.repeated.sum_at, key=key), 1) for key in kind.formulas.sums]
        return [
            partial(torch._foreach_add_, [*at(depth - 1).values()], [*at(depth).values()], alpha=factor)
            for at, factor in models
        ]


def _turns(tree: Tree, clients: dict[int, CommonClient]) -> tuple[list[_Turn], _Sum]:
    turns: list[_Turn] = []

    def train(leaf: Tree) -> _Sum:
        [(index,)] = leaf.work
        turns.append(_Turn(index, turns[-1].depth - len(turns[-1].alphas) + 1 if turns else 0, []))
        return _Sum(clients[index].weight, clients[index].weight)

    def add(left: _Sum, right: _Sum) -> _Sum:
        turns[-1].alphas.append(right.factor / left.factor)
        return _Sum(left.factor, left.weight + right.weight)

    return turns, tree.fold(train, add)


def _received(context: RoundContext) -> set[str]:
    return {key for key, tensors in context.broadcast.items() if is_like(tensors, context.weights)}


def _make_calls(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()

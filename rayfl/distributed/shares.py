"""Shares a round's tree out among the actors, a subtree at a time. The cut changes no result.

Each node gets one stretch of the tree, so that its sums can be added before they cross the network. If the
same clients take part again, they also meet their states there. An actor that falls idle takes the next
subtree of its node's stretch. The subtrees shrink as the round goes on, so that the actors end together.
"""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rayfl.runner.resources import THROUGH_RAY, TaskCosts
from rayfl.simulation.plan import Tree

_ALWAYS_HALVED = 10  # a share that takes so many times the cost of further tasks
_MOST_TASKS = 16  # for each actor, unless memory asks for more
_SLACK = 1.1
_SLOW = 0.7  # of the mean speed. Smaller differences are mostly noise
_MEMORY = 0.5  # how much of the measured speeds is left after a round


class Subtree(NamedTuple):
    path: str  # from the root, with 0 for left and 1 for right
    tree: Tree


class Speeds:
    """How much work each actor has lately done in a second."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[float, float]] = {}  # work and seconds, by slot
        self._by_slot: dict[int, float] = {}
        self._round: dict[int, float] = defaultdict(float)  # how far each has fallen behind the mean speed
        self.mean: float | None = None
        self.lateness = 0.0  # the most that an actor has lately fallen behind in a round, in seconds

    def note(self, slot: int, work: float, seconds: float) -> None:
        before = self._done.get(slot, (0, 0))
        self._done[slot] = before[0] + work, before[1] + seconds
        self._round[slot] += seconds - work / self.mean if self.mean else 0

    def begin_round(self) -> None:
        self.lateness = _MEMORY * self.lateness + (1 - _MEMORY) * max([0, *self._round.values()])
        self._round.clear()
        self._by_slot = {slot: work / took for slot, (work, took) in self._done.items() if work and took}
        self.mean = sum(self._by_slot.values()) / len(self._by_slot) if self._by_slot else None
        self._done = {slot: (_MEMORY * work, _MEMORY * took) for slot, (work, took) in self._done.items()}

    def relative(self, slot: int) -> float:
        return self._by_slot[slot] / self.mean if self.mean and slot in self._by_slot else 1


@dataclass
class _Stretch:
    actors: int
    left: deque[Subtree] = field(default_factory=deque)
    share: float = 0  # the most work in one task
    turns: int = 0  # until the share is set again

    @property
    def work(self) -> int:
        return sum(subtree.tree.total for subtree in self.left)


class Shares:
    def __init__(
        self,
        tree: Tree,
        actors: Mapping[str, int],
        speeds: Speeds,
        sum_bytes: int,
        most_clients: int,
        costs: TaskCosts = THROUGH_RAY,
    ) -> None:
        """`actors` counts those of each node."""
        self._most_clients, count = most_clients, sum(actors.values())
        self._least, self._worth_halving = tree.total / (_MOST_TASKS * count), math.inf
        if speed := speeds.mean:
            cost = speed * (costs.actor_seconds + sum_bytes / costs.bytes_a_second)
            # With smaller tasks than this, the driver's calls would take longer than the work that they save.
            self._least = max(self._least, cost, math.sqrt(tree.total * speed * costs.driver_seconds))
            # Holding work back takes about two more tasks for each actor, and is of use if one would be late.
            further = 2 * (cost + count * speed * costs.driver_seconds)
            lateness = speed * speeds.lateness + self._unevenness(tree, count)
            if lateness > further or tree.total / count > _ALWAYS_HALVED * further:
                self._worth_halving = further
        self._stretches = {node: _Stretch(actors[node]) for node in sorted(actors)}
        owners = list(Counter(dict(sorted(actors.items()))).elements())
        done = 0
        for subtree in self._split(Subtree("", tree), self._share(tree.total, count)):
            middle = (done + subtree.tree.total / 2) / max(tree.total, 1)
            self._stretches[owners[min(int(middle * count), count - 1)]].left.append(subtree)
            done += subtree.tree.total

    def __bool__(self) -> bool:
        return any(stretch.left for stretch in self._stretches.values())

    def has_work_for(self, node: str) -> bool:
        return node in self._stretches and bool(self._stretches[node].left)

    def take(self, node: str, relative_speed: float = 1) -> Subtree:
        """A slow actor, or one whose node has nothing left, takes from the far end of a stretch."""
        is_own, is_slow = self.has_work_for(node), relative_speed < _SLOW
        stretch = self._stretches[node] if is_own else self._furthest_behind()
        if not stretch.turns:
            self._set_share(stretch)
        stretch.turns -= 1
        if is_own and not is_slow:
            return stretch.left.popleft()
        share = stretch.share * (relative_speed if is_slow else 1)
        stretch.left.extend(self._split(stretch.left.pop(), share))
        return stretch.left.pop()

    def put_back(self, subtree: Subtree) -> None:
        stretch = next(iter(self._stretches.values()))
        stretch.left.appendleft(subtree)
        stretch.turns = 0

    def drop_after(self, path: str) -> None:
        for stretch in self._stretches.values():
            stretch.left = deque(subtree for subtree in stretch.left if subtree.path < path)

    def _unevenness(self, tree: Tree, actors: int) -> float:
        """How much more than its share the busiest actor would get, if nothing were held back."""
        loads, share = [0] * actors, tree.total / actors
        for part in self._split(Subtree("", tree), share):
            heapq.heapreplace(loads, loads[0] + part.tree.total)
        return max(loads) - share

    def _furthest_behind(self) -> _Stretch:
        stretches = (stretch for stretch in self._stretches.values() if stretch.left)
        return max(stretches, key=lambda stretch: stretch.work / stretch.actors)

    def _share(self, work: int, actors: int) -> float:
        """Of a long share, half is held back for whoever is done first."""
        share = work / actors
        return max(share / 2 if share >= self._worth_halving else share, self._least)

    def _set_share(self, stretch: _Stretch) -> None:
        """A cohort that is larger than the share cannot be split, and so goes first."""
        stretch.share, stretch.turns = self._share(stretch.work, stretch.actors), stretch.actors
        parts = [part for subtree in stretch.left for part in self._split(subtree, stretch.share)]
        limit = _SLACK * stretch.share
        stretch.left = deque(sorted(parts, key=lambda part: -max(part.tree.total, limit)))

    def _split(self, subtree: Subtree, share: float) -> Iterator[Subtree]:
        path, tree = subtree
        if len(tree.work) == 1 or (tree.total <= _SLACK * share and tree.size <= self._most_clients):
            yield subtree
            return
        for side, half in enumerate(tree.halves):
            yield from self._split(Subtree(f"{path}{side}", half), share)

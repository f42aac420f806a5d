"""Which of a round's clients train together, and in what order their uploads are added.

Floating-point sums depend on their order, so a round has one fixed order: a binary tree with a cohort
at each leaf. Any subtree can be summed on one actor, and those sums are added up the rest of the tree. The
bits are the same wherever the tree is cut, so the cut alone follows the actors.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from operator import itemgetter
from typing import TypeVar

import numpy as np

from rayfl.data.dataset import Array

Cohort = tuple[int, ...]
T = TypeVar("T")
TASK_BYTES = 64 * 2**20


def clients_in_a_task(state_bytes: int) -> int:
    """The most clients whose states can travel together, without filling a process's memory."""
    return max(TASK_BYTES // max(state_bytes, 1), 1)


def task_count(clients: int, state_bytes: int) -> int:
    return max(math.ceil(clients / clients_in_a_task(state_bytes)), 1)


def form_cohorts(clients: Array, sizes: Array, cohort_size: int) -> list[Cohort]:
    """As few cohorts as `cohort_size` allows, evenly filled, with clients of like size together."""
    largest_first = clients[np.argsort(-sizes, kind="stable")].tolist()
    count = math.ceil(len(clients) / cohort_size)
    size, longer = divmod(len(clients), count)
    starts = [place * size + min(place, longer) for place in range(count + 1)]
    return [tuple(largest_first[start:stop]) for start, stop in pairwise(starts)]


@dataclass(frozen=True)
class Tree:
    """A tree over cohorts, in which the two halves of every subtree have about equal work.

    It is split only as far as it is walked, so the driver does not plan what the actors will add up.
    """

    work: dict[Cohort, int]

    @property
    def clients(self) -> Cohort:
        return tuple(chain.from_iterable(self.work))

    @property
    def size(self) -> int:
        """How many clients it has."""
        return sum(map(len, self.work))

    @cached_property
    def total(self) -> int:
        return sum(self.work.values())

    def at(self, path: str) -> "Tree":
        """The subtree at the end of a path of 0 for left and 1 for right."""
        return self.halves[int(path[0])].at(path[1:]) if path else self

    @cached_property
    def halves(self) -> tuple["Tree", "Tree"]:
        sides: tuple[dict[Cohort, int], ...] = ({}, {})
        loads = [0, 0]
        for cohort, work in sorted(self.work.items(), key=itemgetter(1), reverse=True):
            lighter = int(loads[1] < loads[0])
            sides[lighter][cohort] = work
            loads[lighter] += work
        return Tree(sides[0]), Tree(sides[1])

    def fold(self, leaf: Callable[["Tree"], T], add: Callable[[T, T], T], depth: float = math.inf) -> T:
        """Call `leaf` on the subtrees at `depth`, from left to right, and add the results up the tree."""
        if len(self.work) == 1 or depth == 0:
            return leaf(self)
        left, right = self.halves
        return add(left.fold(leaf, add, depth - 1), right.fold(leaf, add, depth - 1))

    def cut(self, depth: int) -> list["Tree"]:
        """The subtrees that `fold` visits."""
        return self.fold(lambda tree: [tree], list.__add__, depth)


def add_by_paths(sums: Mapping[str, T], add: Callable[[T, T], T], path: str = "") -> T:
    """The sum of the subtree at `path`, from the sums of subtrees that make it up."""
    if path in sums:
        return sums[path]
    return add(add_by_paths(sums, add, f"{path}0"), add_by_paths(sums, add, f"{path}1"))

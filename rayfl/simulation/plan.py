"""Which of a round's clients train together, and in what order their uploads are added.

Floating-point sums depend on their order, so a round has one fixed order: a binary tree with a cohort
at each leaf. Any subtree can be summed on one actor, and the driver adds the rest of the tree. The bits
are the same wherever the tree is cut, so the cut alone follows the number of actors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rayfl.data.dataset import Array

Cohort = tuple[int, ...]
T = TypeVar("T")
TASK_BYTES = 64 * 2**20


def task_count(clients: int, state_bytes: int) -> int:
    """The fewest tasks in which so many clients' states can travel, without filling the driver's memory."""
    return max(math.ceil(clients * state_bytes / TASK_BYTES), 1)


def form_cohorts(clients: Array, sizes: Array, cohort_size: int) -> list[Cohort]:
    """As few cohorts as `cohort_size` allows, evenly filled, with clients of like size together."""
    largest_first = clients[np.argsort(-sizes, kind="stable")]
    return [
        tuple(part.tolist()) for part in np.array_split(largest_first, math.ceil(len(clients) / cohort_size))
    ]


@dataclass(frozen=True)
class Tree:
    """A cohort, or two subtrees."""

    clients: Cohort
    halves: tuple["Tree", "Tree"] | None = None

    @classmethod
    def balanced(cls, work: dict[Cohort, int]) -> "Tree":
        """A tree over cohorts in which the two halves of every subtree have about equal work."""
        if len(work) == 1:
            return cls(next(iter(work)))
        sides: tuple[dict[Cohort, int], ...] = ({}, {})
        loads = [0, 0]
        for cohort in sorted(work, key=lambda cohort: -work[cohort]):
            lighter = int(loads[1] < loads[0])
            sides[lighter][cohort] = work[cohort]
            loads[lighter] += work[cohort]
        left, right = map(cls.balanced, sides)
        return cls(left.clients + right.clients, (left, right))

    def fold(self, leaf: Callable[["Tree"], T], add: Callable[[T, T], T], depth: float = math.inf) -> T:
        """Call `leaf` on the subtrees at `depth`, from left to right, and add the results up the tree."""
        if self.halves is None or depth == 0:
            return leaf(self)
        left, right = self.halves
        return add(left.fold(leaf, add, depth - 1), right.fold(leaf, add, depth - 1))

    def cut(self, depth: int) -> list["Tree"]:
        """The subtrees that `fold` visits."""
        return self.fold(lambda tree: [tree], list.__add__, depth)

    def cut_depth(self, workers: int) -> int:
        """One subtree for each worker if their number allows it, and otherwise enough to even the load."""
        if len(self.cut(workers)) <= workers:  # every cohort can have its own, however lopsided the tree
            return workers
        depth = math.ceil(math.log2(workers))
        return depth if workers == 2**depth else depth + 1

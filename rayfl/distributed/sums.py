"""Decides which of a round's partial sums an actor adds next. They are named by their paths in the tree."""

from collections import Counter
from typing import Any, NamedTuple

# Smaller sums wait for their neighbours, since a call would take longer than the adding.
_WORTH_A_CALL = 8 * 2**20


class StoredSum(NamedTuple):
    path: str
    place: Any  # in shared memory, or a reference to it in the object store of its node
    node: str
    size: int  # in bytes


class Addition(NamedTuple):
    """Sums that together make that of one subtree."""

    path: str
    sums: list[StoredSum]

    @property
    def size(self) -> int:
        return sum(one.size for one in self.sums)

    @property
    def nodes(self) -> set[str]:
        return {one.node for one in self.sums}

    @property
    def best_node(self) -> str:
        return Counter(one.node for one in self.sums).most_common(1)[0][0]


class PendingSums:
    def __init__(self) -> None:
        self._waiting: dict[str, Addition] = {}  # by path. All the sums of one are on one node
        self.due: list[Addition] = []
        self.last: Addition | None = None  # for the driver

    def arrive(self, arrived: StoredSum) -> None:
        ours = Addition(arrived.path, [arrived])
        while ours.path and (theirs := self._waiting.pop(_sibling(ours.path), None)):
            if ours.nodes == theirs.nodes:
                ours = Addition(ours.path[:-1], ours.sums + theirs.sums)
            elif len(ours.sums) == len(theirs.sums) == 1:
                self._finish(Addition(ours.path[:-1], ours.sums + theirs.sums))
                return
            else:  # each node adds its own first, so that only one sum crosses
                self._finish(ours)
                self._finish(theirs)
                return
        if ours.path and ours.size < _WORTH_A_CALL:
            self._waiting[ours.path] = ours
        else:
            self._finish(ours)

    def _finish(self, addition: Addition) -> None:
        count = len(addition.sums)
        if not addition.path and (count == 1 or (count == 2 and addition.size < _WORTH_A_CALL)):
            self.last = addition
        elif count == 1:
            self._waiting[addition.path] = addition
        else:
            self.due.append(addition)


def _sibling(path: str) -> str:
    return path[:-1] + ("1" if path.endswith("0") else "0")

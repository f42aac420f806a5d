"""A pool's client actors: which are ready for work, and the replacing of those that are lost."""

import time
from collections import Counter, deque
from typing import Any

import ray
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError

from rayfl.core.errors import InputError, RunError
from rayfl.distributed.client_actor import Description, Handle, start_client_actor
from rayfl.distributed.lines import ActorLine
from rayfl.distributed.nodes import require_same_software, this_node
from rayfl.runner.resources import ResourcePlan

DEATHS = (RayActorError, ObjectLostError, OutOfMemoryError, NodeDiedError)
_FAILED_STARTS = 4
_START_SECONDS = 600


class PoolMembers:
    """An actor gets work only once it has answered, so one that finds no room holds nothing up."""

    def __init__(self, actors: list[Handle], plan: ResourcePlan) -> None:
        self.actors, self.plan = actors, plan  # by slot
        self.idle: deque[int] = deque()
        self.awaited: dict[Any, int] = {}  # the slots that are yet to answer, by their answer
        self.descriptions: dict[int, Description] = {}
        self._lines: dict[int, ActorLine] = {}
        self.notices: list[str] = []
        self._failed_starts: Counter[int] = Counter()
        self._empty_since: float | None = None
        self._here = this_node()
        for slot in range(len(actors)):
            self.call(slot)

    def node_of(self, slot: int) -> str:
        return self.descriptions[slot].node

    def is_here(self, slot: int) -> bool:
        """Whether it is on the driver's node."""
        return self.node_of(slot) == self._here

    def idle_on(self, node: str) -> int | None:
        """An idle actor there. If the node has no actor that is up, any idle one."""
        if not self.idle:
            return None
        for slot in reversed(self.idle):  # the last to have worked is the likeliest to be in cache
            if self.node_of(slot) == node:
                return slot
        up = self.descriptions.keys() - self.awaited.values()
        return None if any(self.node_of(slot) == node for slot in up) else self.idle[0]

    def line_to(self, slot: int) -> ActorLine:
        if slot not in self._lines or self._lines[slot].is_closed:
            self._lines[slot] = ActorLine(self.actors[slot])
        return self._lines[slot]

    def hang_up(self, slot: int) -> None:
        """Then the actor takes calls through Ray again."""
        if line := self._lines.pop(slot, None):
            line.close()

    def call(self, slot: int) -> None:
        self.hang_up(slot)
        self.awaited[self.actors[slot].describe.remote()] = slot

    def admit(self, answer: Any) -> None:
        slot = self.awaited.pop(answer)
        try:
            description: Description = ray.get(answer)
        except DEATHS as error:
            self._failed_starts[slot] += 1
            self.replace(slot, "died")  # even before an error, since a sweep's next trial uses this pool
            if self._failed_starts[slot] >= _FAILED_STARTS:
                raise RunError(f"a client actor failed to start {_FAILED_STARTS} times. {error}") from error
            return
        try:
            if description != self.descriptions.get(slot):
                self._check(description)
        except InputError:
            self.replace(slot, "had other software")
            raise
        self.descriptions[slot], self._failed_starts[slot] = description, 0
        self.idle.append(slot)

    def replace(self, slot: int, reason: str) -> None:
        ray.kill(self.actors[slot])
        self.actors[slot] = start_client_actor(self.plan)
        self.call(slot)
        self.notices.append(f"Client actor {slot} {reason}. It was replaced, and its work done again.")
        while self.idle:  # they may have been on the same node
            self.call(self.idle.popleft())

    def require_some(self) -> None:
        """Give up once no actor has been up for a long time."""
        if len(self.awaited) < len(self.actors):
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = time.monotonic()
        elif time.monotonic() - self._empty_since > _START_SECONDS:
            raise RunError(
                f"the run needs {self.plan}, but for {_START_SECONDS} s the cluster has had room for none. "
                "Other work may hold its resources, or its nodes are gone. Run the same command to resume."
            )

    def _check(self, description: Description) -> None:
        if description.node != self._here:
            require_same_software(description.software, description.address)
        if self.plan.gpus and description.device == "cpu" and not self.descriptions:
            self.notices.append(
                "Ray has given the actors a GPU that PyTorch cannot use. They train on the CPU."
            )
        known = {other.kernels for other in self.descriptions.values()}
        if known and description.kernels not in known:
            self.notices.append(
                f"The client actors' hardware differs ({', '.join(sorted({*known, description.kernels}))}), "
                "so the last bits of the results may depend on which one did what."
            )

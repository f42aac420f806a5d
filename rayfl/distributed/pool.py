"""An executor over client actors. The work of one that dies or hangs is done again by another."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import ray

from rayfl.distributed.calls import Calls, InputLostError, Request
from rayfl.distributed.client_actor import Handle
from rayfl.distributed.local_exchange import LocalExchange
from rayfl.distributed.members import PoolMembers
from rayfl.distributed.parcels import Parcel
from rayfl.distributed.shares import Speeds
from rayfl.distributed.training import TreeTraining
from rayfl.distributed.transport import pack, pack_task, unpack
from rayfl.runner.resources import ResourcePlan
from rayfl.simulation.executor import WorkerTask
from rayfl.simulation.training import PartialSum, TreeWork
from rayfl.storage.run_state import Broadcast
from rayfl.storage.saved_states import StatesLostError

R = TypeVar("R")

# How far, in tasks for each actor, `map` may run ahead of the oldest result that is still out.
_LEAD = 4


class ActorPool:
    def __init__(self, actors: list[Handle], plan: ResourcePlan, start_seconds: float = 60) -> None:
        """A run waits up to `start_seconds` for all the actors, and then starts with those that are up."""
        self.members = PoolMembers(actors, plan)
        self.calls = Calls(self.members)
        self._start_seconds = start_seconds

    def serve(self, run: Parcel, timeout: float) -> None:
        """From now on, tasks belong to `run`, which holds a `Prepared`."""
        self.calls.abandon()
        self.calls.serve(run, timeout)
        self._speeds, self._exchange = Speeds(), LocalExchange.create()

    @property
    def workers(self) -> int:
        return len(self.members.actors)

    def devices(self) -> list[str]:
        members, deadline = self.members, time.monotonic() + self._start_seconds
        while members.awaited and not (members.idle and time.monotonic() > deadline):
            self.calls.wait()
        if members.awaited and self._start_seconds:
            members.notices.append(f"Starting with {len(members.idle)} of {self.workers} client actors.")
        self._start_seconds = 0
        return [description.device for _, description in sorted(members.descriptions.items())]

    def train(self, work: TreeWork, broadcast: Broadcast) -> PartialSum:
        self.calls.abandon()
        return TreeTraining(self.calls, self._speeds, self._exchange, work, broadcast).run()

    def map(self, tasks: Iterable[WorkerTask[R]], broadcast: Broadcast) -> Iterator[R]:
        calls, idle, shared = self.calls, self.members.idle, ray.put(pack(broadcast))
        calls.abandon()

        def packed(request: Request, slot: int) -> Request:
            task, stored = pack_task(request.task, leaves_node=not self.members.is_here(slot))
            return replace(request, arguments=(task, shared, *stored))

        fresh = (Request(number, "execute", (), task=task) for number, task in enumerate(tasks))
        queue = deque(islice(fresh, 1))
        finished: dict[int, Any] = {}
        due = 0
        while queue or finished or calls.running:
            while idle and queue and queue[0].subject < due + (_LEAD + 1) * self.workers:
                calls.send(idle[0], packed(queue.popleft(), idle[0]))
                if not queue:
                    queue.extend(islice(fresh, 1))
            if due in finished:
                # An error waits for its turn too, so that the one reported does not depend on timing.
                if isinstance(outcome := finished.pop(due), Exception):
                    raise outcome
                due += 1
                yield unpack(outcome)
                continue
            for request, outcome in calls.wait():
                if isinstance(outcome, InputLostError):
                    raise StatesLostError from outcome
                if outcome is Calls.ACTOR_LOST:
                    queue = deque(sorted([request, *queue], key=lambda one: one.subject))
                else:
                    finished[request.subject] = outcome

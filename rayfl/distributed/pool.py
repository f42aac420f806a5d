"""An executor over client actors. The work of one that dies or hangs is done again by another."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, TypeVar

import ray
from ray.exceptions import RayTaskError

from rayfl.core.errors import InputError, RunError
from rayfl.distributed.client_actor import Handle
from rayfl.distributed.heartbeat import HangDetector
from rayfl.distributed.members import DEATHS, PoolMembers
from rayfl.distributed.transport import Packet, pack, unpack
from rayfl.runner.resources import ResourcePlan
from rayfl.simulation.executor import WorkerTask
from rayfl.storage.run_state import Broadcast

R = TypeVar("R")

# A task that has outlived this many actors is probably what kills them, or hangs them.
_MOST_DEATHS, _MOST_HANGS = 4, 2
# How far, in tasks for each actor, the pool may run ahead of the oldest result that is still out.
_LEAD = 4
_POLL_SECONDS = 0.25


@contextmanager
def own_errors() -> Iterator[None]:
    """Take rayfl's errors back out of Ray's wrapping."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise


@dataclass
class _Request:
    number: int
    task: Packet
    deaths: int = 0
    hangs: int = 0


class ActorPool:
    def __init__(self, actors: list[Handle], plan: ResourcePlan, start_seconds: float = 60) -> None:
        """A run waits up to `start_seconds` for all the actors, and then starts with those that are up."""
        self.members = PoolMembers(actors, plan)
        self.after_waiting: Callable[[], None] = lambda: None  # may raise, to abandon the run
        self._start_seconds = start_seconds
        self._running: dict[Any, tuple[int, _Request, HangDetector]] = {}  # by result

    def serve(self, run: Any, timeout: float) -> None:
        """From now on, tasks belong to `run`, a reference to a `Prepared`."""
        self._run, self._timeout = [run], timeout

    @property
    def workers(self) -> int:
        return len(self.members.actors)

    def devices(self) -> list[str]:
        members, deadline = self.members, time.monotonic() + self._start_seconds
        while members.awaited and not (members.idle and time.monotonic() > deadline):
            self._wait([])
        if members.awaited and self._start_seconds:
            members.notices.append(f"Starting with {len(members.idle)} of {self.workers} client actors.")
        self._start_seconds = 0
        return [description.device for _, description in sorted(members.descriptions.items())]

    def map(self, tasks: Iterable[WorkerTask[R]], broadcast: Broadcast) -> Iterator[R]:
        members, running = self.members, self._running
        while running:  # of a call that was abandoned
            members.call(running.popitem()[1][0])
        shared, fresh = ray.put(pack(broadcast)), map(_Request, count(), map(pack, tasks))
        queue = deque(islice(fresh, 1))
        finished: dict[int, R | Exception] = {}
        due = 0

        while queue or running or finished:
            while members.idle and queue and (queue[0].number < due + (_LEAD + 1) * self.workers):
                self._send(members.idle.popleft(), queue.popleft(), shared)
                if not queue:
                    queue.extend(islice(fresh, 1))
            if due in finished:
                # An error waits for its turn too, so that the one reported does not depend on timing.
                if isinstance(result := finished.pop(due), Exception):
                    raise result
                due += 1
                yield result
                continue
            lost = self._hung()
            if not lost and (ready := self._wait(list(running))):
                lost = self._collect(ready, finished)
            if lost:
                queue = deque(sorted([*lost, *queue], key=lambda request: request.number))

    def _send(self, slot: int, request: _Request, broadcast: Any) -> None:
        actor = self.members.actors[slot]
        result = actor.execute.remote(self._run, request.task, broadcast, self._timeout)
        self._running[result] = slot, request, HangDetector(actor._actor_id.hex(), result, self._timeout)

    def _wait(self, results: list[Any]) -> Any:
        """One of `results` that is ready, or None. An actor that answers meanwhile joins the idle ones."""
        self.members.require_some()
        try:
            ready, _ = ray.wait([*self.members.awaited, *results], timeout=_POLL_SECONDS)
        finally:
            self.after_waiting()
        if ready and ready[0] in self.members.awaited:
            self.members.admit(ready.pop())
        return ready[0] if ready else None

    def _collect(self, result: Any, finished: dict[int, Any]) -> list[_Request]:
        """Collect a result. If its actor has died, return the request, to be sent again."""
        slot, request, _ = self._running.pop(result)
        try:
            with own_errors():
                finished[request.number] = unpack(ray.get(result))
        except (InputError, RunError) as error:
            finished[request.number] = error
        except DEATHS as error:
            self.members.replace(slot, "died")
            request.deaths += 1
            if request.deaths >= _MOST_DEATHS:
                raise RunError(
                    f"{request.deaths} client actors in a row died on the same work. If memory ran out, "
                    f"lower runtime.actors or engine's cohort sizes. Ray's account of the last: {error}"
                ) from error
            return [request]
        self.members.idle.append(slot)
        return []

    def _hung(self) -> list[_Request]:
        hung = [self._running.pop(result) for result, (*_, w) in list(self._running.items()) if w.is_hung()]
        for slot, request, _ in hung:
            self.members.replace(slot, f"drew no batch for {self._timeout:g} s")
            request.hangs += 1
        if any(request.hangs >= _MOST_HANGS for _, request, _ in hung):
            raise RunError(
                f"the same work hung twice: no batch was drawn for {self._timeout:g} s. "
                "If it is only slow, raise runtime.timeout_seconds. To debug it, set runtime.backend=local."
            )
        return [request for _, request, _ in hung]

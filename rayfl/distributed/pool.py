"""An executor over client actors, which replaces any that dies and has its work done again."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from rayfl.core.errors import InputError, RunError
from rayfl.distributed.client_actor import Handle, start_client_actor
from rayfl.distributed.resources import ResourcePlan
from rayfl.distributed.transport import Packet, pack, unpack
from rayfl.simulation.executor import Task
from rayfl.simulation.state import Broadcast

R = TypeVar("R")

_DEATHS = (RayActorError, ObjectLostError, OutOfMemoryError)
# A task that has outlived this many actors is probably what kills them.
_ATTEMPTS = 4
# How far, in tasks for each actor, the pool may run ahead of the oldest result that is still out.
_LEAD = 4
_START_SECONDS = 300


@contextmanager
def own_errors() -> Iterator[None]:
    """Take rayfl's errors back out of Ray's wrapping."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise


class ActorPool:
    def __init__(self, actors: list[Handle], plan: ResourcePlan) -> None:
        self._actors = actors
        self._plan = plan
        self.run: list[Any] = []  # as `ClientActor.execute` takes it
        self.deaths: list[str] = []  # for the driver to report
        self.after_waiting: Callable[[], None] = lambda: None  # may raise, to abandon the run

    @property
    def workers(self) -> int:
        return len(self._actors)

    def devices(self) -> list[str]:
        """This also waits until all the actors are up."""
        return [self._device(slot) for slot in range(self.workers)]

    def map(self, tasks: Iterable[Task[R]], broadcast: Broadcast) -> Iterator[R]:
        shared = ray.put(pack(broadcast))
        fresh = enumerate(map(pack, tasks))
        again: deque[tuple[int, Packet]] = deque()
        idle = deque(range(self.workers))
        running: dict[Any, tuple[int, tuple[int, Packet]]] = {}
        finished: dict[int, R | Exception] = {}
        failures: Counter[int] = Counter()
        due = 0

        while True:
            while idle and (again or len(finished) < _LEAD * self.workers):
                if (numbered := again.popleft() if again else next(fresh, None)) is None:
                    break
                slot = idle.popleft()
                running[self._actors[slot].execute.remote(self.run, numbered[1], shared)] = slot, numbered
            if due in finished:
                # An error waits for its turn too, so that the one reported does not depend on timing.
                if isinstance(result := finished.pop(due), Exception):
                    raise result
                due += 1
                yield result
            elif not running:
                return
            else:
                try:
                    [ready], _ = ray.wait(list(running))
                finally:
                    self.after_waiting()
                slot, numbered = running.pop(ready)
                try:
                    with own_errors():
                        finished[numbered[0]] = unpack(ray.get(ready))
                except (InputError, RunError) as error:
                    finished[numbered[0]] = error
                except _DEATHS as error:
                    failures[numbered[0]] += 1
                    self._replace(slot, error, failures[numbered[0]])
                    again.append(numbered)
                idle.append(slot)

    def _device(self, slot: int, failures: int = 0) -> str:
        try:
            return ray.get(self._actors[slot].device.remote(), timeout=_START_SECONDS)
        except _DEATHS as error:
            self._replace(slot, error, failures + 1)
            return self._device(slot, failures + 1)
        except TimeoutError as error:
            raise RunError(
                f"the run needs {self._plan}, but after {_START_SECONDS} s the cluster has not found room "
                "for them. Other work may hold its resources; lower runtime.actors."
            ) from error

    def _replace(self, slot: int, error: Exception, failures: int) -> None:
        ray.kill(self._actors[slot])
        if failures >= _ATTEMPTS:
            raise RunError(
                f"{failures} client actors in a row died on the same work. If memory ran out, lower "
                f"runtime.actors or engine.cohort_size. Ray's account of the last: {error}"
            )
        self._actors[slot] = start_client_actor(self._plan)
        self.deaths.append(f"Client actor {slot} died. It was replaced, and its work done again.")

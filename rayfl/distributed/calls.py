"""Sends requests to a pool's idle actors, and finds out what became of them."""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from multiprocessing import connection
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayTaskError

from rayfl.core.errors import InputError, RunError
from rayfl.distributed.heartbeat import HangDetector
from rayfl.distributed.lines import MOST_REQUEST_BYTES, ActorLine
from rayfl.distributed.members import DEATHS, PoolMembers
from rayfl.distributed.parcels import Parcel

# A request that has outlived this many actors is probably what kills them, or hangs them.
_MOST_DEATHS, _MOST_HANGS = 4, 2
_POLL_SECONDS = 0.25
_GLANCE_SECONDS = 0.005  # at the lines, while other answers may come through Ray
_KEPT_METHODS = 4096


class InputLostError(Exception):
    """An object that a request refers to was on a node that has died."""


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
class Request:
    subject: Any  # what the sender knows it by
    method: str  # of the client actor
    arguments: tuple[Any, ...]
    outputs: int = 0  # further results, which stay where they are made
    task: Any = None  # which keeps the states that it refers to from being overwritten
    is_local: bool = False  # whether it needs only shared memory, and nothing of Ray's object store
    deaths: int = 0
    hangs: int = 0
    # Once it is sent:
    slot: int = -1
    node: str = ""
    results: list[Any] = field(default_factory=list)  # the outputs, or references to them
    line: ActorLine | None = None

    def in_place_of(self, lost: "Request") -> "Request":
        return replace(self, deaths=lost.deaths, hangs=lost.hangs)


class Calls:
    ACTOR_LOST = object()  # the outcome of a request that has to be sent again

    def __init__(self, members: PoolMembers) -> None:
        self.members = members
        self.after_waiting: Callable[[], None] = lambda: None  # may raise, to abandon the run
        self._running: dict[Any, tuple[Request, HangDetector]] = {}  # by their answers
        self._checked_at = 0.0
        self._method = lru_cache(_KEPT_METHODS)(_method_of)

    @property
    def running(self) -> list[Request]:
        return [request for request, _ in self._running.values()]

    def serve(self, run: Parcel, timeout: float) -> None:
        """From now on, requests belong to `run`, which holds a `Prepared`."""
        self._run, self._timeout = run, timeout
        self._have_run: set[Any] = set()  # the actors that need not be sent it again

    def abandon(self) -> None:
        """Forget the running requests. Their actors are idle again once they answer."""
        while self._running:
            self.members.call(self._running.popitem()[1][0].slot)

    def send(self, slot: int, request: Request) -> None:
        self.members.idle.remove(slot)
        actor = self.members.actors[slot]
        arguments = None if actor in self._have_run else self._run, self._timeout, *request.arguments
        is_local = request.is_local and actor in self._have_run
        if is_local and len(message := pickle.dumps((request.method, arguments))) <= MOST_REQUEST_BYTES:
            request.line = self.members.line_to(slot)
            request.line.send(message)
            answer = request.line.call
        else:
            self.members.hang_up(slot)
            answer = self._method(actor, request.method, request.outputs).remote(*arguments)
            if request.outputs:
                answer, *request.results = answer
        request.slot, request.node = slot, self.members.node_of(slot)
        self._running[answer] = request, HangDetector(actor._actor_id.hex(), answer, self._timeout)

    def wait(self) -> list[tuple[Request, Any]]:
        """The requests that end within a moment, each with its result, its error or `ACTOR_LOST`.

        An actor that answers meanwhile joins the idle ones.
        """
        if hung := self._hung():
            return [(request, self.ACTOR_LOST) for request in hung]
        self.members.require_some()
        try:
            ready = self._ready()
        finally:
            self.after_waiting()
        for answer in ready:
            if answer in self.members.awaited:
                self.members.admit(answer)
        return [self._collect(answer) for answer in ready if answer in self._running]

    def _ready(self) -> list[Any]:
        answers = [*self.members.awaited, *self._running]
        if lines := {request.line.answers: request.line.call for request in self.running if request.line}:
            needs_ray = len(lines) < len(answers)
            heard = connection.wait(list(lines), _GLANCE_SECONDS if needs_ray else _POLL_SECONDS)
            ready = [call for end, call in lines.items() if end in heard]
            if ready and not needs_ray:
                return ready
            others = [answer for answer in answers if answer not in ready]
        else:
            ready, others = ray.wait(answers, timeout=_POLL_SECONDS)
            if not ready or len(others) < 2:
                return list(ready)
        return [*ready, *ray.wait(others, num_returns=len(others), timeout=0)[0]]

    def _collect(self, answer: Any) -> tuple[Request, Any]:
        request, _ = self._running.pop(answer)
        try:
            with own_errors():
                if request.line:
                    outcome, *request.results = request.line.receive()
                else:
                    outcome = ray.get(answer)
            self._have_run.add(self.members.actors[request.slot])
        except (InputError, RunError) as error:
            outcome = error
        except DEATHS as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, ObjectLostError):
                outcome = InputLostError(str(error))
            else:
                self._note_death(request, error)
                return request, self.ACTOR_LOST
        self.members.idle.append(request.slot)
        return request, outcome

    def _note_death(self, request: Request, error: Exception) -> None:
        self.members.replace(request.slot, "died")
        request.deaths += 1
        if request.deaths >= _MOST_DEATHS:
            raise RunError(
                f"{request.deaths} client actors in a row died on the same work. If memory ran out, "
                f"lower runtime.actors or engine's cohort sizes. Ray's account of the last: {error}"
            ) from error

    def _hung(self) -> list[Request]:
        if time.monotonic() - self._checked_at < _POLL_SECONDS:
            return []
        self._checked_at = time.monotonic()
        answers = [answer for answer, (_, detector) in self._running.items() if detector.is_hung()]
        hung = [self._running.pop(answer)[0] for answer in answers]
        for request in hung:
            self.members.replace(request.slot, f"drew no batch for {self._timeout:g} s")
            request.hangs += 1
        if any(request.hangs >= _MOST_HANGS for request in hung):
            raise RunError(
                f"the same work hung twice: no batch was drawn for {self._timeout:g} s. "
                "If it is only slow, raise runtime.timeout_seconds. To debug it, set runtime.backend=local."
            )
        return hung


def _method_of(actor: Any, name: str, outputs: int) -> Any:
    return getattr(actor, name).options(num_returns=1 + outputs)

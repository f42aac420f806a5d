"""Calls an actor on the driver's Linux machine through two pipes, which is quicker than a call through Ray.

The actor answers them inside one call of Ray's, which lasts until the driver hangs up. An error or a death
ends that call, so Ray reports it as it would any other.
"""

import os
import pickle
from collections.abc import Generator
from contextlib import closing, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import ray

from rayfl.core.errors import RunError
from rayfl.storage.shared_memory import SharedFile

MOST_REQUEST_BYTES = 2**15  # so much fits into a pipe, even if its actor has stopped reading


class ActorLine:
    """The driver's end. The actor takes no other call while it is open."""

    def __init__(self, actor: Any) -> None:
        self._unread, self._requests = Pipe(duplex=False)
        self.answers, self._unwritten = Pipe(duplex=False)
        self.call = actor.listen.remote(
            *(SharedFile.of(end.fileno()) for end in (self._unread, self._unwritten))
        )

    def send(self, request: bytes) -> None:
        self._requests.send_bytes(request)

    def receive(self) -> Any:
        """Once `answers` can be read, or `call` has ended."""
        self._unwritten.close()  # the actor has opened its own by now. If it dies, the pipe therefore ends
        with suppress(EOFError, OSError):
            return self.answers.recv()
        self.close()
        ray.get(self.call)
        raise RunError("a client actor hung up without an answer")

    @property
    def is_closed(self) -> bool:
        return self.answers.closed

    def close(self) -> None:
        if not self.is_closed:
            self.send(b"")  # a process that has been forked from this one would keep the pipe from ending
        for end in (self._unread, self._requests, self.answers, self._unwritten):
            end.close()


def answer_calls(actor: object, requests: SharedFile, answers: SharedFile) -> None:
    """The actor's end. A request is a pickle of a method's name and its arguments."""
    exchange = _exchange(requests, answers)
    with closing(exchange):
        request = next(exchange)
        while request:
            method, arguments = pickle.loads(request)
            request = exchange.send(pickle.dumps(getattr(actor, method)(*arguments)))


def _exchange(requests: SharedFile, answers: SharedFile) -> Generator[bytes, bytes]:
    """It gives each request, and takes its answer. An empty one means that the driver has gone or hung up."""
    with (
        suppress(EOFError, OSError),
        Connection(requests.open(os.O_RDONLY), writable=False) as incoming,
        Connection(answers.open(os.O_WRONLY), readable=False) as outgoing,
    ):
        while True:
            outgoing.send_bytes((yield incoming.recv_bytes()))
    yield b""

"""Everything about a run that changes. It moves forward a whole round at a time."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from rayfl.core.server import Server
from rayfl.core.tensors import Tensors, copied, digest, flatten
from rayfl.data.dataset import Array
from rayfl.simulation.job import Job


@dataclass(frozen=True)
class Broadcast:
    """What the server sends out."""

    weights: Tensors
    extras: Tensors  # the algorithm's `broadcast`, flattened


@dataclass
class RunState:
    round: int  # the last one committed
    broadcast: Broadcast
    server: Tensors  # the algorithm's server `state`, flattened
    visits: Array  # the rounds that each client has taken part in
    last_visit: Array  # the last of them, or 0
    clients: dict[int, Tensors] = field(default_factory=dict)  # only those that have something saved

    @classmethod
    def first(cls, job: Job) -> "RunState":
        shared = copied({name: tensor for name, tensor in job.initial.items() if name not in job.private})
        server = Server(job.network.layout, job.federation.clients, shared, rounds=job.rounds)
        job.algorithm.start(server)
        broadcast = Broadcast(server.weights, flatten(server.broadcast))
        return cls(0, broadcast, flatten(server.state), *np.zeros((2, job.federation.clients), np.int64))

    def saved_by(self, clients: tuple[int, ...]) -> dict[int, Tensors]:
        return {client: self.clients[client] for client in clients if client in self.clients}

    def tensors(self) -> Tensors:
        """The server's state and every client's, under one set of names."""
        parts = {"weights": self.broadcast.weights, "broadcast": self.broadcast.extras, "server": self.server}
        return flatten(parts | {str(client): saved for client, saved in self.clients.items()})

    def fingerprint(self) -> str:
        return short_hash(digest(self.tensors()))


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

"""Everything about a run that changes. It moves forward a whole round at a time."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from rayfl.core.tensors import Tensors, digest, flatten, size_in_bytes
from rayfl.data.dataset import Array
from rayfl.storage.client_store import ClientStore
from rayfl.storage.saved_states import SavedState


@dataclass(frozen=True)
class Broadcast:
    """What the server sends out."""

    weights: Tensors
    extras: Tensors  # the algorithm's `broadcast`, flattened

    @property
    def nbytes(self) -> int:
        return size_in_bytes(self.weights) + size_in_bytes(self.extras)


@dataclass
class RunState:
    round: int  # the last one committed
    broadcast: Broadcast
    server: Tensors  # the algorithm's server `state`, flattened
    visits: Array  # the rounds that each client has taken part in
    last_visit: Array  # the last of them, or 0
    clients: ClientStore
    is_concluded: bool = False  # whether the algorithm's `conclude` has followed the last round
    # By name, what each client last put into its `log`, or NaN. It changes no result.
    logged: dict[str, Array] = field(default_factory=dict)
    # The sampler's own: the simulated time, and the updates in flight. It is no part of the fingerprint.
    schedule: Tensors = field(default_factory=dict)

    def note_visits(self, clients: Array) -> None:
        """Of the last round. A client may be listed more than once."""
        np.add.at(self.visits, clients, 1)
        self.last_visit[clients] = self.round

    def note_logged(self, by_client: dict[int, dict[str, float]]) -> None:
        for client, values in by_client.items():
            for name, value in values.items():
                if name not in self.logged:
                    self.logged[name] = np.full(len(self.visits), np.nan)
                self.logged[name][client] = value

    def saved_by(self, clients: tuple[int, ...]) -> dict[int, SavedState]:
        if not self.clients.largest:
            return {}
        return {client: self.clients.saved(client) for client in clients if client in self.clients}

    def server_tensors(self) -> Tensors:
        broadcast = self.broadcast
        return flatten({"weights": broadcast.weights, "broadcast": broadcast.extras, "server": self.server})

    def fingerprint(self) -> str:
        result = hashlib.sha256(digest(self.server_tensors()))
        for client, saved in self.clients.items():
            result.update(f"{client}\0".encode() + digest(saved))
        return short_hash(result.digest())


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

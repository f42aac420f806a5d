"""The seams between the clients' training and the algorithm's update.

    each client's uploads -> the steps' client halves -> the aggregator -> the steps' server halves

An algorithm's closing phase passes through them too. It uploads no `weights` unless the algorithm sends them.

Steps and aggregators keep nothing on themselves. What must last goes into `client.state`, `server.state` or
`server.broadcast`, which are committed and checkpointed with the round.
"""

from typing import ClassVar

from rayfl.core.client import Client
from rayfl.core.server import Server
from rayfl.core.tensors import Tensors
from rayfl.core.uploads import Totals, Upload
from rayfl.storage.run_state import RunState


class UpdateStep:
    """Changes the updates on their way to the algorithm, as clipping, compression or noise would.

    The client halves run in the order of the steps, and the server halves in the reverse order.
    """

    acts_in_closing_phase: ClassVar[bool] = True
    acts_without_updates: ClassVar[bool] = False  # whether the server steps in a round in which none arrives
    # Whether it uses more of a client than `round`, `device`, `layout` and `received`. If no step does,
    # one client may stand in for all.
    tells_clients_apart: ClassVar[bool] = True

    def start(self, server: Server) -> None:
        """Fill in what the step needs in the server's first `state` and `broadcast`."""

    def on_client(self, client: Client, uploads: dict[str, Upload], start: Tensors) -> dict[str, Upload]:
        """The uploads to send in place of these. `start` has the weights that the client was sent."""
        return uploads

    def on_server(self, server: Server) -> None:
        """Change `server.received` before the algorithm sees it."""

    def columns(self, state: RunState) -> dict[str, float]:
        """Further columns for rounds.parquet, once a round is committed."""
        return {}


class Aggregator:
    """Combines the clients' uploads. This one adds them up the round's fixed tree, and takes their mean."""

    def add(self, totals: Totals, client: int, key: str, upload: Upload) -> None:
        """Fold one upload into its cohort's totals, where the client has trained."""
        totals.add(client, key, upload)

    def combine(self, totals: Totals, server: Server) -> dict[str, Tensors]:
        """`server.received`, from the whole round's totals. What stays in `totals.each` is `collected`."""
        return totals.results(server.weights)

    def held_bytes(self, participants: int) -> int:
        """The memory that it takes on the driver, beyond that of a few models."""
        return 0

"""What an algorithm sees of the server."""

from dataclasses import dataclass, field

from rayfl.core.tensors import Layout, State, Tensors


@dataclass
class Server:
    """The server during one update. Changes take effect together, when the round is committed."""

    layout: Layout
    clients: int  # the size of the population
    weights: Tensors  # the shared part of the model
    round: int = 0
    rounds: int = 0  # in the whole run
    participants: list[int] = field(default_factory=list)
    log: dict[str, float] = field(default_factory=dict)  # further columns for this round in rounds.parquet
    state: State = field(default_factory=dict)  # kept on the server
    broadcast: State = field(default_factory=dict)  # kept too, and sent to participants as `received`
    # This round's means and sums. Where no client sent an entry of `weights`, it has its old value.
    received: dict[str, Tensors] = field(default_factory=dict)
    # This round's `send_each` uploads, by key and then by client.
    collected: dict[str, dict[int, Tensors]] = field(default_factory=dict)
    # Entries to put into clients' states, by client.
    replies: dict[int, State] = field(default_factory=dict)

    @property
    def parameters(self) -> Tensors:
        """The shared tensors that gradients train."""
        return {name: self.weights[name] for name in self.layout.parameters() if name in self.weights}

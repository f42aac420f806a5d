"""The first seam of a round: who takes part, and from which version of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from rayfl.core.randomness import generator
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.data.federation import Rows
from rayfl.simulation.conditions import Conditions
from rayfl.storage.run_state import Broadcast, RunState

# From clients, and the most samples to use of each, to their training losses under the newest model.
LossMeter = Callable[[Array, int | None], Array]


@dataclass(frozen=True)
class Group:
    """Clients that train from the same version of the model."""

    clients: Array
    broadcast: Broadcast
    stragglers: dict[int, float] = field(default_factory=dict)  # the share of its steps that each takes
    rows: dict[int, Array] = field(default_factory=dict)  # to train on, in place of a client's own
    earlier_visits: int = 0  # that each of them has made in this round, in the groups before


@dataclass(frozen=True)
class Selection:
    """Who takes part in one round."""

    participants: Array  # those who report back; the round counts as their visit
    groups: list[Group]  # their uploads are added in this order
    downloads: int  # how many clients are sent the model
    communicates: bool = True  # whether any bytes travel
    columns: dict[str, float] = field(default_factory=dict)  # further ones, for rounds.parquet
    schedule: Tensors = field(default_factory=dict)  # the state's, once the round is committed


@dataclass(frozen=True)
class Draw:
    """The clients that are asked to train, in order."""

    sampled: Array
    polled: dict[int, int] = field(default_factory=dict)  # those asked for a loss first, on so many samples


@dataclass(frozen=True)
class Sampler(ABC):
    """Chooses each round's clients. The choice depends only on the seed and on the run's state."""

    seed: int
    train: Rows
    is_new: Array  # whether each client is held out of the rounds
    count: int  # how many clients a round asks for
    conditions: Conditions

    @cached_property
    def eligible(self) -> Array:
        """The clients that rounds are sampled from. If only some are online at a time, in their order."""
        clients = np.flatnonzero((self.train.sizes() > 0) & ~self.is_new)
        if self.conditions.take_turns:
            return generator(self.seed, "turns").permutation(clients)
        return clients

    @abstractmethod
    def select(self, state: RunState, meter: LossMeter) -> Selection:
        """The clients of the round that follows `state`."""

    def selection_of(self, clients: Array, state: RunState) -> Selection:
        """Exactly these clients, from the newest model."""
        groups = [Group(clients, state.broadcast)] if len(clients) else []
        return Selection(clients, groups, downloads=len(clients))

    def expected_states(self, rounds: int, concludes: bool) -> float:
        """How many clients are expected to have a state at the end of the run."""
        clients = len(self.eligible)
        return clients if concludes else clients * (1 - (1 - min(self.count / clients, 1)) ** rounds)

    def held_models(self, rounds: int) -> int:
        """The most earlier versions of the model that its schedule holds."""
        return 0


class UniformSampler(Sampler):
    """A uniform sample of the clients that are online. Some of them may then drop out or straggle."""

    def select(self, state: RunState, meter: LossMeter) -> Selection:
        online = self.conditions.online(len(self.eligible), state.round + 1)
        return self.selection_from(self.draw(state, online, self.count, meter), online, state)

    def draw(self, state: RunState, online: range, count: int, meter: LossMeter) -> Draw:
        return Draw(sample_participants(self.eligible, count, self.seed, state.round + 1, online))

    def selection_from(self, draw: Draw, online: range, state: RunState) -> Selection:
        round, conditions, sampled = state.round + 1, self.conditions, draw.sampled
        participants = conditions.reporting(sampled, self.seed, round)
        slow = self._straggling(sampled, round)
        stragglers = {client: slow[client] for client in participants.tolist() if client in slow}

        columns: dict[str, float] = {}
        if not conditions.are_ideal:
            dropped = len(sampled) - len(participants)
            columns = {"available": len(online), "dropped": dropped, "stragglers": len(stragglers)}
        selection = self.selection_of(participants, state)
        groups = [replace(group, stragglers=stragglers) for group in selection.groups]
        downloads = len(draw.polled.keys() | set(sampled.tolist()))
        return replace(selection, groups=groups, downloads=downloads, columns=columns)

    def _straggling(self, sampled: Array, round: int) -> dict[int, float]:
        return self.conditions.straggling(sampled, self.seed, round)


class PooledSampler(UniformSampler):
    """For centralized training. Client 0 stands in for the participants, and nothing travels.

    It trains on as many rows as they hold together, drawn from all the eligible clients' rows.
    """

    def selection_of(self, clients: Array, state: RunState) -> Selection:
        groups = []
        if len(clients):
            count = int(self.train.sizes(clients).sum())
            rows = generator(self.seed, "pooled", state.round + 1).choice(self._rows, count, replace=False)
            groups.append(Group(np.array([0]), state.broadcast, rows={0: rows}))
        return Selection(clients, groups, downloads=0, communicates=False)

    def expected_states(self, rounds: int, concludes: bool) -> float:
        return 1

    def _straggling(self, sampled: Array, round: int) -> dict[int, float]:
        return {}

    @cached_property
    def _rows(self) -> Array:
        return self.train.numbers[np.repeat(~self.is_new, self.train.sizes())]


def sample_participants(
    eligible: Array, count: int, seed: int, round: int, online: range | None = None
) -> Array:
    """A uniform sample without replacement, in time that depends on `count` alone.

    It is of the positions in `online`, which may wrap around the end of `eligible`.
    """
    online = range(len(eligible)) if online is None else online
    places = generator(seed, "participants", round).choice(
        len(online), min(count, len(online)), replace=False
    )
    return np.sort(eligible[(online.start + places) % len(eligible)])

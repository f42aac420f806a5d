"""An experiment's `sampler`: the rules that choose a round's clients."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import PositiveInt

from rayfl.core.errors import InputError
from rayfl.core.options import Component, Registry
from rayfl.core.randomness import generator
from rayfl.data.dataset import Array
from rayfl.simulation.participation import Draw, LossMeter, UniformSampler
from rayfl.storage.run_state import RunState


class ClientPool(ABC):
    """What a sampling rule sees of one round. The arrays are read-only."""

    round: int
    count: int  # how many clients the round asks for
    clients: Array  # the indices of those that can be chosen: they have training data, and are online
    population: int  # how many there are when all are online
    samples: Array  # by index, the size of each client's training set
    visits: Array  # by index, the rounds that each has taken part in
    last_visit: Array  # by index, the last of them, or 0
    random: np.random.Generator  # depends only on the seed and the round

    @abstractmethod
    def losses(self, clients: Sequence[int] | Array, samples: int | None = None) -> Array:
        """Each client's mean training loss under the newest model, on at most `samples` of its samples.

        Each of these clients is sent the model, which counts in the bytes and on the clock.
        """


class SamplingRule(Component):
    @abstractmethod
    def choose(self, pool: ClientPool) -> Sequence[int] | Array:
        """Any number of `pool.clients`, each at most once."""


class UniformSampling(SamplingRule):
    """A fixed number of clients, without replacement."""

    def choose(self, pool: ClientPool) -> Array:
        online = len(pool.clients)
        return pool.clients[pool.random.choice(online, min(pool.count, online), replace=False)]


class PoissonSampling(SamplingRule):
    """Each client joins by itself, with the same chance."""

    def choose(self, pool: ClientPool) -> Array:
        # The same distribution as a coin for each client, in time that depends on the round's size alone.
        count = pool.random.binomial(len(pool.clients), min(pool.count / pool.population, 1))
        return pool.clients[pool.random.choice(len(pool.clients), count, replace=False)]


class PowerOfChoice(SamplingRule):
    """Draws candidates in proportion to their samples, and takes those with the highest loss."""

    paper = "Cho et al., 2022"
    candidates: PositiveInt | None = None  # default: twice the round's clients
    samples: PositiveInt | None = None  # that a candidate's loss is measured on. Default: all

    def choose(self, pool: ClientPool) -> Array:
        sizes = pool.samples[pool.clients]
        count = min(max(self.candidates or 2 * pool.count, pool.count), len(sizes))
        drawn = np.sort(pool.random.choice(pool.clients, count, replace=False, p=sizes / sizes.sum()))
        if count <= pool.count:
            return drawn
        losses = np.nan_to_num(pool.losses(drawn, self.samples), nan=np.inf)
        return drawn[np.argsort(-losses, kind="stable")[: pool.count]]


SAMPLING_RULES = Registry(
    "sampler",
    SamplingRule,
    {"uniform": UniformSampling, "poisson": PoissonSampling, "power_of_choice": PowerOfChoice},
)


@dataclass(frozen=True)
class RuleSampler(UniformSampler):
    """A rule makes the draw. The experiment's `conditions` apply before and after it, as usual."""

    rule: SamplingRule
    hides_losses: bool  # under privacy

    def draw(self, state: RunState, online: range, count: int, meter: LossMeter) -> Draw:
        pool = _RoundPool(self, state, online, count, meter)
        return Draw(np.sort(self.checked(self.rule.choose(pool), online, "chose")), pool.polled)

    def online_clients(self, online: range) -> Array:
        head = self.eligible[online.start : online.stop]
        wrapped = online.stop - len(self.eligible)
        return np.concatenate([head, self.eligible[:wrapped]]) if wrapped > 0 else head

    @cached_property
    def sizes(self) -> Array:
        return self.train.sizes()

    @cached_property
    def _positions(self) -> Array:
        """Of each client among the eligible, or -1."""
        positions = np.full(len(self.is_new), -1)
        positions[self.eligible] = np.arange(len(self.eligible))
        return positions

    def checked(self, given: Sequence[int] | Array, online: range, verb: str) -> Array:
        who, clients = f"sampler: {self.rule.title} {verb}", np.asarray(given)
        if clients.ndim != 1 or (len(clients) and clients.dtype.kind not in "iu"):
            raise InputError(f"{who} {given!r:.80}, which is not a list of clients' indices")
        clients = clients.astype(np.int64)
        is_client = (clients >= 0) & (clients < len(self._positions))
        positions = self._positions[np.where(is_client, clients, 0)]
        is_online = (positions >= 0) & ((positions - online.start) % len(self.eligible) < len(online))
        if len(strays := clients[~(is_client & is_online)]):
            raise InputError(f"{who} client {strays[0]}, which is not in pool.clients")
        if len(np.unique(clients)) < len(clients):
            raise InputError(f"{who} a client twice. Draw without replacement.")
        return clients


class _RoundPool(ClientPool):
    def __init__(
        self, sampler: RuleSampler, state: RunState, online: range, count: int, meter: LossMeter
    ) -> None:
        self.round, self.count, self.population = state.round + 1, count, len(sampler.eligible)
        self.clients, self.samples = _read_only(sampler.online_clients(online)), _read_only(sampler.sizes)
        self.visits, self.last_visit = _read_only(state.visits), _read_only(state.last_visit)
        self.random = generator(sampler.seed, "participants", self.round)
        self.polled: dict[int, int] = {}  # as in a `Draw`
        self._sampler, self._online, self._meter = sampler, online, meter

    def losses(self, clients: Sequence[int] | Array, samples: int | None = None) -> Array:
        who = f"sampler: {self._sampler.rule.title}"
        if self._sampler.hides_losses:
            raise InputError(
                f"{who} asks for the clients' losses, which privacy does not cover. Use sampler: poisson."
            )
        if samples is not None and samples < 1:
            raise InputError(f"{who} asks for losses on {samples} samples")
        asked = self._sampler.checked(clients, self._online, "asks for the loss of")
        for client, size in zip(asked.tolist(), self.samples[asked].clip(0, samples).tolist(), strict=True):
            self.polled[client] = self.polled.get(client, 0) + size
        return self._meter(asked, samples)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view

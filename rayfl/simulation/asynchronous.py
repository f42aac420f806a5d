"""An experiment's `asynchronous`: clients train all the time, and a round is one step of the server.

An update's lag τ is the number of steps that the server has made since its client was sent the model.

    FedBuff (Nguyen et al., AISTATS 2022):   after K arrivals, Δ = (1 / K)·Σ s(τ_i)·Δ_i
    FedAsync (Xie et al., 2019):             on each arrival, w ← (1 − α·s(τ))·w + α·s(τ)·w_i

The schedule does not depend on what training gives. So a client is trained only in the round in which its
update arrives, from the model that it was sent. An update in flight is just a client, a time and a version.
"""

import heapq
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from rayfl.core.client import Client
from rayfl.core.options import Component, Registry, refuse_unused_keys
from rayfl.core.randomness import generator
from rayfl.core.server import Server
from rayfl.core.tensors import Tensors, flatten, unflatten
from rayfl.core.uploads import Upload
from rayfl.simulation.clock import TICKS, ClientTiming
from rayfl.simulation.participation import Group, LossMeter, Sampler, Selection
from rayfl.simulation.updates import UPDATE, VECTOR, RoundStep, Uploads, VectorLayout, update_of
from rayfl.storage.run_state import Broadcast, RunState

_VERSION = "rayfl.version"  # in the broadcast: the number of steps that made this model
_SHARE = "rayfl.share"  # an upload: α·s(τ)
_HINGE_LAG, _HINGE_SLOPE = 4, 10


class Asynchrony(Component):
    concurrency: PositiveInt | None = None  # clients that train at once. Default: those of a round
    discount: Literal["polynomial", "hinge"] = "polynomial"
    exponent: NonNegativeFloat = 0.5

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.discount == "hinge":
            refuse_unused_keys(self, ("exponent",), "with the hinge")
        return self

    def factor(self, lag: int) -> float:
        """s(τ)."""
        if self.discount == "hinge":
            return 1 / (_HINGE_SLOPE * max(lag - _HINGE_LAG, 0) + 1)
        return float((1 + lag) ** -self.exponent)

    @property
    @abstractmethod
    def arrivals(self) -> int:
        """In one step of the server."""

    @abstractmethod
    def step(self, layout: VectorLayout) -> "LagDiscount": ...


class FedBuff(Asynchrony):
    """The server steps after every `buffer` arrivals, and discounts updates by their lag."""

    paper = "Nguyen et al., 2022"
    buffer: PositiveInt = 10

    @property
    def arrivals(self) -> int:
        return self.buffer

    def step(self, layout: VectorLayout) -> "LagDiscount":
        return LagDiscount(self)


class FedAsync(Asynchrony):
    """The server mixes each client's model into its own as it arrives."""

    paper = "Xie et al., 2019"
    mixing: float = Field(0.6, gt=0, le=1)

    @property
    def arrivals(self) -> int:
        return 1

    def step(self, layout: VectorLayout) -> "LagDiscount":
        return ModelMixing(self, layout, self.mixing)


ASYNCHRONIES = Registry("scheme", Asynchrony, {"fedbuff": FedBuff, "fedasync": FedAsync})


@dataclass(frozen=True)
class LagDiscount(RoundStep):
    method: Asynchrony

    def start(self, server: Server) -> None:
        server.broadcast[_VERSION] = 0

    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        update_of(uploads).mul_(self.factor(client))
        return uploads

    def on_server(self, server: Server) -> None:
        server.broadcast[_VERSION] = server.round

    def factor(self, client: Client) -> float:
        return self.method.factor(client.round - 1 - int(client.received[_VERSION]))


@dataclass(frozen=True)
class ModelMixing(LagDiscount):
    layout: VectorLayout
    mixing: float

    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        update_of(uploads).add_(self.layout.join(start))
        share = torch.tensor(self.mixing * self.factor(client), device=client.device)
        return uploads | {_SHARE: Upload("mean", {"share": share}, declared_bytes=0)}  # the server knows τ

    def on_server(self, server: Server) -> None:
        super().on_server(server)
        share, received = float(server.received.pop(_SHARE)["share"]), server.received
        received[UPDATE][VECTOR] = share * (received[UPDATE][VECTOR] - self.layout.join(server.weights))
        for name in server.layout.buffers():
            if name in server.weights and (old := server.weights[name]).is_floating_point():
                received["weights"][name] = old.lerp(received["weights"][name], share)


class _Flight(NamedTuple):
    """They sort in the order of arrival."""

    arrival: int
    client: int
    version: int


@dataclass(frozen=True)
class AsynchronousSampler(Sampler):
    """A round takes the next `count` arrivals.

    At one instant all arrivals are taken first, in the order of the clients. Then idle clients, drawn
    uniformly, start in their place.
    """

    concurrency: int
    timing: ClientTiming

    def select(self, state: RunState, meter: LossMeter) -> Selection:
        stored = unflatten(state.schedule)
        now, downloads, waves = int(stored.pop("now", 0)), 0, count()
        flights = [_Flight(*row) for row in stored.pop("flights", torch.zeros(0, 3)).tolist()]
        versions = {one.version: _as_broadcast(stored.get(str(one.version), {})) for one in flights}
        versions[state.round] = state.broadcast
        arrived: list[_Flight] = []
        while len(arrived) < self.count:
            if not flights or flights[0].arrival > now:
                for flight in self._started(flights, now, state, next(waves)):
                    heapq.heappush(flights, flight)
                    downloads += 1
            arrived.append(heapq.heappop(flights))
            now = arrived[-1].arrival

        schedule = {"now": torch.tensor(now), "flights": torch.tensor(sorted(flights)).long().view(-1, 3)}
        for version in sorted({flight.version for flight in flights}):
            sent = versions[version]
            schedule |= flatten({str(version): flatten({"weights": sent.weights, "extras": sent.extras})})
        lag = sum(state.round - flight.version for flight in arrived) / len(arrived)
        return Selection(
            participants=np.sort([flight.client for flight in arrived]),
            groups=_groups(arrived, versions),
            downloads=downloads,
            columns={"simulated_seconds": now / TICKS, "lag": lag},
            schedule=schedule,
        )

    def held_models(self, rounds: int) -> int:
        return min(self.concurrency, rounds)

    def _started(self, flights: list[_Flight], now: int, state: RunState, wave: int) -> list[_Flight]:
        busy, size = {flight.client for flight in flights}, min(self.concurrency, len(self.eligible))
        # In random order, and with enough idle clients among them.
        places = generator(self.seed, "starts", state.round, wave).choice(len(self.eligible), size, False)
        idle = [client for client in self.eligible[places].tolist() if client not in busy]
        clients = np.array(idle[: size - len(busy)], np.int64)
        ticks = self.timing.of_visits(clients, self.train.sizes(clients), state.broadcast.nbytes)
        pairs = zip(ticks.tolist(), clients.tolist(), strict=True)
        return [_Flight(now + length, client, state.round) for length, client in pairs]


def _as_broadcast(tensors: Tensors) -> Broadcast:
    parts = unflatten(tensors)
    return Broadcast(parts.get("weights", {}), parts.get("extras", {}))


def _groups(arrived: list[_Flight], versions: dict[int, Broadcast]) -> list[Group]:
    """A fast client may arrive several times in one round. Each of its visits follows the one before."""
    members: dict[tuple[int, int], list[int]] = {}
    visits: Counter[int] = Counter()
    for flight in arrived:
        members.setdefault((visits[flight.client], flight.version), []).append(flight.client)
        visits[flight.client] += 1
    return [
        Group(np.sort(clients), versions[version], earlier_visits=earlier)
        for (earlier, version), clients in sorted(members.items())
    ]

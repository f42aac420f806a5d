"""An experiment's `clock`: how long the rounds would take on devices of unequal speed.

A client takes (samples it trains on)·(its seconds for one) + (bytes down and up) / (its bandwidth). Time is
kept in whole microseconds, and never depends on the real clock or on what training gives.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from rayfl.core.options import Options, refuse_unused_keys
from rayfl.core.randomness import generator
from rayfl.data.dataset import Array
from rayfl.simulation.participation import Draw, LossMeter, Selection
from rayfl.simulation.sampling_rules import RuleSampler
from rayfl.storage.run_state import RunState

TICKS = 1_000_000  # in a second
_MEGABYTE = 1e6
FORWARD_SHARE = 1 / 3  # of a sample's training


class SimulatedClock(Options):
    sample_seconds: NonNegativeFloat = 0.005  # the median client's, to train on one sample once
    bandwidth_mb: PositiveFloat = 1.0  # the median client's megabytes in a second, in either direction
    spread: float = Field(0.6, ge=0, le=5)  # the standard deviation of their logarithms
    bandwidth_spread: float | None = Field(None, ge=0, le=5)  # default: `spread`
    table: str | None = Field(None, min_length=1)  # a file with each client's two values
    deadline: PositiveFloat | None = None  # in seconds
    over_select: float = Field(1.0, ge=1, le=100)

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.table is not None:
            drawn = ("sample_seconds", "bandwidth_mb", "spread", "bandwidth_spread")
            refuse_unused_keys(self, drawn, "beside a table")
        return self

    def drawn_speeds(self, seed: int, clients: int) -> tuple[Array, Array]:
        """Each client's `sample_seconds` and `bandwidth_mb`."""
        first, second = generator(seed, "speeds").standard_normal((clients, 2)).T
        of_bandwidth = self.spread if self.bandwidth_spread is None else self.bandwidth_spread
        seconds = self.sample_seconds * np.exp(self.spread * first)
        return seconds, self.bandwidth_mb * np.exp(of_bandwidth * second)


@dataclass(frozen=True)
class ClientTiming:
    sample_seconds: Array
    bandwidth_mb: Array
    passes: float  # that the algorithm makes over a client's samples in a round
    bytes_up: int

    def seconds(self, clients: Array, samples: Array, transferred: Array | int) -> Array:
        return samples * self.sample_seconds[clients] + transferred / (_MEGABYTE * self.bandwidth_mb[clients])

    def of_visits(self, clients: Array, sizes: Array, bytes_down: Array | int) -> Array:
        """In ticks, for clients that train on so many samples."""
        return in_ticks(self.seconds(clients, self.passes * sizes, bytes_down + self.bytes_up))


def in_ticks(seconds: Array) -> Array:
    return np.rint(TICKS * seconds).astype(np.int64).clip(min=1)


@dataclass(frozen=True)
class TimedSampler(RuleSampler):
    """Synchronous rounds on the clock. A client that comes too late does not train, and keeps its state."""

    clock: SimulatedClock
    timing: ClientTiming

    def select(self, state: RunState, meter: LossMeter) -> Selection:
        clock, online = self.clock, self.conditions.online(len(self.eligible), state.round + 1)
        draw = self.draw(state, online, math.ceil(round(clock.over_select * self.count, 6)), meter)
        selection = self.selection_from(draw, online, state)
        reporting = selection.participants
        stragglers = selection.groups[0].stragglers if selection.groups else {}
        work = np.array([stragglers.get(client, 1.0) for client in reporting.tolist()])
        bytes_down = np.where(np.isin(reporting, list(draw.polled)), 0, state.broadcast.nbytes)
        ticks = self.timing.of_visits(reporting, work * self.train.sizes(reporting), bytes_down)

        wanted = min(self.count, len(draw.sampled)) if clock.over_select > 1 else len(draw.sampled)
        first = np.argsort(ticks, kind="stable")[:wanted]
        length = int(ticks[first].max(initial=0))
        if clock.deadline is not None:
            first = first[ticks[first] <= (deadline := round(TICKS * clock.deadline))]
            if len(first) < wanted:  # the server cannot know that the others will not come
                length = deadline
        kept = np.sort(reporting[first])

        now = int(state.schedule.get("now", 0)) + self._polling_ticks(draw, state) + length
        columns = selection.columns | {"simulated_seconds": now / TICKS}
        if clock.deadline is not None or clock.over_select > 1:
            columns["late"] = len(reporting) - len(kept)
        if "stragglers" in columns:
            columns["stragglers"] = len(stragglers.keys() & set(kept.tolist()))
        groups = [replace(group, clients=kept) for group in selection.groups if len(kept)]
        schedule = {"now": torch.tensor(now)}
        return replace(selection, participants=kept, groups=groups, columns=columns, schedule=schedule)

    def _polling_ticks(self, draw: Draw, state: RunState) -> int:
        """Training begins once the last candidate has reported its loss."""
        if not draw.polled:
            return 0
        clients, samples = np.array(list(draw.polled.items())).T
        return int(
            in_ticks(self.timing.seconds(clients, FORWARD_SHARE * samples, state.broadcast.nbytes)).max()
        )

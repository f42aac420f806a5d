"""An experiment's `conditions`: unreliable clients. They follow from the seed, unlike real faults."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from rayfl.core.errors import InputError
from rayfl.core.options import Options, one_or_many
from rayfl.core.randomness import generator
from rayfl.data.dataset import Array

Shares = Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], one_or_many]


class Conditions(Options):
    availability: Shares = Field((1.0,), min_length=1)  # the share online: in rounds 1, 2, ..., and again
    cycle: PositiveInt = 24  # rounds, in which every client has its turn online
    dropout: float = Field(0.0, ge=0, lt=1)  # the chance that a sampled client never reports back
    stragglers: float = Field(0.0, ge=0, le=1)  # the chance that a participant is one
    straggler_work: Shares = Field((0.5,), min_length=1)  # the share of its steps; of several, one is drawn

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        defaults = {name: field.default for name, field in Conditions.model_fields.items()}
        if self.cycle != defaults["cycle"] and "availability" not in self.model_fields_set:
            raise InputError("cycle does nothing while every client is online. Set availability below 1.")
        if self.straggler_work != defaults["straggler_work"] and "stragglers" not in self.model_fields_set:
            raise InputError("straggler_work does nothing without stragglers. Set their share, as in 0.3.")
        return self

    @property
    def take_turns(self) -> bool:
        return min(self.availability) < 1

    @property
    def are_ideal(self) -> bool:
        return not (self.take_turns or self.dropout or self.stragglers)

    def online(self, clients: int, round: int) -> range:
        """The online clients' positions in a seeded order. They move along all of it in each cycle."""
        share = self.availability[(round - 1) % len(self.availability)]
        first = clients * ((round - 1) % self.cycle) // self.cycle if self.take_turns else 0
        return range(first, first + max(int(share * clients + 0.5), 1))

    def reporting(self, sampled: Array, seed: int, round: int) -> Array:
        if not self.dropout:
            return sampled
        return sampled[generator(seed, "dropout", round).random(len(sampled)) >= self.dropout]

    def straggling(self, sampled: Array, seed: int, round: int) -> dict[int, float]:
        """The share of its steps that each straggler takes."""
        if not self.stragglers:
            return {}
        random = generator(seed, "stragglers", round)
        is_slow = random.random(len(sampled)) < self.stragglers
        work = random.choice(self.straggler_work, len(sampled))
        return dict(zip(sampled[is_slow].tolist(), work[is_slow].tolist(), strict=True))

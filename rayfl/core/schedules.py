"""How the clients' learning rate changes from round to round."""

import math
from abc import abstractmethod
from typing import ClassVar

from pydantic import Field, PositiveInt

from rayfl.core.options import Component, Registry


class Schedule(Component):
    depends_on_rounds: ClassVar[bool] = False

    @abstractmethod
    def factor(self, round: int, rounds: int) -> float:
        """The multiple of `train.lr` in `round`, counted from 1."""


class CosineSchedule(Schedule):
    """Half a cosine wave, from the full rate down towards `final` times it."""

    depends_on_rounds = True
    final: float = Field(0.0, ge=0, le=1)

    def factor(self, round: int, rounds: int) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * (round - 1) / rounds)) / 2


class Exponential(Schedule):
    """Multiplies the rate by `decay` after every round."""

    decay: float = Field(0.998, gt=0, le=1)

    def factor(self, round: int, rounds: int) -> float:
        return self.decay ** (round - 1)


class Steps(Schedule):
    """Multiplies the rate by `decay` after each of the rounds in `after`."""

    after: tuple[PositiveInt, ...] = Field(min_length=1)
    decay: float = Field(0.1, gt=0, le=1)

    def factor(self, round: int, rounds: int) -> float:
        return self.decay ** sum(round > milestone for milestone in self.after)


SCHEDULES = Registry(
    "schedule", Schedule, {"cosine": CosineSchedule, "exponential": Exponential, "steps": Steps}
)


Cosine = CosineSchedule  # its name in release 1

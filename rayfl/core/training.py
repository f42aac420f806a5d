"""The settings of a client's local training."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from rayfl.core.errors import InputError
from rayfl.core.options import Options
from rayfl.core.schedules import SCHEDULES, Schedule

OptimizerName = Literal["sgd", "adam", "adamw"]


class Training(Options):
    """An experiment's `train` section. Every `fit` starts a fresh optimizer with these settings."""

    epochs: NonNegativeInt = 1
    batch_size: PositiveInt = 32
    lr: NonNegativeFloat = 0.05
    optimizer: OptimizerName = "sgd"
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = None
    flooding: PositiveFloat | None = None  # b, to minimize |loss − b| + b
    schedule: Annotated[Schedule | None, SCHEDULES.validator()] = None

    @model_validator(mode="after")
    def _momentum_needs_sgd(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise InputError(f"momentum applies to sgd, and {self.optimizer} would ignore it. Set it to 0.")
        return self

    def replace(self, **changes: object) -> "Training":
        return Training.model_validate({**dict(self), **changes}) if changes else self

    def flooded(self, loss: Tensor) -> Tensor:
        return loss if self.flooding is None else (loss - self.flooding).abs() + self.flooding

    def in_round(self, round: int, rounds: int) -> "Training":
        """These settings with the schedule applied."""
        if self.schedule is None:
            return self
        return self.replace(lr=self.lr * self.schedule.factor(round, rounds), schedule=None)

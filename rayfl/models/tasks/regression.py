"""One number for each sample, or several."""

import math
from typing import Any, Self

import torch
from pydantic import PrivateAttr, model_validator
from torch import Tensor

from rayfl.core.errors import InputError
from rayfl.models.tasks.base import Metrics, PlainLoss, Task, require_rising_score


class Regression(Task):
    """Squared error. The model predicts the label less its training mean, over its standard deviation.

    Of several labels, each is scaled by itself, and the loss and the metrics are means over them.
    """

    numeric = True
    metrics: Metrics = ("r2", "rmse", "mae")
    _mean: Any = PrivateAttr(0.0)  # a float, or a tensor with one for each of several labels
    _std: Any = PrivateAttr(1.0)

    @model_validator(mode="after")
    def _score_rises(self) -> Self:
        require_rising_score(self, ("rmse", "mae"), "r2")
        return self

    @property
    def plain_loss(self) -> PlainLoss | None:
        return "squared_error" if type(self) is Regression and not self._label_shape else None

    @property
    def has_independent_losses(self) -> bool:
        return type(self) is Regression

    def prepare(self, y: Tensor) -> None:
        if y.dim() > 1:
            std, mean = torch.std_mean(y.flatten(1).double(), 0, correction=0)
            if not std.any():
                raise InputError("every training sample has the same labels. Check data.label.")
            self._mean, self._std = mean.float(), std.float().masked_fill(std == 0, 1)
            return
        self._mean, self._std = y.double().mean().item(), y.double().std(correction=0).item()
        if not self._std:
            raise InputError(f"every training label is {self._mean:g}. Check data.label.")

    @property
    def scaling(self) -> dict[str, Any]:
        values = {"mean": self._mean, "std": self._std}
        return {key: one.tolist() if isinstance(one, Tensor) else one for key, one in values.items()}

    def describe_output(self) -> dict[str, Any]:
        return {"target": self.scaling}

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        return _mean_of_labels(self._errors(output, y).square())

    def r2(self, output: Tensor, y: Tensor) -> Tensor:
        """Against the variance of all the training labels, so that it is defined for any client."""
        return 1 - _mean_of_labels(self._errors(output, y).square())

    def client_r2(self, output: Tensor, y: Tensor) -> float:
        """Against the variance of the labels that are scored. NaN if they are all the same."""
        errors = self._errors(output, y).double()
        variance = (y.double().view_as(errors) / self._std).var(0, correction=0)
        if not variance.any():
            return math.nan
        return 1 - float((errors.square().mean(0) / variance)[variance > 0].mean())

    def rmse(self, output: Tensor, y: Tensor) -> Tensor:
        errors = self._errors(output, y).square()
        return (
            self._std * errors.mean().sqrt() if y.dim() == 1 else (self._std * errors.mean(0).sqrt()).mean()
        )

    def mae(self, output: Tensor, y: Tensor) -> Tensor:
        return _mean_of_labels(self._std * self._errors(output, y).abs())

    def _errors(self, output: Tensor, y: Tensor) -> Tensor:
        if y.dim() > 1:
            return output.flatten(1) - (y.flatten(1) - self._mean) / self._std
        return output.flatten() - (y - self._mean) / self._std


def _mean_of_labels(values: Tensor) -> Tensor:
    return values.mean(1) if values.dim() > 1 else values

"""Several labels for each sample, each of them 0 or 1."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PrivateAttr
from torch import Tensor
from torch.nn import functional

from rayfl.models.tasks.base import Labels, Metrics, Task, refuse_labels
from rayfl.models.tasks.ranking import area_under_roc, average_precision, mean_or_nan


class Multilabel(Task):
    """Binary cross-entropy, with a logit for each label. Means over labels count those that are defined."""

    numeric = True
    metrics: Metrics = ("accuracy", "f1")
    class_weights: Literal["balanced"] | None = None
    _loss_weights: Tensor | None = PrivateAttr(None)  # of each label's zeros, and of its ones

    def encode_labels(self, labels: Labels) -> tuple[NDArray[Any], list[str]]:
        y = labels.y if labels.y.ndim > 1 else labels.y[:, None]
        refuse_labels(
            y, (y != 0) & (y != 1) & ~np.isnan(y), self, "0 or 1, one for each thing that a sample may have"
        )
        if self.class_weights:
            ones = y[labels.trained].reshape(len(labels.trained), -1).mean(0, dtype=np.float64)
            shares = np.where((ones > 0) & (ones < 1), [1 - ones, ones], 0.5)
            self._loss_weights = torch.tensor(0.5 / shares, dtype=torch.float32)
        return super().encode_labels(labels._replace(y=y))

    def describe_output(self) -> dict[str, Any]:
        return {"output": "a logit for each label"}

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        y = y.flatten(1)
        each = functional.binary_cross_entropy_with_logits(output.reshape(y.shape), y, reduction="none")
        if self._loss_weights is not None:
            each = each * torch.where(y > 0, self._loss_weights[1], self._loss_weights[0])
        return each.mean(1)

    def accuracy(self, output: Tensor, y: Tensor) -> Tensor:
        """The share of a sample's labels that are right."""
        return _are_right(output, y).double().mean(1)

    def exact_match(self, output: Tensor, y: Tensor) -> Tensor:
        return _are_right(output, y).all(1)

    def f1(self, output: Tensor, y: Tensor) -> Tensor:
        right, is_one = _are_right(output, y), y.flatten(1) > 0
        found = 2 * (right & is_one).sum(0).double()
        return (found / (found + (~right).sum(0))).nanmean()

    def recall(self, output: Tensor, y: Tensor) -> Tensor:
        return _recall_of(1, output, y)

    def specificity(self, output: Tensor, y: Tensor) -> Tensor:
        return _recall_of(0, output, y)

    def auroc(self, output: Tensor, y: Tensor) -> float:
        return _mean_ranking(area_under_roc, output, y)

    def auprc(self, output: Tensor, y: Tensor) -> float:
        return _mean_ranking(average_precision, output, y)


def _are_right(output: Tensor, y: Tensor) -> Tensor:
    """A NaN is never right."""
    output = output.reshape(len(y), -1)
    return torch.where(y.flatten(1) > 0, output > 0, output <= 0)


def _recall_of(value: int, output: Tensor, y: Tensor) -> Tensor:
    has_value = y.flatten(1) == value
    return ((_are_right(output, y) & has_value).sum(0).double() / has_value.sum(0)).nanmean()


def _mean_ranking(metric: Callable[[Tensor, Tensor], float], output: Tensor, y: Tensor) -> float:
    if output.isnan().any():
        return math.nan
    columns = zip(output.reshape(len(y), -1).T, (y.flatten(1) > 0).T, strict=True)
    return mean_or_nan(
        metric(own[ones], own[~ones]) for own, ones in columns if ones.any() and not ones.all()
    )

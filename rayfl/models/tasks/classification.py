"""One class for each sample."""

import inspect
import math
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PrivateAttr, StrictBool, StrictInt, StrictStr, field_validator
from torch import Tensor
from torch.nn import functional

from rayfl.core.errors import InputError, suggest
from rayfl.core.model import Shape
from rayfl.models.tasks.base import Labels, Metrics, PlainLoss, Task, is_built_in
from rayfl.models.tasks.ranking import area_under_roc, average_precision, mean_or_nan

_NEED_A_POSITIVE_CLASS = ("auprc", "recall", "specificity")


class Classification(Task):
    """Cross-entropy. Means over classes count those that the client has.

    For two classes, a model may give a single logit: that of the second class against the first.
    """

    metrics: Metrics = ("accuracy",)
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    positive: StrictStr | StrictInt | StrictBool | None = None  # of two classes; by default the second
    # None wherever the task is plain, so that a subclass of the user's holds no further values.
    _loss_weights: Tensor | None = PrivateAttr(None)
    _positive_class: int | None = PrivateAttr(None)
    _has_one_logit: bool | None = PrivateAttr(None)

    @field_validator("class_weights", mode="before")
    @classmethod
    def _classes_are_text(cls, given: Any) -> Any:
        if not cls._owns("class_weights") or given in (None, "balanced"):
            return given
        if not isinstance(given, dict):
            raise InputError(f"expected balanced, or weights by class as in {{sick: 5}}, not {given!r}")
        return {str(name): weight for name, weight in given.items()}

    @classmethod
    def _owns(cls, option: str) -> bool:
        """A subclass of the user's may have an option of that name, with a meaning of its own."""
        return next(one for one in cls.__mro__ if option in inspect.get_annotations(one)) is Classification

    @property
    def plain_loss(self) -> PlainLoss | None:
        is_changed = self._loss_weights is not None or self._has_one_logit
        return None if is_changed or not self.has_independent_losses else "cross_entropy"

    def encode_labels(self, labels: Labels) -> tuple[NDArray[Any], list[str]]:
        names, notices = labels.names, []
        if self.class_weights is not None and self._owns("class_weights"):
            weights = self._weights_of(np.bincount(labels.y[labels.trained], minlength=len(names)), names)
            self._loss_weights = torch.tensor(weights, dtype=torch.float32)
            shown = ", ".join(
                f"{name!r} {weight:.3g}" for name, weight in zip(names[:10], weights, strict=False)
            )
            notices.append(f"Class weights in the loss: {shown}{', ...' if len(names) > 10 else ''}.")
        if self.positive is not None and self._owns("positive"):
            if len(names) != 2:
                raise InputError(f"task.positive is for two classes, but the data has {len(names):,}")
            self._positive_class = _place_of(self.positive, names, "task.positive")
        using = [m for m in self.metrics if m in _NEED_A_POSITIVE_CLASS and is_built_in(getattr(self, m))]
        if using and len(names) == 2:
            notices.append(
                f"The positive class of {', '.join(using)} is {names[self._positive()]!r}. "
                "task.positive sets it."
            )
        return labels.y, notices

    def _weights_of(self, counts: NDArray[Any], names: tuple[str, ...]) -> NDArray[Any]:
        weights = np.ones(len(names))
        if isinstance(self.class_weights, dict):
            for name, weight in self.class_weights.items():
                weights[_place_of(name, names, "task.class_weights")] = weight
            if not weights @ counts:
                raise InputError("task.class_weights gives every training sample the weight 0")
        else:
            weights[counts > 0] = counts.sum() / np.count_nonzero(counts) / counts[counts > 0]
        return weights

    def accept_output(self, shape: Shape, classes: int) -> str | None:
        if classes == self.outputs(classes) == 2 and shape in ((), (1,)):
            self._has_one_logit = True
            return None
        return super().accept_output(shape, classes)

    def describe_output(self) -> dict[str, Any]:
        return {"output": "the logit of the second class"} if self._has_one_logit else {}

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self._by_class(output), y, self._loss_weights, reduction="none")

    def accuracy(self, output: Tensor, y: Tensor) -> Tensor:
        best, predicted = self._by_class(output).max(dim=1)
        # A row of NaNs has an argmax too, which must not count as a right answer.
        return (predicted == y) & ~best.isnan()

    def balanced_accuracy(self, output: Tensor, y: Tensor) -> Tensor:
        right, true, _ = self._counts(output, y)
        return (right / true).nanmean()

    def f1(self, output: Tensor, y: Tensor) -> Tensor:
        """The macro average, over the classes that occur or are predicted."""
        right, true, predicted = self._counts(output, y)
        return (2 * right / (true + predicted)).nanmean()

    def auroc(self, output: Tensor, y: Tensor) -> float:
        """Each class against the rest. NaN for a client with only one class."""
        if len(classes := y.unique()) < 2:
            return math.nan
        scores = self._by_class(output).double().log_softmax(1)
        return sum(area_under_roc(scores[y == k, k], scores[y != k, k]) for k in classes) / len(classes)

    def auprc(self, output: Tensor, y: Tensor) -> float:
        """The average precision of the positive class, or of each of more than two against the rest."""
        output = self._by_class(output).double()
        if len(classes := y.unique()) < 2 or output.isnan().any():
            return math.nan
        if output.shape[1] == 2:  # a difference of logits does not round to a tie, as a probability does
            scores, classes = output - output.flip(1), torch.tensor([self._positive()])
        else:
            scores = output.log_softmax(1)
        return mean_or_nan(average_precision(scores[y == k, k], scores[y != k, k]) for k in classes)

    def recall(self, output: Tensor, y: Tensor) -> Tensor:
        """Of the positive class, or the mean over more than two."""
        right, true, _ = self._counts(output, y)
        return (right / true)[self._positive()] if len(true) == 2 else (right / true).nanmean()

    def specificity(self, output: Tensor, y: Tensor) -> Tensor:
        """The recall of the negative class, or the mean over more than two, each against the rest."""
        right, true, predicted = self._counts(output, y)
        if len(true) == 2:
            return (right / true)[1 - self._positive()]
        return (1 - (predicted - right) / (len(y) - true))[true > 0].nanmean()

    def _positive(self) -> int:
        return 1 if self._positive_class is None else self._positive_class

    def _by_class(self, output: Tensor) -> Tensor:
        return functional.pad(output.reshape(-1, 1), (1, 0)) if self._has_one_logit else output

    def _counts(self, output: Tensor, y: Tensor) -> list[Tensor]:
        logits = self._by_class(output)
        parts = y[self.accuracy(output, y)], y, logits.argmax(1)
        return [part.bincount(minlength=logits.shape[1]).double() for part in parts]


def _place_of(name: object, names: tuple[str, ...], key: str) -> int:
    if str(name) not in names:
        hint = "Put quotes around yes, no, true and false." if str(name) in ("True", "False") else ""
        raise InputError(f"{key}: the data has no class {str(name)!r}. {hint or suggest(str(name), names)}")
    return names.index(str(name))

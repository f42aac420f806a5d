"""A class for each position of a sample: the next token of a sequence, or a mask of an image."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PrivateAttr, model_validator
from torch import Tensor
from torch.nn import functional

from rayfl.core.errors import InputError
from rayfl.core.labels import LabelKind
from rayfl.core.model import Shape
from rayfl.core.packing import IGNORED, LARGEST_ID
from rayfl.models.tasks.base import Labels, Metrics, Task, refuse_labels, require_rising_score

_LOSS, _RIGHT, _COUNTED = range(3)  # the first columns of a condensed output, each a sum over positions


class PerPosition(Task):
    """Cross-entropy. A sample's loss is the mean over its positions, and the metrics count positions.

    The logits of a whole test set may not fit in memory, so the metrics take a few sums for each sample.
    """

    numeric = True
    is_per_position = True
    prefers_classes_last: ClassVar[bool]  # where both ends of the output are as long as there are classes
    ignore: int | None = None  # a label that does not count, besides -100
    _classes: int = PrivateAttr(0)
    _has_classes_last: bool = PrivateAttr(True)

    def provides(self, need: Literal["classes", "features"]) -> bool:
        return False

    def encode_labels(self, labels: Labels) -> tuple[NDArray[Any], list[str]]:
        _require_a_label_for_each_position(labels)
        y, inputs = np.nan_to_num(labels.y, nan=IGNORED), labels.inputs
        if y.ndim < 2:
            raise InputError(
                f"task: {self.title} needs a label for each position, but each sample has one label. "
                "Set task: classification, or check data.label."
            )
        if y.ndim == 4 and y.shape[1] == 1:  # masks are often saved as images of one channel
            y = y[:, 0]
        is_ignored = (y == IGNORED) | (y == self.ignore)
        is_class = (y >= 0) & (y < LARGEST_ID) & (y == y.round())
        refuse_labels(y, ~(is_class | is_ignored), self, "whole numbers from 0, or equal to task.ignore")
        y = np.where(is_ignored, IGNORED, y).astype(np.int64)
        if y.ndim == 2 and (lengths := inputs.lengths) is not None:
            y = _within(y, lengths, inputs.positions, inputs.is_ragged)
        if inputs.mask and y.shape[1:] == (inputs.positions,):
            y[inputs.values(inputs.mask) == 0] = IGNORED
        if y.ndim > 2 and np.isin(y, (0, 255)).all() and y.any():
            raise InputError(
                f"task: {self.title} needs classes, but the masks are 0 and 255. Divide them by 255."
            )
        if (y[labels.trained] == IGNORED).all():
            raise InputError(f"task: {self.title} finds no position with a label in the training samples")
        self._label_shape, self._classes = y.shape[1:], max(int(y.max()) + 1, 2)
        return y, []

    def outputs(self, classes: int) -> int:
        return self._classes

    def accept_output(self, shape: Shape, classes: int) -> str | None:
        """A model may have more classes than the data shows."""
        assert self._label_shape
        layouts = {True: (shape[:-1], shape[-1:]), False: (shape[1:], shape[:1])}
        for is_last in (self.prefers_classes_last, not self.prefers_classes_last):
            positions, width = layouts[is_last]
            if positions == self._label_shape and width[0] >= self._classes:
                self._has_classes_last = is_last
                return None
        places = ", ".join(map(str, self._label_shape))
        hint = " (for one logit at each, set task: multilabel)" if 1 in shape and self._classes == 2 else ""
        return (
            f"logits for each position, of shape (samples, {places}, {self._classes}) or "
            f"(samples, {self._classes}, {places}){hint}"
        )

    def describe_output(self) -> dict[str, Any]:
        axis = "last" if self._has_classes_last else "second"
        return {"output": f"logits for each position, with the classes on the {axis} axis"}

    def by_position(self, output: Tensor) -> Tensor:
        """As (samples, positions, classes)."""
        return (output if self._has_classes_last else output.movedim(1, -1)).flatten(1, -2)

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        logits, y = self._aligned(output, y)
        return _position_losses(logits, y).sum(1) / (y != IGNORED).sum(1).clamp(min=1)

    def condense_output(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits, y = self._aligned(output, y)
        best, predicted = logits.max(2)
        predicted = predicted.masked_fill(best.isnan(), -1)
        columns = _position_losses(logits.float(), y).double(), self._are_right(predicted, y), y != IGNORED
        sums = torch.stack([column.sum(1).double() for column in columns], 1)
        return torch.cat([sums, *self._further_sums(predicted, y)], 1), y[:, 0]

    def condensed_losses(self, output: Tensor, y: Tensor) -> Tensor:
        return output[:, _LOSS] / output[:, _COUNTED].clamp(min=1)

    def accuracy(self, output: Tensor, y: Tensor) -> Tensor:
        return output[:, _RIGHT].sum() / output[:, _COUNTED].sum()

    def _aligned(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """A model that needs one length gives logits for padding that the labels lack."""
        y = y.flatten(1)
        return self.by_position(output)[:, : y.shape[1]], y

    def _are_right(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted == y

    def _further_sums(self, predicted: Tensor, y: Tensor) -> list[Tensor]:
        return []


class NextToken(PerPosition):
    """Each token predicts the one after it. A token that is not in the vocabulary is never right."""

    prefers_classes_last = True
    metrics: Metrics = ("accuracy", "perplexity")
    _unknown: int | None = PrivateAttr(None)
    _is_shifted: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _score_rises(self) -> Self:
        require_rising_score(self, ("perplexity",), "accuracy")
        return self

    @property
    def label_kind(self) -> LabelKind:
        return LabelKind.NEXT_TOKENS

    @property
    def has_labels_in_inputs(self) -> bool:
        """Whether each label is the input's next token, which a model could simply read."""
        return self._is_shifted

    def encode_labels(self, labels: Labels) -> tuple[NDArray[Any], list[str]]:
        _require_a_label_for_each_position(labels)
        y, inputs, notices = np.nan_to_num(labels.y, nan=IGNORED), labels.inputs, []
        tokens = inputs.tokens()
        if tokens is None and not y.size:
            raise InputError(
                "task: next_token needs text (data.text), or a sequence of token ids for each sample"
            )
        if tokens is None and inputs.x.shape[2:] == y.shape[1:] != () and _are_among(y, inputs.x):
            raise InputError(
                "task: next_token finds its labels among the inputs, unshifted. Give the ids and the mask as "
                "two inputs, as in a dict of input_ids and attention_mask."
            )
        if tokens is not None:
            following = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
            if y.shape == tokens.shape and _agree(y, tokens):
                notices.append("The labels equal the inputs, so each position gets the next one's label.")
                y = np.pad(y[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
                y[following == IGNORED] = IGNORED
            elif not y.size:
                y = following
            elif y.shape == tokens.shape and _agree(y, following):
                y = np.where((y == inputs.padding_id) & (following == IGNORED), IGNORED, y)
            self._is_shifted = y.shape == tokens.shape and _agree(y, following)
            if inputs.is_zero_padded:
                notices.append("The id 0 occurs only at the ends of rows, so it is taken as padding.")
        y, _ = super().encode_labels(labels._replace(y=y))
        if self._is_shifted:
            self._classes, self._unknown = max(self._classes, inputs.ids or 0), inputs.unknown
        return y, notices

    def perplexity(self, output: Tensor, y: Tensor) -> Tensor:
        return (output[:, _LOSS].sum() / output[:, _COUNTED].sum()).exp()

    def _are_right(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted == y if self._unknown is None else (predicted == y) & (y != self._unknown)


class Segmentation(PerPosition):
    """A class for each pixel or token. Means count the classes that occur or are predicted."""

    prefers_classes_last = False
    metrics: Metrics = ("iou", "dice", "accuracy")

    def iou(self, output: Tensor, y: Tensor) -> Tensor:
        right, either = output[:, _COUNTED + 1 :].sum(0).chunk(2)
        return (right / (either - right)).nanmean()

    def dice(self, output: Tensor, y: Tensor) -> Tensor:
        right, either = output[:, _COUNTED + 1 :].sum(0).chunk(2)
        return (2 * right / either).nanmean()

    def _further_sums(self, predicted: Tensor, y: Tensor) -> list[Tensor]:
        """By class: the right positions, and the true and the predicted ones together."""

        def counts(classes: Tensor, is_counted: Tensor) -> Tensor:
            is_counted = is_counted & (classes >= 0) & (classes < self._classes)
            sums = y.new_zeros(len(y), self._classes)
            return sums.scatter_add_(1, classes * is_counted, is_counted.long()).double()

        has_label = y != IGNORED
        return [counts(y, predicted == y), counts(y, has_label) + counts(predicted, has_label)]


def _position_losses(logits: Tensor, y: Tensor) -> Tensor:
    """Padding's logits are dropped first, since a NaN among them would reach the gradient."""
    logits = logits.masked_fill((y == IGNORED).unsqueeze(2), 0)
    return functional.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="none").view_as(y)


def _agree(y: NDArray[Any], tokens: NDArray[Any]) -> bool:
    has_both = (y != IGNORED) & (tokens != IGNORED)
    return bool(has_both.any() and (y == tokens)[has_both].all())


def _are_among(y: NDArray[Any], x: NDArray[Any]) -> bool:
    return any(_agree(y, x[:, place]) for place in range(x.shape[1]))


def _require_a_label_for_each_position(labels: Labels) -> None:
    """Otherwise labels would land on the wrong tokens. A list may go on with labels that do not count."""
    y, lengths = labels.y, labels.inputs.given_lengths
    if lengths is None or y.ndim != 2 or not y.size:
        return
    is_given, is_within = ~np.isnan(y), np.arange(y.shape[1]) < lengths[:, None]
    is_wrong = (is_given.sum(1) < lengths) | (is_given & ~is_within & (y != IGNORED)).any(1)
    if is_wrong.any():
        row = is_wrong.argmax()
        advice = (
            " rayfl's tokens are not those of another tool, so give ids." if labels.inputs.is_text else ""
        )
        raise InputError(
            f"task: {is_wrong.sum():,} samples do not have one label for each position. One has "
            f"{lengths[row]:,} positions and {is_given[row].sum():,} labels.{advice}"
        )


def _within(y: NDArray[Any], lengths: NDArray[Any], positions: int, is_ragged: bool) -> NDArray[Any]:
    """The labels, as wide as the inputs, with none for their padding."""
    is_beyond = np.arange(y.shape[1]) >= lengths[:, None]
    if y.shape[1] != positions and not is_ragged:
        return y
    y = np.where(is_beyond, IGNORED, y)[:, :positions]
    return np.pad(y, ((0, 0), (0, positions - y.shape[1])), constant_values=IGNORED)

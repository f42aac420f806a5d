"""The contract of a task."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr, model_validator
from torch import Tensor, nn

from rayfl.core.errors import InputError, suggest
from rayfl.core.labels import LabelKind
from rayfl.core.model import Shape
from rayfl.core.options import Component, one_or_many
from rayfl.models.architecture import Architecture
from rayfl.models.inputs import Inputs

PlainLoss = Literal["cross_entropy", "squared_error"]
Metrics = Annotated[tuple[str, ...], one_or_many, Field(min_length=1)]


class EncodedSamples(NamedTuple):
    x: NDArray[Any]
    answers: NDArray[Any] | None  # the true ones, if the metrics compare texts
    notices: list[str]


class Labels(NamedTuple):
    y: NDArray[Any]  # of all the samples. A list that is shorter than others ends in NaNs
    names: tuple[str, ...]  # of the classes, or of a sample's several labels
    trained: NDArray[Any]  # the numbers of the rows that a task may learn from
    inputs: Inputs


class HeldOut(Protocol):
    """The samples that a model is being scored on."""

    def outputs(self) -> tuple[Tensor, Tensor]:
        """The model's output for all of them, and their labels."""

    def inputs_by_client(self) -> Iterator[Tensor]: ...

    def answers(self) -> list[str]: ...


class Task(Component):
    """A loss, and a method for each of `metrics`.

    A metric takes the model's output and the labels for one client, and gives a number, or one for each
    sample. The first is the score: higher is better, and it is shown in percent.
    """

    numeric: ClassVar[bool] = False  # whether labels are float32 numbers, and not classes
    takes_text: ClassVar[bool] = False  # whether samples are instructions with answers
    scoring_options: ClassVar[tuple[str, ...]] = ()  # those that training never reads
    is_per_position: ClassVar[bool] = False  # whether a sample has a label for each token or pixel
    metrics: Metrics
    _label_shape: Shape | None = PrivateAttr(None)  # of one sample, if it has several labels

    @model_validator(mode="after")
    def _has_its_metrics(self) -> Self:
        known = [n for n in dir(type(self)) if not hasattr(Task, n) and callable(getattr(self, n, None))]
        for name in self.metrics:
            if name not in known:
                hint = suggest(name, [other for other in known if not other.startswith("_")])
                raise InputError(f"{self.title} has no metric {name!r}. {hint}")
            if self.metrics.count(name) > 1:
                raise InputError(f"metrics lists {name} twice")
        return self

    @property
    def label_kind(self) -> LabelKind:
        return LabelKind.NUMBERS if self.numeric else LabelKind.CLASS

    @property
    def plain_loss(self) -> PlainLoss | None:
        """What `losses` computes, if an engine may compute that in its own way."""
        return None

    @property
    def has_independent_losses(self) -> bool:
        """Whether a sample's loss is known to depend on no other sample, and on no chance."""
        return is_built_in(type(self).losses)

    def provides(self, need: Literal["classes", "features"]) -> bool:
        """Whether its labels are classes, or its model has features, for methods and diagnostics to use."""
        return need == "features" or not self.numeric

    def encode_samples(self, x: NDArray[Any], architecture: Architecture) -> EncodedSamples:
        """All the samples, as the model takes them."""
        return EncodedSamples(x, None, [])

    def encode_labels(self, labels: Labels) -> tuple[NDArray[Any], list[str]]:
        """All the labels as `losses` takes them, and notices. The task notes what it needs about them."""
        if labels.y.ndim > 1:
            if np.isnan(labels.y).any():
                raise InputError(
                    f"task: {self.title} needs every label of each sample, but some have fewer, or a NaN. "
                    "For a label at each position of a sequence, set task: next_token or segmentation."
                )
            self._label_shape = labels.y.shape[1:]
        return labels.y, []

    def accept_output(self, shape: Shape, classes: int) -> str | None:
        """Notes the shape of the model's output for a sample. If it is wrong, says what it should be."""
        outputs = self.outputs(classes)
        if shape in ((outputs,), self._label_shape) or (outputs == 1 and not shape):
            return None
        if self._label_shape and not self.has_independent_losses:
            return None  # only the user's own loss knows
        wanted = "logits" if outputs == classes else "a tensor"
        return f"{wanted} of shape (samples, {', '.join(map(str, self._label_shape or (outputs,)))})"

    def condense_output(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """What scoring keeps of a batch, for the metrics and for `condensed_losses`."""
        return output, y

    def condensed_losses(self, output: Tensor, y: Tensor) -> Tensor:
        return self.losses(output, y)

    def describe_output(self) -> dict[str, Any]:
        """What it takes to read an exported model's output, as plain data."""
        return {}

    def metric_arguments(self, module: nn.Module, held_out: HeldOut) -> tuple[Any, Any]:
        """What the metrics compare."""
        return held_out.outputs()

    def configure_export(self, module: nn.Module) -> None:
        """Make a copy of the model predict by itself as it did when it was scored."""

    def outputs(self, classes: int) -> int:
        """How many numbers the model gives for a sample."""
        return math.prod(self._label_shape or ()) if self.numeric else classes

    def prepare(self, y: Tensor) -> None:
        """Note in private attributes what the task needs to know about the training labels."""

    @abstractmethod
    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        """One for each sample."""


def is_built_in(method: Any) -> bool:
    return bool(method.__module__.startswith(__package__))


def require_rising_score(task: Task, errors: tuple[str, ...], instead: str) -> None:
    if task.metrics[0] in errors:
        raise InputError(
            f"the first metric is the score, and must rise with quality: put {instead} before it"
        )


def refuse_labels(y: NDArray[Any], is_wrong: NDArray[np.bool], task: Task, wanted: str) -> None:
    if is_wrong.any():
        raise InputError(f"task: {task.title} needs labels that are {wanted}, but one is {y[is_wrong][0]:g}")

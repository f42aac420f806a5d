"""What a model is trained for: a loss, and the metrics that score it."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self, cast

import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, PrivateAttr, model_validator
from torch import Tensor, nn
from torch.nn import functional

from rayfl.core.errors import InputError, suggest
from rayfl.core.options import Component, Registry, one_or_many
from rayfl.models.architecture import Architecture
from rayfl.models.foundation.language import LanguageModel
from rayfl.models.rouge import rouge1

Metrics = Annotated[tuple[str, ...], one_or_many, Field(min_length=1)]


class EncodedSamples(NamedTuple):
    x: NDArray[Any]
    answers: NDArray[Any] | None  # the true ones, if the metrics compare texts
    notices: list[str]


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
    metrics: Metrics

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

    def provides(self, need: Literal["classes", "features"]) -> bool:
        """Whether its labels are classes, or its model has features, for methods and diagnostics to use."""
        return need == "features" or not self.numeric

    def encode_samples(self, x: NDArray[Any], architecture: Architecture) -> EncodedSamples:
        """All the samples, as the model takes them."""
        return EncodedSamples(x, None, [])

    def metric_arguments(self, module: nn.Module, held_out: HeldOut) -> tuple[Any, Any]:
        """What the metrics compare."""
        return held_out.outputs()

    def configure_export(self, module: nn.Module) -> None:
        """Make a copy of the model predict by itself as it did when it was scored."""

    def outputs(self, classes: int) -> int:
        """How many numbers the model gives for a sample."""
        return 1 if self.numeric else classes

    def prepare(self, y: Tensor) -> None:
        """Note in private attributes what the task needs to know about the training labels."""

    @abstractmethod
    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        """One for each sample."""


class Classification(Task):
    """Cross-entropy. Means over classes count those that the client has."""

    # The metrics run for every pair of a model and a client, and scikit-learn's take over 20 times as long.

    metrics: Metrics = ("accuracy",)

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(output, y, reduction="none")

    def accuracy(self, output: Tensor, y: Tensor) -> Tensor:
        best, predicted = output.max(dim=1)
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
        scores = output.double().log_softmax(1)
        return sum(area_under_roc(scores[y == k, k], scores[y != k, k]) for k in classes) / len(classes)

    def _counts(self, output: Tensor, y: Tensor) -> list[Tensor]:
        parts = y[self.accuracy(output, y)], y, output.argmax(1)
        return [part.bincount(minlength=output.shape[1]).double() for part in parts]


class Regression(Task):
    """Squared error. The model predicts the label less its training mean, over its standard deviation."""

    numeric = True
    metrics: Metrics = ("r2", "rmse", "mae")
    _mean: float = PrivateAttr(0.0)
    _std: float = PrivateAttr(1.0)

    @model_validator(mode="after")
    def _score_rises(self) -> Self:
        if self.metrics[0] in ("rmse", "mae"):
            raise InputError("the first metric is the score, and must rise with quality: put r2 before it")
        return self

    def prepare(self, y: Tensor) -> None:
        self._mean, self._std = y.double().mean().item(), y.double().std(correction=0).item()
        if not self._std:
            raise InputError(f"every training label is {self._mean:g}. Check data.label.")

    @property
    def scaling(self) -> dict[str, float]:
        return {"mean": self._mean, "std": self._std}

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        return self._errors(output, y).square()

    def r2(self, output: Tensor, y: Tensor) -> Tensor:
        """Against the variance of all the training labels, so that it is defined for any client."""
        return 1 - self._errors(output, y).square()

    def client_r2(self, output: Tensor, y: Tensor) -> float:
        """Against the variance of the labels that are scored. NaN if they are all the same."""
        variance = float((y.double() / self._std).var(correction=0))
        return (
            1 - float(self._errors(output, y).double().square().mean()) / variance if variance else math.nan
        )

    def rmse(self, output: Tensor, y: Tensor) -> Tensor:
        return self._std * self._errors(output, y).square().mean().sqrt()

    def mae(self, output: Tensor, y: Tensor) -> Tensor:
        return self._std * self._errors(output, y).abs()

    def _errors(self, output: Tensor, y: Tensor) -> Tensor:
        return output.flatten() - (y - self._mean) / self._std


class Generation(Task):
    """A language model gives each answer's loss itself. The metrics compare texts."""

    takes_text = True
    scoring_options = ("beams", "max_new_tokens")
    metrics: Metrics = ("rouge1", "exact_match")
    beams: PositiveInt = 1
    max_new_tokens: PositiveInt = 80

    def provides(self, need: Literal["classes", "features"]) -> bool:
        return False

    def encode_samples(self, x: NDArray[Any], architecture: Architecture) -> EncodedSamples:
        answers = x[:, 2].astype(object)
        tokens, notices = architecture.tokenized(x, self.max_new_tokens)
        wordless = sum(not rouge1(answer, answer) for answer in answers) if "rouge1" in self.metrics else 0
        if wordless:
            notices.append(
                f"{wordless} of {len(x)} answers have no word of a-z or 0-9, so ROUGE-1 is 0 even where they "
                "are matched. task.metrics: exact_match works in any script."
            )
        return EncodedSamples(tokens, answers, notices)

    def metric_arguments(self, module: nn.Module, held_out: HeldOut) -> tuple[Any, Any]:
        """Each client is batched alone, so that its score does not depend on the others'."""
        model, generated = cast(LanguageModel, module), []
        for x in held_out.inputs_by_client():
            generated += model.answer(x, self.beams, self.max_new_tokens)
        return generated, held_out.answers()

    def configure_export(self, module: nn.Module) -> None:
        cast(LanguageModel, module).decoding = {"beams": self.beams, "max_new_tokens": self.max_new_tokens}

    def outputs(self, classes: int) -> int:
        return 1

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        return output

    def rouge1(self, output: Any, y: Any) -> Tensor:
        return torch.tensor(list(map(rouge1, output, y)), dtype=torch.float64)

    def exact_match(self, output: Any, y: Any) -> Tensor:
        return torch.tensor([ours.strip() == theirs.strip() for ours, theirs in zip(output, y, strict=True)])


def area_under_roc(high: Tensor, low: Tensor) -> float:
    """The chance that one of `high` exceeds one of `low`. A tie counts half."""
    low, high = low.sort().values, high.contiguous()
    below = torch.searchsorted(low, high) + torch.searchsorted(low, high, right=True)
    return below.sum().item() / (2 * len(high) * len(low))


TASKS = Registry(
    "task", Task, {"classification": Classification, "regression": Regression, "generation": Generation}
)

"""Answers to instructions."""

from typing import Any, Literal, cast

import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor, nn

from rayfl.models.architecture import Architecture
from rayfl.models.foundation.language import LanguageModel
from rayfl.models.rouge import rouge1
from rayfl.models.tasks.base import EncodedSamples, HeldOut, Metrics, Task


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

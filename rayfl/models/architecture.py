"""The contract of a model that an experiment can name, and parts that the built-in ones share."""

import math
from abc import abstractmethod
from collections import OrderedDict
from typing import Any, ClassVar, Literal, Self

from numpy.typing import NDArray
from torch import nn

from rayfl.core.errors import InputError
from rayfl.core.model import Shape
from rayfl.core.options import Component
from rayfl.models.inputs import Inputs
from rayfl.models.pixels import Images

Norm = Literal["batch", "group"]


class Architecture(Component):
    needs_loop: ClassVar[str | None] = None  # why the model gains nothing from cohorts, if it does not
    scoring_options: ClassVar[tuple[str, ...]] = ()  # the options that only scoring reads, never training
    examples: ClassVar[int] = 9  # how many samples it is tried on before a run
    is_built_from_sizes: ClassVar[bool] = False  # whether `build` only makes layers, and so can be rehearsed

    @property
    def pass_size(self) -> int:
        """The batch size of passes that train nothing, such as scoring."""
        return 256

    def tokenized(self, texts: NDArray[Any], new_tokens: int) -> tuple[NDArray[Any], list[str]]:
        """Turns rows of (instruction, input, answer) into samples. Also returns notices for the user."""
        raise InputError(f"model: the data is text, which {self.name} cannot take. Set model: hf.")

    def tokenized_text(
        self, texts: NDArray[Any], length: int | None
    ) -> tuple[NDArray[Any], list[str]] | None:
        """Turns rows of one or two texts into samples, with notices. None if it has no tokenizer."""
        return None

    def for_inputs(self, inputs: Inputs, per_position: bool) -> Self:
        """The architecture that builds for these inputs, and for a label at each position or for one."""
        if inputs.vocabulary:
            raise InputError(
                f"model: the data is text, which {self.name} cannot take. Set model to linear, lstm, "
                "transformer or hf, or to a model of yours."
            )
        return self

    @property
    def sequence_kind(self) -> Literal["ids", "numbers"] | None:
        """If its module is known to take one sequence and `lengths`, and to ignore the padding."""
        return None

    def for_data(self, images: Images) -> tuple[Self, list[str]]:
        """With the options settled that are left to the data, and notices for the user."""
        return self, []

    @abstractmethod
    def build(self, shape: Shape, classes: int) -> nn.Module:
        """A freshly initialized module for samples of `shape`."""

    def head_name(self) -> str | None:
        """The submodule that is the head. None stands for the last layer with parameters to run."""
        return "head"

    def require_image(self, shape: Shape, side: int = 1) -> None:
        if len(shape) != 3 or min(shape[1:]) < side:
            raise InputError(
                f"model: {self.name} needs images (channels, height, width) of at least {side}x{side} "
                f"pixels, but a sample has shape {shape}. Try mlp, or cnn for small images."
            )


def classifier(body: list[nn.Module], features: int, classes: int) -> nn.Module:
    return nn.Sequential(OrderedDict(body=nn.Sequential(*body), head=nn.Linear(features, classes)))


def image_norm(norm: Norm, channels: int) -> nn.Module:
    return nn.BatchNorm2d(channels) if norm == "batch" else nn.GroupNorm(math.gcd(channels, 2), channels)

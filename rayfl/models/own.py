"""The user's own model: `{name: ./net.py:build, head: classifier}`."""

import inspect
from typing import Self

from pydantic import ConfigDict, PrivateAttr, model_validator
from torch import nn

from rayfl.core.errors import InputError, failures_as_run_errors
from rayfl.core.model import Shape
from rayfl.core.user_code import imports_of, load_object
from rayfl.models.architecture import Architecture
from rayfl.models.inputs import Inputs


class UserModel(Architecture):
    """A function or class that gives an `nn.Module`.

    Any other option is passed to it by keyword, as are `input_shape`, `classes` and `vocabulary` if it
    names them.
    """

    model_config = ConfigDict(extra="allow")

    head: str | None = None
    _vocabulary: int | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _options_fit_the_function(self) -> Self:
        build = load_object(self.name)
        if isinstance(build, nn.Module) or not callable(build):
            raise InputError(f"{self.name} must be a function or class that builds an nn.Module")
        signature = inspect.signature(build)
        try:
            signature.bind(**self._arguments((), 0))
        except TypeError as error:
            raise InputError(f"the options do not fit {self.name}{signature}: {error}") from error
        return self

    def build(self, shape: Shape, classes: int) -> nn.Module:
        with failures_as_run_errors(), imports_of(self.name):
            module = load_object(self.name)(**self._arguments(shape, classes))
        if not isinstance(module, nn.Module):
            raise InputError(f"model: {self.name} must return an nn.Module, not {type(module).__name__}")
        return module

    def head_name(self) -> str | None:
        return self.head

    def for_inputs(self, inputs: Inputs, per_position: bool) -> Self:
        wanted = inspect.signature(load_object(self.name)).parameters.get("vocabulary")
        is_needed = wanted and (wanted.default is wanted.empty or inputs.vocabulary)
        if not is_needed or "vocabulary" in (self.model_extra or {}):
            return self
        if not inputs.ids:
            raise InputError(
                f"model: {self.name} takes a vocabulary, but the samples are no sequences of ids"
            )
        settled = self.model_copy()
        settled._vocabulary = inputs.ids
        return settled

    def _arguments(self, shape: Shape, classes: int) -> dict[str, object]:
        wanted = inspect.signature(load_object(self.name)).parameters
        offered: dict[str, object] = {"input_shape": shape, "classes": classes}
        if "vocabulary" in wanted and (
            self._vocabulary or wanted["vocabulary"].default is inspect.Parameter.empty
        ):
            offered["vocabulary"] = self._vocabulary
        return {key: value for key, value in offered.items() if key in wanted} | (self.model_extra or {})


OwnModel = UserModel  # its name in release 1

"""What a method sees of the model before a run, when it may still add to it."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.func import functional_call

from rayfl.core.errors import InputError
from rayfl.core.tensors import Layout, Tensors, is_within

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Submodule:
    """A submodule in evaluation mode, as a function of the whole model's weights and of its own inputs."""

    name: str
    module: nn.Module

    def __call__(self, weights: Tensors, *inputs: Tensor) -> Tensor:
        own = {n[len(self.name) :].lstrip("."): t for n, t in weights.items() if is_within(n, self.name)}
        return functional_call(self.module.to(inputs[0].device), own, inputs)


@dataclass
class Model:
    module: nn.Module
    head: str  # the name of a submodule
    shapes: Mapping[str, Shape]  # of one sample, as it enters each submodule; "" is the whole model
    layout: Layout  # as it was before this method
    classes: int  # 0 unless each sample has one class
    groups: dict[str, list[nn.Module | Tensor]] = field(default_factory=dict)
    has_one_logit: bool = False  # for its two classes

    @property
    def features(self) -> int:
        """The length of the head's input."""
        self.require_features()
        return self.shapes[self.head][0]

    @property
    def weights(self) -> Tensors:
        """Copies of the tensors of `layout` that are not frozen."""
        live = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return {name: live[name].detach().clone() for name in self.layout.select()}

    def require_features(self) -> None:
        shape = self.shapes.get(self.head)
        if shape is None or len(shape) != 1:
            taken = f"the shape {shape}" if shape else "something else"
            raise InputError(
                f"the method needs a head that takes a vector, but {self.head!r} takes {taken}. "
                "It needs a classifier with one prediction for each sample, and not for each position. "
                "In your own, name the last linear layer in model.head."
            )

    def require_classes(self, method: str) -> None:
        if not self.classes:
            raise InputError(
                f"{method} is a method for classification: it needs one class for each sample, which this "
                "task does not have"
            )
        if self.has_one_logit:
            raise InputError(
                f"{method} needs a logit for each class, but the model gives one. Let it give two."
            )

    def require_two_parts(self, method: str) -> None:
        """A body and a head that each have parameters to train, and share none."""
        for part in ("body", "head"):
            if not self.layout.parameters(part):
                raise InputError(
                    f"{method} treats the body and the head apart, but the {part} has nothing to train"
                )
        self.require_untied_head(method)

    def require_untied_head(self, method: str) -> None:
        in_head = set(map(id, self.module.get_submodule(self.head).parameters()))
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if id(parameter) in in_head and not is_within(name, self.head):
                raise InputError(f"{method} treats the head apart, but it shares a weight with {name}")

    def part(self, name: str) -> Submodule:
        """For running a submodule by itself, on a client or on the server."""
        return Submodule(name, copy.deepcopy(self.module.get_submodule(name)).eval())

    def group(self, name: str, *parts: nn.Module | Tensor) -> None:
        """Make the tensors of `parts` a group of their own, outside the body and the head."""
        if any(isinstance(part, str) for part in parts):
            raise InputError(
                f"model.group({name!r}, ...) takes the modules or tensors themselves, not their names"
            )
        self.groups.setdefault(name, []).extend(parts)

    def replace(self, name: str, layer: nn.Module) -> None:
        """Put `layer` in place of a submodule. Tensors that it takes over keep their trained values."""
        if name:
            self.module.set_submodule(name, layer)
        else:
            self.module = layer

    def before_head(self, layer: nn.Module) -> None:
        """Pass the features through `layer`, which keeps their shape, on their way to the head."""
        head = self.head
        self.replace(head, nn.Sequential(OrderedDict(neck=layer, head=self.module.get_submodule(head))))
        self.head = f"{head}.head".lstrip(".")
        if head in self.shapes:
            self.shapes = {**self.shapes, self.head: self.shapes[head]}


Part = Submodule  # its name in release 1

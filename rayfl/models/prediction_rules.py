"""A place in a model for a rule that changes its predictions, while one client's model is deployed.

The rule is a submodule then, so that an export has its tensors.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from rayfl.core.model import Model


class HeadWithRule(nn.Module):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.rule: nn.Module | None = None

    def forward(self, features: Tensor) -> Tensor:
        logits = self.head(features)
        return logits if self.rule is None else self.rule(features, logits)


def add_room_for_rule(model: Model) -> None:
    wrap_head(model, HeadWithRule(model.module.get_submodule(model.head)))


def wrap_head(model: Model, wrapper: nn.Module) -> None:
    """`wrapper` holds the head as its own `head`, which stays the model's."""
    outer, model.head = model.head, f"{model.head}.head".lstrip(".")
    model.replace(outer, wrapper)
    if outer in model.shapes:
        model.shapes = {**model.shapes, model.head: model.shapes[outer]}


def head_with_rule(module: nn.Module) -> HeadWithRule:
    return next(layer for layer in module.modules() if isinstance(layer, HeadWithRule))


@contextmanager
def using_rule(module: nn.Module, rule: nn.Module) -> Iterator[None]:
    """`rule` makes new logits from the features and the head's logits."""
    head = head_with_rule(module)
    head.rule = rule
    try:
        yield
    finally:
        del head.rule
        head.rule = None

"""A client's arithmetic on whole models, as data.

Each operation is rounded once, as in PyTorch. So whatever evaluates a formula gets PyTorch's bits.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from rayfl.core.flat_layout import FlatLayout


class WholeModel(NamedTuple):
    """Tensors with the names and shapes of the weights."""

    role: Literal["weight", "new weight", "received", "state", "offset", "sum", "new state"]
    key: str = ""  # in the broadcast, the state or the uploads
    back: int = 0  # 0 for a client's own uploads, 1 for the last unfinished sum of others', and so on


class Arithmetic(NamedTuple):
    symbol: str  # +, -, * or /
    left: "Expression"
    right: "Expression"


Expression = WholeModel | Arithmetic | float


@dataclass(frozen=True, eq=False)
class ClientFormulas:
    """All that a client does beside the steps of its one fit."""

    pull: float  # the scale of the fit's `GradientTerm`
    pulls_to_start: bool  # or else to zero
    offset: Expression | None
    sums: dict[str, Expression]  # the uploads, by key
    state: dict[str, Expression]  # the new one, by key

    @property
    def has_term(self) -> bool:
        return bool(self.pull) or self.offset is not None

    @property
    def received(self) -> set[str]:
        """The keys of the broadcast that it reads."""
        expressions = self.offset or 0.0, *self.sums.values(), *self.state.values()
        return {model.key for one in expressions for model in _models_in(one) if model.role == "received"}


@dataclass(frozen=True, eq=False)
class ClientKind:
    """What some clients have in common."""

    formulas: ClientFormulas
    sizes: tuple[int, ...]  # of the batches
    states: tuple[FlatLayout, FlatLayout]  # the old state's layout, and the new one's


def state_name(key: str, name: str) -> str:
    """Of a tensor of `client.state[key]`, once it is saved."""
    return f"state/{key}/{name}"


def _models_in(expression: Expression) -> list[WholeModel]:
    if isinstance(expression, Arithmetic):
        return _models_in(expression.left) + _models_in(expression.right)
    return [expression] if isinstance(expression, WholeModel) else []


def _binary(symbol: str, is_in_place: bool = False) -> Any:
    def apply(self: "Formula", other: "Formula | float") -> "Formula":
        result = self if is_in_place else Formula(0.0)
        right = other.expression if isinstance(other, Formula) else float(other)
        result.expression = Arithmetic(symbol, self.expression, right)
        return result

    return apply


@dataclass(eq=False)
class Formula:
    """Stands in for a tensor, and notes what is computed from it."""

    expression: Expression

    __add__, __sub__, __mul__, __truediv__ = map(_binary, "+-*/")
    add_, sub_, mul_, div_ = (_binary(symbol, is_in_place=True) for symbol in "+-*/")
    __iadd__, __isub__, __imul__, __itruediv__, __rmul__ = add_, sub_, mul_, div_, __mul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Formula(0.0) if func is torch.zeros_like and not kwargs else NotImplemented

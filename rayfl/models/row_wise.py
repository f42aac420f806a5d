"""Functions that have no weights and treat each sample by itself, so that a cohort runs them in one call."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor, fx

F = TypeVar("F", bound=Callable[..., Tensor])


def row_wise(function: F) -> F:
    """Makes the function one node of a trace. Each tensor that it takes or gives has a row for each sample.

    Its other arguments must be numbers, text, dtypes, None, or plain tuples of those.
    """

    @wraps(function)
    def traceable(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, fx.Proxy):
                return argument.tracer.create_proxy("call_function", traceable, arguments, {})
        return function(*arguments)

    vars(traceable)["is_row_wise"] = True
    return cast(F, traceable)


def is_row_wise(target: Any) -> bool:
    return getattr(target, "is_row_wise", False)

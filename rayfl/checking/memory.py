"""What a method remembers outside `client.state` and `server.state`."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rayfl.core.methods import Method
from rayfl.core.tensors import digest


def attributes(method: Method) -> dict[str, Any]:
    """A value for each attribute of the method and of the user's classes, that changes if it does."""
    own = [vars(kind) for kind in type(method).__mro__ if is_users(kind)]
    found = {name: value for names in own for name, value in names.items() if not name.startswith("__")}
    found |= vars(method) | (method.__pydantic_private__ or {})
    return {name: _frozen(value) for name, value in found.items()}


def is_users(kind: type) -> bool:
    return issubclass(kind, Method) and kind.__module__.partition(".")[0] != "rayfl"


def _frozen(value: Any) -> Any:
    match value:
        case torch.Tensor():
            return digest({"": value})
        case torch.nn.Module():
            return digest(value.state_dict())
        case np.ndarray():
            return value.tobytes()
        case torch.Generator():
            return _frozen(value.get_state())
        case np.random.Generator():
            return repr(value.bit_generator.state)
        case random.Random():
            return value.getstate()
        case Mapping():
            return [(repr(key), _frozen(item)) for key, item in value.items()]
        case list() | tuple():
            return list(map(_frozen, value))
        case set() | int() | float() | str() | None:
            return repr(value)
    return id(value)

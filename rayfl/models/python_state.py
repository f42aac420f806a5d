"""What a model or a task remembers in Python: attributes, class attributes, global variables and closures.

Parameters and buffers are left out. They belong to a client; the state here belongs to a process.
"""

import itertools
import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from rayfl.core.tensors import digest

PythonState = dict[str, object]

_LIBRARIES = ("abc", "builtins", "logging", "numpy", "pydantic", "rayfl", "torch", "typing")
_EVERY_MODULE_HAS = frozenset(vars(nn.Module()))
_MOST_ITEMS = 100  # of one container
_DEEPEST = 6


def python_state(root: object) -> PythonState:
    """Plain values by a name that says where each is kept. A value that tracing has put there is left out."""
    owners = root.named_modules() if isinstance(root, nn.Module) else [("", root)]
    seen: set[int] = set()
    state: PythonState = {}
    for path, owner in owners:
        for name, value in _attributes(owner):
            state.update(_values(f"{path}.{name}".lstrip("."), value, seen, _DEEPEST))
    return state


def first_change(before: PythonState, after: PythonState) -> str | None:
    return next((name for name, value in before.items() if after.get(name, value) != value), None)


def _values(name: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, fx.Proxy | nn.Module | nn.Parameter) or not depth:
        return
    if isinstance(value, int | float | str | np.generic | itertools.count | None):
        yield name, repr(value)
    elif isinstance(value, Tensor):
        yield name, digest({"": value.detach().to_dense()})
    elif isinstance(value, torch.Generator):
        yield name, digest({"": value.get_state()})
    elif isinstance(value, np.ndarray | np.random.Generator | np.random.RandomState | random.Random):
        yield name, pickle.dumps(value)
    elif isinstance(value, Mapping | list | tuple | set | deque):
        yield name, len(value)
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in itertools.islice(items, _MOST_ITEMS):
            yield from _values(f"{name}[{key!r}]", item, seen, depth - 1)
    elif isinstance(value, MethodType):
        yield from _values(name, value.__self__, seen, depth - 1)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, FunctionType):
            for variable, item in _variables(value):
                yield from _values(variable, item, seen, depth - 1)
        elif not _is_from_a_library(value if isinstance(value, type) else type(value)):
            for attribute, item in _attributes(value):
                yield from _values(f"{name}.{attribute}", item, seen, depth - 1)


def _attributes(owner: object) -> Iterator[tuple[str, object]]:
    """Its own, and those of its classes, methods included."""
    found: dict[str, object] = {}
    for kind in reversed((owner if isinstance(owner, type) else type(owner)).__mro__):
        if not _is_from_a_library(kind):
            found |= {name: value for name, value in vars(kind).items() if not name.startswith("__")}
    found |= getattr(owner, "__dict__", {})
    if not isinstance(owner, type):
        found |= getattr(owner, "__pydantic_private__", None) or {}
    for name, value in found.items():
        if name not in _EVERY_MODULE_HAS and not name.startswith("__"):
            yield name, value


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    """The global and enclosing variables that a function of the user's names."""
    if _is_from_a_library(function):
        return
    code = function.__code__
    yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # the variable was never assigned
            continue


def _is_from_a_library(code: type | FunctionType) -> bool:
    return (code.__module__ or "").partition(".")[0] in _LIBRARIES

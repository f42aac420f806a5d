"""Tells whether two functions would do the same, from their code and from what they have captured."""

import enum
import inspect
from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from rayfl.core.options import Options

_BY_VALUE = bool, int, float, str, bytes, type(None), enum.Enum, torch.dtype, torch.device
_MOST_DEPTH = 8


class UnknownCaptureError(Exception):
    """The function holds an object whose changes could not be noticed."""


class _ByIdentity:
    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._value is self._value


def closure_key(value: object, depth: int = 0) -> Hashable:
    """Tensors and methods' settings count by identity, and numbers and containers by value."""
    if isinstance(value, _BY_VALUE):
        return _ByIdentity(type(value)), value
    if isinstance(value, Tensor | Options | type) or inspect.ismodule(value):
        return _ByIdentity(value)
    if depth > _MOST_DEPTH:
        raise UnknownCaptureError
    kind = value.__code__ if inspect.isfunction(value) else type(value)
    return _ByIdentity(kind), *(closure_key(part, depth + 1) for part in _parts(value))


def _parts(value: object) -> list[object]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        try:
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError as error:  # a variable that has no value yet
            raise UnknownCaptureError from error
        return [*captured, value.__defaults__, value.__kwdefaults__]
    raise UnknownCaptureError

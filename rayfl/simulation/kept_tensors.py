"""Gives a worker its own methods and task, with the tensors that they have kept on its device."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from rayfl.core.tensors import copied

T = TypeVar("T")


def with_tensors_on(value: T, device: torch.device, live: Iterable[nn.Module]) -> T:
    """What holds a tensor is copied, since the server goes on using the original on the CPU.

    `live` has the modules that the worker trains. They are on the device already, and must stay themselves.
    """
    found: dict[int, Any] = {
        id(part): part for module in live for part in (*module.modules(), *module.parameters())
    }

    def moved(value: Any) -> Any:
        if id(value) not in found:
            found[id(value)] = value  # until it is known, in case it holds itself
            found[id(value)] = rebuilt(value)
        return found[id(value)]

    def changes(members: dict[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in members.items() if (new := moved(old)) is not old}

    def rebuilt(value: Any) -> Any:
        if isinstance(value, Tensor):
            there = copied({"": value}, device)[""] if value.is_cpu else value
            is_parameter = isinstance(value, nn.Parameter) and there is not value
            return nn.Parameter(there, value.requires_grad) if is_parameter else there
        if isinstance(value, list | tuple):
            if not (new := changes(dict(enumerate(value)))):
                return value
            members = [new.get(place, old) for place, old in enumerate(value)]
            return getattr(type(value), "_make", type(value))(members)
        if isinstance(value, dict):
            if new := changes(value):
                (value := copy.copy(value)).update(new)
            return value
        is_code = inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
        if is_code or not hasattr(value, "__dict__"):
            return value
        private = value.__pydantic_private__ or {} if isinstance(value, BaseModel) else {}
        new, new_private = changes(vars(value)), changes(private)
        if new or new_private:
            vars(value := copy.copy(value)).update(new)
            for name, member in new_private.items():
                setattr(value, name, member)
        return value

    return moved(value)

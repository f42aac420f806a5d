"""Named tensors: their roles in a model, and the few operations that treat them as a whole."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayfl.core.errors import InputError, suggest

Tensors = dict[str, Tensor]
# What a client or the server remembers: tensors, or named sets of them, by key.
State = dict[str, Any]


class Role(Enum):
    PARAMETER = "parameter"  # trained by gradients; penalties and server optimizers act on these alone
    STATISTIC = "statistic"  # a floating-point buffer: averaged
    COUNTER = "counter"  # an integer buffer: averaged, then rounded
    FROZEN = "frozen"  # never changes, travels or enters a checkpoint


@dataclass(frozen=True)
class Layout:
    """The role of each of a model's tensors, and the groups that methods select them by."""

    roles: Mapping[str, Role]
    groups: Mapping[str, frozenset[str]]
    added: Mapping[str, frozenset[str]] = field(default_factory=dict)  # the groups that methods made

    def select(self, *groups: str) -> tuple[str, ...]:
        """The unfrozen tensors of `groups` (default: all), in the model's order.

        A group is one of `self.groups`, or the name of a submodule or tensor.
        """
        if not groups:
            return self._unfrozen
        chosen = set().union(*map(self._members, groups))
        return tuple(name for name in self._unfrozen if name in chosen)

    def parameters(self, *groups: str) -> tuple[str, ...]:
        """As `select`, but only the tensors that gradients train."""
        return tuple(name for name in self.select(*groups) if self.roles[name] is Role.PARAMETER)

    def buffers(self, *groups: str) -> tuple[str, ...]:
        """As `select`, but only running statistics and counters."""
        return tuple(name for name in self.select(*groups) if self.roles[name] is not Role.PARAMETER)

    @cached_property
    def _unfrozen(self) -> tuple[str, ...]:
        return tuple(name for name, role in self.roles.items() if role is not Role.FROZEN)

    def _members(self, group: str) -> frozenset[str]:
        if group in self.groups:
            return self.groups[group]
        if members := frozenset(name for name in self.roles if is_within(name, group)):
            return members
        known = {*self.groups, *(name.rpartition(".")[0] or name for name in self.roles)}
        raise InputError(f"the model has no group or submodule {group!r}. {suggest(group, known)}")


def is_within(name: str, module: str) -> bool:
    """Whether the dotted `name` is `module` or lies under it. The empty name is the whole model."""
    return not module or name == module or name.startswith(module + ".")


def flatten(state: State) -> Tensors:
    """A state as one level of tensors, with `key/name` for the members of a set."""
    flat: Tensors = {}
    for key, value in state.items():
        if not isinstance(key, str) or "/" in key:
            raise TypeError(f"a state's keys must be text without '/', not {key!r}")
        if isinstance(value, Mapping) and (odd := [n for n in value if not isinstance(n, str)]):
            raise TypeError(f"the keys of state {key!r} must be text, not {odd[0]!r}")
        members = {f"{key}/{n}": v for n, v in value.items()} if isinstance(value, Mapping) else {key: value}
        for name, member in members.items():
            if not isinstance(member, Tensor | Real | np.bool):
                raise TypeError(f"state {name!r} must be a tensor or a number, not {type(member).__name__}")
            flat[name] = as_tensor(member)
    return flat


def as_tensor(value: Any) -> Tensor:
    """A Python float keeps its 64 bits. With no dimensions, it still leaves a float32 vector float32."""
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def unflatten(flat: Tensors) -> State:
    state: State = {}
    for path, tensor in flat.items():
        key, nested, name = path.partition("/")
        if nested:
            state.setdefault(key, {})[name] = tensor
        else:
            state[key] = tensor
    return state


def copied(tensors: Tensors, device: torch.device | str | None = "cpu") -> Tensors:
    """Fresh, contiguous copies in name order. With None for the device, each stays on its own.

    Kernels can round differently with a tensor's alignment and strides, and a sum over a dict with
    its order. Copies erase all three, whether a tensor came from memory, Ray or a checkpoint.
    """
    target = None if device is None else torch.device(device)
    return {name: _copy(tensors[name], target or tensors[name].device) for name in sorted(tensors)}


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.dtype == torch.float64 and device.type == "mps":
        device = torch.device("cpu")  # Apple's GPU has no such type, and can use a number from the CPU
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def as_vector(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def from_vector(vector: Tensor, like: Tensors) -> Tensors:
    parts = vector.split([tensor.numel() for tensor in like.values()])
    return {name: part.view(like[name].shape) for name, part in zip(like, parts, strict=True)}


def in_float64(tensor: Tensor) -> Tensor:
    """Apple's GPU has no such type, so from there it moves to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def mean_of(models: list[Tensors]) -> Tensors:
    """Integer tensors are rounded."""
    means = {name: in_float64(torch.stack([model[name] for model in models])).mean(0) for name in models[0]}
    return {
        n: (means[n] if t.is_floating_point() else means[n].round()).to(t.dtype).to(t.device)
        for n, t in models[0].items()
    }


def size_in_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def first_not_finite(tensors: Tensors) -> str | None:
    """The name of the first tensor that holds a NaN or an infinity."""
    for name, tensor in tensors.items():
        # A finite sum proves it in one quick pass; the exact test only has to rule out overflow.
        if (
            tensor.is_floating_point()
            and not math.isfinite(tensor.sum().item())
            and not tensor.isfinite().all()
        ):
            return name
    return None


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """On a GPU it waits for the device only once."""
    numbers = [tensor for tensor in tensors if tensor.is_floating_point()]
    if on_gpu := [tensor.flatten() for tensor in numbers if not tensor.is_cpu]:
        numbers = [torch.cat(on_gpu), *(tensor for tensor in numbers if tensor.is_cpu)]
    return not any(first_not_finite({"tensor": tensor}) for tensor in numbers)


def bytes_of(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor's memory."""
    # A single element counts as contiguous with any stride, but `view` insists on 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def digest(tensors: Tensors) -> bytes:
    """A SHA-256 hash of names, types, shapes and contents."""
    result = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        result.update(f"{name}\0{tensor.dtype}\0{tuple(tensor.shape)}\0".encode())
        result.update(bytes_of(tensor).numpy().data)
    return result.digest()

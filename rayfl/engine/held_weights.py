"""A client's weights between fits. What a cohort has trained stays in its stacks until a method reads it.

Most methods never do, and then only the cohort's weighted sum is ever formed. An upload comes from the stacks
whether or not they were read, so reading changes no bit of the sum.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from rayfl.core.tensors import Tensors
from rayfl.core.uploads import Stack, Upload


class HeldWeights:
    def __init__(self, tensors: Tensors, stacks: Mapping[str, Stack] = {}, position: int = 0) -> None:
        """The members of `stacks` at `position` take the place of the `tensors` of those names."""
        self.like = tensors  # for names, shapes and types
        self._stacks = stacks
        self._position = position
        self._formed = {name: tensor for name, tensor in tensors.items() if name not in stacks}
        self._versions: dict[str, int] = {}

    def read(self, names: Iterable[str] | None = None) -> Tensors:
        return {name: self._tensor(name) for name in (self.like if names is None else names)}

    def has(self, name: str, tensor: Tensor) -> bool:
        return self._formed.get(name) is tensor

    def upload(self, names: Iterable[str], weight: float) -> Upload:
        names = list(names)
        stacks = {
            name: self._stacks[name] for name in names if name in self._stacks and not self._was_edited(name)
        }
        return Upload("mean", self.read(n for n in names if n not in stacks), weight, stacks, self._position)

    def _was_edited(self, name: str) -> bool:
        """Whether a method has changed the tensor in place since reading it. Its stack may not know."""
        return name in self._versions and self._formed[name]._version != self._versions[name]

    def _tensor(self, name: str) -> Tensor:
        if name not in self._formed:
            self._formed[name] = self._stacks[name].member(self._position)
            self._versions[name] = self._formed[name]._version
        return self._formed[name]


class PlainStack:
    """A `Stack` that is one tensor, with the clients along its first dimension."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.like = tensor[0]

    def member(self, position: int) -> Tensor:
        return self._tensor[position]

    def weighted_sum(self, factors: dict[int, float]) -> Tensor:
        positions = sorted(factors)
        members = self._tensor if len(positions) == len(self._tensor) else self._tensor[positions]
        members = members.to(torch.promote_types(members.dtype, torch.float32))
        return torch.tensordot(
            _vector(tuple(factors[p] for p in positions), members.dtype, members.device), members, 1
        )


@lru_cache(4)
def _vector(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """All of a cohort's stacks have the same factors, so one upload serves them."""
    return torch.tensor(numbers, dtype=dtype).to(device)

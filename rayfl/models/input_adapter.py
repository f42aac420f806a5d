"""Hands a model its inputs as it wants them: ids as integers, and several inputs apart.

Engines and methods see one float32 tensor for a batch, whatever the data is. core/packing.py has its layout.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from rayfl.core.packing import InputPart, Packing
from rayfl.models.inputs import Scaling
from rayfl.models.row_wise import row_wise

Role = Literal["values", "lengths", "mask", "padding"]
# How sequences of unequal length reach the model: padded to the batch's longest, in a call for each length,
# or padded to the longest of all the data.
PaddingMode = Literal["batch", "by_length", "longest"]


@dataclass(frozen=True)
class Argument:
    part: InputPart
    dtype: torch.dtype = torch.float32
    keyword: str | None = None
    role: Role = "values"
    scaling: Scaling | None = None  # to undo, for a table's whole numbers
    largest: int = 0  # of those


@dataclass(frozen=True)
class Binding:
    """How to call a model's `forward`."""

    arguments: tuple[Argument, ...]
    container: Literal["tuple", "dict"] | None = None  # if it takes all the inputs as one argument
    packing: Packing | None = None  # if there are sequences of unequal length
    positions: int = 0  # of the longest of those
    padding: PaddingMode = "batch"
    padded: InputPart | None = None  # the input whose zeros mark the padding that the source has made


class InputAdapter(nn.Module):
    """The model under another `forward`. The two have one `__dict__`, so every tensor keeps its name."""

    __slots__ = ("binding", "inner")
    binding: Binding
    inner: nn.Module

    def __init__(self, inner: nn.Module, binding: Binding) -> None:
        for name, value in {"__dict__": vars(inner), "inner": inner, "binding": binding}.items():
            object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return InputAdapter, (self.inner, self.binding)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __repr__(self) -> str:
        return f"{self.inner!r} with {self.binding}"

    def train(self, mode: bool = True) -> "InputAdapter":
        self.inner.train(mode)
        return self

    def forward(self, x: Tensor) -> Any:
        if self.binding.padding != "by_length":
            return self._call(x)
        if isinstance(x, fx.Proxy):
            raise ValueError("it runs on the sequences of each length by themselves")
        groups, _ = self._groups(x)
        return self.in_batch_order([self._call(x[rows], is_one_length=True) for rows in groups], x)

    def in_batch_order(self, values: list[Tensor], x: Tensor) -> Tensor:
        """Of what a layer has seen in a pass on `x`, the last for each sample."""
        if self.binding.padding != "by_length":
            return values[-1]
        groups, places = self._groups(x)
        calls = len(values) // len(groups)
        values = values[calls - 1 :: calls]
        sizes = [max(own) for own in zip(*(value.shape[1:] for value in values), strict=True)]

        def padded(value: Tensor) -> Tensor:
            lacking = [size - own for size, own in zip(sizes, value.shape[1:], strict=True)]
            return functional.pad(value, [side for one in reversed(lacking) for side in (0, one)])

        return torch.cat([padded(value) for value in values])[places]

    def at_full_length(self, x: Tensor) -> Tensor:
        """The samples, as if their padding were part of them, and they were as long as any in the data."""
        if not (packing := self.binding.packing):
            return x
        x = functional.pad(x, (0, packing.width(self.binding.positions) - x.shape[1]))
        x[:, packing.length_columns] = self.binding.positions
        return x

    def arguments_for(self, x: Tensor, is_one_length: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments of the model's own `forward`."""
        found = [(one, self._value(one, x, is_one_length)) for one in self.binding.arguments]
        positional = tuple(value for one, value in found if one.keyword is None)
        keywords = {one.keyword: value for one, value in found if one.keyword}
        if self.binding.container == "dict":
            return ({one.part.name: value for one, value in found if one.keyword is None},), keywords
        return ((positional,) if self.binding.container else positional), keywords

    def _call(self, x: Tensor, is_one_length: bool = False) -> Any:
        positional, keywords = self.arguments_for(x, is_one_length)
        return self.inner.forward(*positional, **keywords)

    def _groups(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """The rows of each length, and each row's place among them. No model has to take a batch of one."""
        assert self.binding.packing
        group = x[:, self.binding.packing.length_columns].cpu().unique(dim=0, return_inverse=True)[1]
        groups = [(group == one).nonzero().flatten() for one in range(int(group.max()) + 1)]
        groups = [rows.repeat(2) if len(rows) == 1 else rows for rows in groups]
        rows = torch.cat(groups)
        places = rows.new_zeros(len(x)).scatter_reduce_(0, rows, torch.arange(len(rows)), "amax")
        return [own.to(x.device) for own in groups], places.to(x.device)

    def _value(self, argument: Argument, x: Tensor, is_one_length: bool) -> Tensor:
        values = self._part(argument.part, x, is_one_length)
        if argument.role == "values":
            if scaling := argument.scaling:
                values = unscaled(values, scaling.mean, scaling.std, argument.largest)
            return as_type(values, argument.dtype)
        if self.binding.padded:
            is_real = as_type(self._part(self.binding.padded, x, is_one_length), torch.bool)
        elif argument.part.length_at is not None:
            is_real = first_positions(values, fixed_part(x, argument.part.length_at, ()))
        else:
            is_real = all_positions(values)
        if argument.role == "lengths":
            return count_true(is_real)
        return negated(is_real) if argument.role == "padding" else as_type(is_real, argument.dtype)

    def _part(self, part: InputPart, x: Tensor, is_one_length: bool) -> Tensor:
        if part.length_at is None:
            return fixed_part(x, part.start, part.shape)
        packing, positions = self.binding.packing, None
        assert packing
        if is_one_length:
            positions = int(x[0, part.length_at])
        elif self.binding.padding == "longest":
            positions = self.binding.positions
        return sequence_part(x, packing.fixed, packing.step, part.start, part.shape, positions)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model as its author wrote it."""
    return module.inner if isinstance(module, InputAdapter) else module


@row_wise
def fixed_part(x: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    return x.flatten(1)[:, start : start + torch.Size(shape).numel()].reshape(len(x), *shape).contiguous()


@row_wise
def sequence_part(
    x: Tensor, fixed: int, step: int, start: int, shape: tuple[int, ...], positions: int | None
) -> Tensor:
    if positions is not None:
        x = functional.pad(x, (0, fixed + step * positions - x.shape[1]))  # which may also cut it
    values = x[:, fixed:].unflatten(1, (-1, step))[:, :, start : start + torch.Size(shape).numel()]
    return values.reshape(*values.shape[:2], *shape).contiguous()


@row_wise
def unscaled(values: Tensor, mean: tuple[float, ...], std: tuple[float, ...], largest: int) -> Tensor:
    scale, offset = (values.new_tensor(one).view(values.shape[1:]) for one in (std, mean))
    return (values * scale + offset).round().clamp(0, largest)


@row_wise
def as_type(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype)


@row_wise
def first_positions(sequence: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(sequence.shape[1], device=sequence.device) < lengths.unsqueeze(1)


@row_wise
def all_positions(sequence: Tensor) -> Tensor:
    return sequence.new_ones(sequence.shape[:2], dtype=torch.bool)


@row_wise
def count_true(is_real: Tensor) -> Tensor:
    return is_real.sum(1)


@row_wise
def negated(is_real: Tensor) -> Tensor:
    return ~is_real

"""What clients send to the server, and the running totals that it is folded into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from rayfl.core.errors import RunError
from rayfl.core.tensors import Tensors, copied, first_not_finite, size_in_bytes
from rayfl.core.transfers import download_in_place

UploadKind = Literal["mean", "sum", "each"]
_LEAST_FACTOR = 2.0**-24  # so that the ratio of two factors is far from overflowing


class Stack(Protocol):
    """One parameter of a cohort's clients, in a form whose weighted sum is cheaper than its members."""

    @property
    def like(self) -> Tensor:
        """A tensor of a member's shape, type and device."""

    def member(self, position: int) -> Tensor: ...

    def weighted_sum(self, factors: dict[int, float]) -> Tensor:
        """Over the positions in `factors` alone: the others may not be finite."""


@dataclass(frozen=True)
class Upload:
    kind: UploadKind
    tensors: Tensors
    weight: float | Tensors = 1.0
    # Further tensors of a mean with one weight, which are still the members at `position` of these stacks.
    stacks: Mapping[str, Stack] = field(default_factory=dict)
    position: int = 0
    declared_bytes: int | None = None  # of the message, if it is encoded in another way than the tensors

    def formed(self) -> Tensors:
        return {name: stack.member(self.position) for name, stack in self.stacks.items()} | self.counted()

    def counted(self) -> Tensors:
        """The tensors with zero wherever their weight is. It selects, so that a NaN left out does no harm."""
        if not isinstance(self.weight, dict):
            return self.tensors
        return {name: tensor.where(self.weight[name] != 0, 0) for name, tensor in self.tensors.items()}

    def size_in_bytes(self) -> int:
        if self.declared_bytes is not None:
            return self.declared_bytes
        if not isinstance(self.weight, dict):
            return size_in_bytes(self.tensors) + sum(stack.like.nbytes for stack in self.stacks.values())
        sent = (
            self.weight[n].expand_as(t).count_nonzero() * t.element_size() for n, t in self.tensors.items()
        )
        return int(sum(sent))


@dataclass
class Total:
    """The weighted sum of one uploaded tensor. Integers are summed in float64."""

    value: Tensor
    weight: Tensor | float | None  # None for a plain sum
    dtype: torch.dtype
    factor: float = 1.0  # the sum is this multiple of `value`
    is_borrowed: bool = False  # whether `value` is still someone else's tensor, which must not change

    def own_value(self) -> Tensor:
        """The sum itself, in a tensor that may be added to."""
        if self.is_borrowed or self.factor != 1:
            self.value, self.factor, self.is_borrowed = self.value * self.factor, 1.0, False
        return self.value

    def add(self, other: "Total") -> None:
        alpha = other.factor / self.factor
        if self.is_borrowed:
            self.value, self.is_borrowed = torch.add(self.value, other.value, alpha=alpha), False
        else:
            self.value.add_(other.value, alpha=alpha)
        if self.weight is not None and other.weight is not None:
            self.weight = self.weight + other.weight

    def admit(self, key: str, name: str, tensor: Tensor, is_sum: bool) -> None:
        if tensor.shape != self.value.shape or is_sum != (self.weight is None):
            raise RunError(
                f"clients disagree about {name!r} in the upload {key!r}: all must send it in one shape, and "
                "all as a mean or all as a sum. Values of different shapes go up with send_each."
            )

    def result(self, otherwise: Tensor | None) -> Tensor:
        value = self.own_value()
        if self.weight is not None:
            value = value / self.weight
            if isinstance(self.weight, Tensor) or not self.weight:
                sent = torch.as_tensor(self.weight) != 0
                value = value.where(sent, 0 if otherwise is None else otherwise)
        dtype = self.dtype if otherwise is None else otherwise.dtype
        return (value if dtype.is_floating_point else value.round()).to(dtype)


@dataclass
class Totals:
    """The uploads of some clients. Its size does not depend on how many, `each` uploads apart."""

    sums: dict[tuple[str, str], Total] = field(default_factory=dict)
    each: dict[str, dict[int, Tensors]] = field(default_factory=dict)
    _owed: dict[tuple[str, str, Stack], dict[int, float]] = field(default_factory=dict)
    # Whether a first upload is kept as it is, beside its weight. Then each costs one pass, when it is added.
    borrows: bool = False

    def add(self, client: int, key: str, upload: Upload) -> None:
        """Call `settle` after a cohort's last."""
        if not isinstance(upload.weight, dict):
            for name, stack in upload.stacks.items():
                self._owed.setdefault((key, name, stack), {})[upload.position] = float(upload.weight)
        if upload.kind == "each":
            self.each.setdefault(key, {})[client] = copied(upload.tensors, None)
            return
        factor = 0.0 if isinstance(upload.weight, dict) else float(upload.weight)
        borrows = self.borrows and _LEAST_FACTOR < factor < 1 / _LEAST_FACTOR
        for name, tensor in upload.counted().items():
            if (
                borrows
                and tensor.dtype == torch.float32
                and tensor.is_contiguous()
                and (key, name) not in self.sums
            ):
                self.sums[key, name] = Total(
                    tensor, factor if upload.kind == "mean" else None, tensor.dtype, factor, True
                )
                continue
            if tensor.is_mps and not tensor.is_floating_point():
                tensor = tensor.cpu()  # for float64
            if (key, name) not in self.sums:
                exact = (
                    torch.promote_types(tensor.dtype, torch.float32)
                    if tensor.is_floating_point()
                    else torch.float64
                )
                zeros = tensor.new_zeros(tensor.shape, dtype=exact)
                dtype = torch.float32 if tensor.dtype == torch.bool else tensor.dtype
                if upload.kind == "sum" and not dtype.is_floating_point:
                    dtype = torch.int64  # a narrower type could overflow
                self.sums[key, name] = Total(zeros, 0.0 if upload.kind == "mean" else None, dtype)
            total = self.sums[key, name]
            total.admit(key, name, tensor, upload.kind == "sum")
            weight: Tensor | float
            if isinstance(upload.weight, dict):
                weight = upload.weight[name].to(total.value.device).to(total.value.dtype)
                total.own_value().addcmul_(tensor, weight)
            else:
                weight = float(upload.weight)
                total.own_value().add_(tensor, alpha=weight)
            if total.weight is not None:
                total.weight = total.weight + weight

    def settle(self) -> None:
        """Add the tensors that were uploaded as members of stacks."""
        for (key, name, stack), factors in self._owed.items():
            total = Total(stack.weighted_sum(factors), sum(factors.values()), stack.like.dtype)
            self.merge(Totals({(key, name): total}))
        self._owed = {}

    def merge(self, other: "Totals") -> None:
        for path, theirs in other.sums.items():
            if (ours := self.sums.setdefault(path, theirs)) is not theirs:
                ours.admit(*path, theirs.value, theirs.weight is None)
                ours.add(theirs)
        for key, values in other.each.items():
            self.each.setdefault(key, {}).update(values)

    def copy_borrowed(self) -> None:
        """A sum that nothing was added to is copied, and so is each client's own upload."""
        for total in self.sums.values():
            if total.is_borrowed:
                total.value, total.is_borrowed = total.value.clone(), False
                total.weight = total.weight.clone() if isinstance(total.weight, Tensor) else total.weight
        for values in self.each.values():
            values |= {client: copied(tensors, None) for client, tensors in values.items()}

    def holders(self) -> list[dict[str, Any]]:
        """The dicts that hold its tensors."""
        each = [tensors for values in self.each.values() for tensors in values.values()]
        return [*map(vars, self.sums.values()), *each]

    def move_to_cpu(self) -> None:
        download_in_place(self.holders())

    def is_finite(self) -> bool:
        groups = [{"sum": total.value} for total in self.sums.values()]
        groups += [tensors for values in self.each.values() for tensors in values.values()]
        return not any(map(first_not_finite, groups))

    def results(self, weights: Tensors) -> dict[str, Tensors]:
        """The means and sums by key. Entries of `weights` that no one sent keep their value."""
        results = {"weights": dict(weights)}
        for (key, name), total in self.sums.items():
            results.setdefault(key, {})[name] = total.result(weights.get(name) if key == "weights" else None)
        return results

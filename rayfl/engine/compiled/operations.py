"""One operation of PyTorch that has been seen, and the quickest call that writes its results again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tag, Tensor

_aten: Any = torch.ops.aten
_UNREPEATABLE = {Tag.data_dependent_output, Tag.dynamic_output_shape, Tag.nondeterministic_seeded}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_CONSTANTS = {"lift_fresh", "ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full"}
_COPIES = {"clone", "_to_copy"}
# For these, PyTorch's Python function takes the operation's arguments, and is several times as quick to call.
_FUNCTIONS = {
    getattr(getattr(_aten, name), form): getattr(torch, name)
    for form, names in {
        "Tensor": "add sub mul div eq ne lt le gt ge",
        "Scalar": "eq ne lt le gt ge",
        "default": "neg abs exp log sqrt sigmoid tanh mm addmm cat _log_softmax _log_softmax_backward_data",
        "dim_IntList": "sum",
        "Tensor_Scalar": "pow",
        "self": "where",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Operation:
    overload: Any
    arguments: list[Any]
    options: dict[str, Any]
    results: list[Any]

    @classmethod
    def of(
        cls, overload: Any, arguments: Sequence[Any], options: Mapping[str, Any], result: Any
    ) -> "Operation":
        """It keeps aliases, since a tensor's shape may yet be changed in place."""
        results = result if isinstance(result, tuple | list) else [result]
        named = {name: _aliased(value) for name, value in options.items()}
        return cls(overload, _aliased(arguments), named, _aliased(results))

    @property
    def inputs(self) -> list[Any]:
        values = *self.arguments, *self.options.values()
        return [one for value in values for one in (value if isinstance(value, list) else [value])]

    @property
    def can_repeat(self) -> bool:
        tensors = [one for one in (*self.inputs, *self.results) if isinstance(one, Tensor)]
        if not all(one.layout == torch.strided and not one._is_zerotensor() for one in tensors):
            return False
        if self.overload is _aten.index.Tensor:  # the result's shape depends on values only under a mask
            return all(one.dtype == torch.int64 for one in tensors[1:-1])
        gives_tensors = all(one is None or isinstance(one, Tensor) for one in self.results)
        return gives_tensors and _UNREPEATABLE.isdisjoint(self.overload.tags)

    def repetition(self) -> Callable[[], object] | None:
        """None if nothing needs doing, as for a view."""
        overload, arguments, options, results = self.overload, self.arguments, self.options, self.results
        name, read = overload.overloadpacket.__name__, memory_of(self.inputs)
        if name in _ALLOCATIONS or Tag.inplace_view in overload.tags:
            return None
        if overload._schema.is_mutable:
            call = partial(overload, *arguments, **options)
            return call if memory_of(results) <= read else partial(_copy_results, call, results)
        if len(results) == 1 and (name in _CONSTANTS or not read):  # a later operation may write over it
            return partial(results[0].copy_, results[0].clone())
        if memory_of(results) <= read:
            return None
        if name in _COPIES:
            return partial(results[0].copy_, arguments[0])
        if overload in _FUNCTIONS:
            return partial(_FUNCTIONS[overload], *arguments, **options, out=results[0])
        form, names = _form_with_outputs(overload)
        if len(names) == len(results) and all(one is not None for one in results):
            return partial(form, *arguments, **options, **dict(zip(names, results, strict=True)))
        return partial(_copy_results, partial(overload, *arguments, **options), results)


def memory_of(values: Iterable[object]) -> set[int]:
    return {one.untyped_storage().data_ptr() for one in values if isinstance(one, Tensor) and one.numel()}


def _aliased(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_aliased, value))
    return value.detach() if isinstance(value, Tensor) else value


@cache
def _form_with_outputs(overload: Any) -> tuple[Any, list[str]]:
    """The form that takes the same arguments and tensors for the results; and their names, if it exists."""
    wanted = [(one.name, str(one.type)) for one in overload._schema.arguments]
    if ("reduction", "int") in wanted:  # such a form resizes its result to hold the terms of a loss
        return None, []
    for form in (getattr(overload.overloadpacket, name) for name in overload.overloadpacket.overloads()):
        outputs = [one for one in form._schema.arguments if one.is_out]
        has_same_inputs = [(a.name, str(a.type)) for a in form._schema.arguments if not a.is_out] == wanted
        if outputs and has_same_inputs and all(str(one.type) == "Tensor" for one in outputs):
            return form, [one.name for one in outputs]
    return None, []


def _copy_results(call: Callable[[], Any], outputs: list[Tensor | None]) -> None:
    results = call()
    for output, result in zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True):
        if output is not None:
            output.copy_(result)

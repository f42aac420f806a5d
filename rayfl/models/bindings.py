"""The ways in which a model's `forward` may take the data's inputs, the likeliest first."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import combinations, islice
from typing import Literal

import torch
from torch import nn

from rayfl.core.errors import InputError
from rayfl.core.packing import InputPart
from rayfl.models.input_adapter import Argument, Binding, Role
from rayfl.models.inputs import Inputs

# The arguments that rayfl can compute from a sequence's padding, by their usual names.
_COMPUTED: dict[str, tuple[Role, torch.dtype]] = {
    **dict.fromkeys(("lengths", "length", "lens", "seq_lens", "seq_lengths"), ("lengths", torch.int64)),
    **dict.fromkeys(("padding_mask", "key_padding_mask", "src_key_padding_mask"), ("padding", torch.bool)),
    "attention_mask": ("mask", torch.int64),
    "mask": ("mask", torch.bool),
}
_MOST_TYPINGS = 32


def forward_parameters(module: nn.Module) -> list[inspect.Parameter]:
    found = inspect.signature(module.forward).parameters.values()
    return [one for one in found if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]


def bindings(module: nn.Module, inputs: Inputs) -> Iterator[Binding | None]:
    """None stands for the batch as it is."""
    parameters = forward_parameters(module)
    required = [one for one in parameters if one.default is one.empty]
    is_one_tensor = len(required) <= 1 and not inputs.is_ragged
    if is_one_tensor and len(inputs.parts) == 1:
        yield None
    largest_whole = cache(inputs.largest_whole)
    for arguments, container in _assignments(parameters, inputs):
        if arguments is None:
            yield None
            arguments = [Argument(InputPart("x", inputs.shape, 0))]
        whole = {k: largest_whole(one.part) for k, one in enumerate(arguments) if one.role == "values"}
        places = [place for place, largest in whole.items() if largest is not None]
        changes = (own for count in range(len(places) + 1) for own in combinations(places, count))
        for changed in islice(changes, _MOST_TYPINGS):
            typed = list(arguments)
            for place in changed:
                typed[place] = _in_other_type(typed[place], inputs, whole[place] or 0)
            if changed or container or not is_one_tensor or typed[0].part.name != "x":
                yield _binding(typed, container, inputs)


def sequence_binding(inputs: Inputs, takes_ids: bool) -> Binding:
    """For a built-in model, which takes one sequence and its lengths."""
    first = Argument(inputs.main)
    if takes_ids:
        first = _in_other_type(first, inputs, (inputs.ids or 1) - 1)
    has_lengths = inputs.is_ragged or inputs.mask or (inputs.is_zero_padded and takes_ids)
    lengths = [Argument(inputs.main, torch.int64, "lengths", "lengths")] if has_lengths else []
    binding = _binding([first, *lengths], None, inputs)
    return binding if takes_ids or inputs.mask else replace(binding, padded=None)


def _binding(
    arguments: list[Argument], container: Literal["tuple", "dict"] | None, inputs: Inputs
) -> Binding:
    roles = {one.role for one in arguments}
    if "lengths" in roles and inputs.mask and inputs.lengths is None:
        raise InputError(
            f"model: it takes the sequences' lengths, so all padding must come last. But {inputs.mask.name} "
            "has a 0 before a 1. Pad on the right."
        )
    padded = inputs.padded if roles != {"values"} else None
    if inputs.is_ragged:
        return Binding(tuple(arguments), container, inputs.packing, inputs.positions, padded=padded)
    return Binding(tuple(arguments), container, padded=padded)


def _assignments(
    parameters: list[inspect.Parameter], inputs: Inputs
) -> Iterator[tuple[list[Argument] | None, Literal["tuple", "dict"] | None]]:
    """Which input goes to which parameter, each in its source's type. None stands for the whole row."""
    parts, columns = list(inputs.parts), inputs.columns()
    named = {part.name: part for part in (*columns, *parts)}
    required = [one.name for one in parameters if one.default is one.empty]
    has_padding = inputs.is_ragged or inputs.padded is not None

    def computed(given: Sequence[str]) -> list[Argument]:
        """An optional `mask` is often one for attention, and so is left alone."""
        if not inputs.shape_of(inputs.main):
            return []
        return [
            Argument(inputs.main, _COMPUTED[one.name][1], one.name, _COMPUTED[one.name][0])
            for one in parameters[1:]
            if one.name in _COMPUTED
            and one.name not in given
            and (one.name in required or (one.name != "mask" and has_padding))
        ]

    def completed(arguments: list[Argument], given: Sequence[str]) -> list[Argument] | None:
        further = computed(given)
        return arguments + further if set(required) <= {*given, *(one.keyword for one in further)} else None

    matched = [one for one in parameters if one.name in named]
    is_telling = len(matched) > 1 or any(named[one.name] in parts and one.name != "x" for one in matched)
    if is_telling and (len(parts) > 1 or len(required) > 1):
        by_name = [_given(named[one.name], None if one is parameters[0] else one.name) for one in matched]
        if found := completed(by_name, [one.name for one in matched]):
            yield found, None
    # The arguments that rayfl computes are passed over, and stand for the source's own mask.
    free = [one.name for one in parameters if one is parameters[0] or one.name not in _COMPUTED]
    others = [part for part in parts if part != inputs.mask]
    if has_padding and len(parts) > 1 and len(others) <= len(free) and computed(free):
        given = [
            _given(part, name if name != free[0] else None) for part, name in zip(others, free, strict=False)
        ]
        if found := completed(given, free[: len(others)]):
            yield found, None
    if len(required) <= 1 and len(parts) > 1 and not inputs.is_ragged:
        yield None, None
    orders = [parts]
    if len(required) > 1 and not inputs.packing:
        orders.append(columns or _stacked_parts(inputs))
    positional = [one.name for one in parameters if one.kind is not one.KEYWORD_ONLY]
    for order in orders:
        takes_any = not parameters  # as a module does that passes *args on
        is_fitting = bool(order) and (takes_any or len(order) <= len(positional))
        is_fitting = is_fitting and all(map(partial(_may_stand_for, inputs), order[1:], positional[1:]))
        if is_fitting and (found := completed(list(map(_given, order)), positional[: len(order)])):
            yield found, None
    if len(parts) > 1 and (found := completed(list(map(_given, parts)), positional[:1])):
        yield found, "tuple"
        yield found, "dict"


def _may_stand_for(inputs: Inputs, part: InputPart, parameter: str) -> bool:
    """A table's columns are no lengths, and a mask of the real positions is no mask of the padding."""
    if parameter not in _COMPUTED or part.name == parameter:
        return True
    return not inputs.features_of(part) and (part != inputs.mask or _COMPUTED[parameter][0] == "mask")


def _stacked_parts(inputs: Inputs) -> list[InputPart]:
    """A dataset's inputs of one shape are stacked when it is read."""
    count, *shape = inputs.shape
    if not shape or inputs.are_pixels:
        return []
    return [InputPart(f"x[{k}]", tuple(shape), k * torch.Size(shape).numel()) for k in range(count)]


def _given(part: InputPart, keyword: str | None = None) -> Argument:
    return Argument(part, getattr(torch, part.kind), keyword)


def _in_other_type(argument: Argument, inputs: Inputs, largest: int) -> Argument:
    if argument.dtype != torch.float32:
        return replace(argument, dtype=torch.float32)
    return replace(argument, dtype=torch.int64, scaling=inputs.scaling_of(argument.part), largest=largest)

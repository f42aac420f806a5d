"""Tries a model on a few real samples, to find how it takes them, or else to refuse it."""

import re
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.models.architecture import Architecture
from rayfl.models.bindings import bindings, forward_parameters, sequence_binding
from rayfl.models.input_adapter import Binding, InputAdapter
from rayfl.models.inputs import Inputs
from rayfl.models.padding import with_padding_mode
from rayfl.models.survey import Survey, survey
from rayfl.models.tasks.positions import NextToken
from rayfl.models.trials import left_unchanged, relative_gap, with_perturbed_weights, without_fast_path

# What a wrong shape or type raises. Any other error is a slip in the model's code, and gets its traceback.
_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)
# PyTorch words its demand for integers in several ways.
_NEEDS_INTEGERS = re.compile(r"Long, Int|must be long|LongTensor|dtype int(32|64)")


class FittedModule(NamedTuple):
    module: nn.Module  # in an adapter, if it needs one
    output: Any
    survey: Survey
    notices: list[str]


def fit_to_inputs(
    architecture: Architecture, module: nn.Module, examples: Tensor, inputs: Inputs
) -> FittedModule:
    """The first pass also initializes lazy layers."""
    kind = architecture.sequence_kind
    ways: Iterable[Binding | None] = (
        [sequence_binding(inputs, kind == "ids")] if kind else bindings(module, inputs)
    )
    failures: list[tuple[Binding | None, Exception]] = []
    misshapen = None
    for binding in ways:
        adapted = module if binding is None else InputAdapter(module, binding)
        try:
            output, found = survey(adapted, examples)
            if binding and isinstance(output, Tensor):
                _try_largest_values(adapted, inputs)
                _try_shortest_and_longest(adapted, inputs)
        except InputError:
            raise
        except Exception as error:
            failures.append((binding, error))
            continue
        if not isinstance(output, Tensor) or output.shape[:1] != examples.shape[:1]:
            misshapen = misshapen or FittedModule(adapted, output, found, [])
            continue
        notices = _input_notices(binding, inputs)
        if kind == "numbers" and len(shape := inputs.shape_of(inputs.main)) == 2 and not inputs.is_ragged:
            notices.append(
                f"The model reads a sample as {shape[0]:,} positions of {shape[1]:,} numbers each."
            )
        if binding and inputs.is_ragged and not kind:
            binding, cautions = with_padding_mode(module, binding, inputs)
            adapted, notices = InputAdapter(module, binding), notices + cautions
            output, found = survey(adapted, examples)
        return FittedModule(adapted, output, found, notices)
    if misshapen:
        return misshapen  # the caller says what is wrong with its output
    raise _refusal(architecture.name, module, inputs, failures)


@torch.no_grad()
def _try_largest_values(module: nn.Module, inputs: Inputs) -> None:
    """An embedding may be too small for a rare id."""
    rows = {int(inputs.values(part).max(1).argmax()) for part in inputs.parts}
    with left_unchanged(module), without_fast_path():
        x = torch.from_numpy(np.array(inputs.x[sorted(rows) * 2], np.float32))
        module.eval()(module.at_full_length(x) if isinstance(module, InputAdapter) else x)


@torch.no_grad()
def _try_shortest_and_longest(module: nn.Module, inputs: Inputs) -> None:
    """In that order, since a packed sequence may need the other, or refuse an empty one."""
    if inputs.lengths is not None:
        rows = [inputs.lengths.argmin(), inputs.lengths.argmax()]
        with left_unchanged(module), without_fast_path():
            module.eval()(torch.from_numpy(np.array(inputs.x[rows], np.float32)))


def _input_notices(binding: Binding | None, inputs: Inputs) -> list[str]:
    names = ", ".join(part.name for part in inputs.parts)
    given = [one for one in binding.arguments if one.role == "values"] if binding else []
    if not given or given[0].part.shape == inputs.x.shape[1:]:
        if len(inputs.parts) > 1:
            notice = (
                f"The model takes one tensor, so it gets {names} end to end, as {inputs.shape[0]:,} numbers."
            )
            has_ids = any(part.kind == "int64" and part.size > 1 for part in inputs.parts)
            return [Caution(notice) if has_ids else notice]
        if not (given and given[0].dtype == torch.int64) or inputs.is_text:
            return []
    assert binding
    shown = [
        f"{one.part.name if one.role == 'values' else one.keyword} as {str(one.dtype).removeprefix('torch.')}"
        + (", not standardized" if one.scaling else "")
        for one in binding.arguments
    ]
    notices: list[str] = [] if inputs.is_text else [f"The model gets {'; '.join(shown)}."]
    used = {one.part.name for one in given} | ({binding.padded.name} if binding.padded else set())
    columns = inputs.columns()
    by_column = columns if used & {column.name for column in columns} else []
    offered = [part for part in inputs.parts if not (by_column and inputs.features_of(part))] + by_column
    if len(offered) > 1 and (unused := [part.name for part in offered if part.name not in used]):
        notices.append(Caution(f"The model does not get the inputs {', '.join(unused)}."))
    return notices


def _refusal(
    name: str, module: nn.Module, inputs: Inputs, failures: list[tuple[Binding | None, Exception]]
) -> Exception:
    # All the inputs in one tuple or dict are a last guess, on which most models fail in some way.
    if all(
        binding and binding.container and not isinstance(error, _SHAPE_ERRORS) for binding, error in failures
    ):
        guesses = "".join(
            f"\nAs one {way.container}, they raised {error!r}" for way, error in failures[-1:] if way
        )
        wanted = ", ".join(one.name for one in forward_parameters(module) if one.default is one.empty)
        given = ", ".join(part.name for part in inputs.parts)
        return InputError(
            f"model: {name} takes {wanted} in forward, but the data's inputs are {given}. Give forward an "
            "argument for each input, in this order or under these names. data.input chooses the inputs."
            + guesses
        )
    binding, error = next((one for one in failures if not _NEEDS_INTEGERS.search(str(one[1]))), failures[0])
    if not isinstance(error, _SHAPE_ERRORS):
        return error
    samples = f"float32 samples of shape {inputs.shape}"
    if binding:
        samples = " and ".join(
            f"{str(one.dtype).removeprefix('torch.')} samples of shape {inputs.shape_of(one.part)}"
            for one in binding.arguments
            if one.role == "values"
        )
    refusal = InputError(
        f"model: {name} does not fit the data. On {samples} it raised "
        f"{type(error).__name__}{_place(error)}: {error}{_hint(module, error, inputs)}"
    )
    refusal.__cause__ = error
    return refusal


def _place(error: Exception) -> str:
    """The last line of the user's own code that the error passed through, if any."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [
        (f, n) for f, n in frames if f.f_globals.get("__name__", "").split(".")[0] not in ("torch", "rayfl")
    ]
    return f" at {own[-1][0].f_code.co_filename}, line {own[-1][1]}" if own else ""


def _hint(module: nn.Module, error: Exception, inputs: Inputs) -> str:
    if any("_orig_mod" in layer._modules for layer in module.modules()):
        return "\nThe cause may be torch.compile. Return the module without it."
    if _NEEDS_INTEGERS.search(str(error)):
        return (
            "\nA model gets an input as integers only if all its values are whole numbers from 0 to "
            "16,777,215. If only some are ids, make them an input of their own."
        ) + (" A table's column also needs pooled scaling." if inputs.features else "")
    if "enforce_sorted" in str(error):
        return "\nBatches are not sorted by length, so pass enforce_sorted=False."
    if "index out of range" in str(error) and inputs.ids:
        return f"\nThe ids go up to {inputs.ids - 1:,}, so an embedding needs {inputs.ids:,} rows."
    return ""


@torch.no_grad()
def refuse_looking_ahead(
    name: str, module: nn.Module, task: NextToken, examples: Tensor, inputs: Inputs
) -> None:
    """A model that sees the next token would score well without predicting anything."""
    x = module.at_full_length(examples) if isinstance(module, InputAdapter) else examples
    if not task.has_labels_in_inputs or inputs.features_of(inputs.main) or inputs.positions < 2:
        return
    first = 1 if inputs.lengths is not None else inputs.positions // 2
    other, part = x.numpy().copy(), inputs.main
    if inputs.packing and inputs.is_ragged:
        later = inputs.packing.sequence(other, part)[:, first:]
    else:
        later = other[:, part.start + first : part.start + part.size]
    later[:] = later % max((inputs.ids or 2) - 1, 1) + 1
    outputs = []
    with left_unchanged(module), with_perturbed_weights(module), without_fast_path():
        for batch in (x.clone(), torch.from_numpy(other)):
            with left_unchanged(module):  # for the same random numbers
                outputs.append(task.by_position(module.eval()(batch))[:, :first])
    if relative_gap(outputs[0], outputs[1]) > 1e-5:
        raise InputError(
            f"model: {name} reads later tokens, so it sees the ones that it must predict. For next_token, "
            "attention must be causal, an LSTM not bidirectional, and a convolution padded on the left only."
        )

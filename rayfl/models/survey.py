"""What a forward pass in each mode shows about a module."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rayfl.core.model import Shape
from rayfl.models.batches import Variation, smallest_batch, variation
from rayfl.models.foundation.adapted import Adapted
from rayfl.models.input_adapter import InputAdapter
from rayfl.models.trials import without_fast_path


@dataclass(frozen=True)
class Survey:
    order: tuple[str, ...]  # the submodules, as they began to run
    shapes: dict[str, Shape]  # of one sample, as it enters each submodule that takes a row for each
    # The submodules that run once, on one tensor, and whose output is the model's; innermost first.
    tails: tuple[str, ...]
    activation_bytes: int  # of one sample's outputs from all the layers that have parameters
    changing: frozenset[str]  # the buffers that a training pass writes to
    output_shape: Shape = ()  # of one sample
    smallest_batch: int = 1  # that the module can take
    variation: Variation | None = None  # what a sample's output in evaluation mode also depends on
    multiplications: int = 0  # of one sample by the layers' weights, roughly


def survey(module: nn.Module, examples: Tensor) -> tuple[Any, Survey]:
    """The module's output in evaluation mode, and the survey."""
    if isinstance(module, InputAdapter):
        examples = module.at_full_length(examples)
    names = {layer: name for name, layer in module.named_modules()}
    order: list[str] = []
    shapes: dict[str, Shape] = {}
    outputs: dict[str, tuple[Tensor, Tensor]] = {}

    def before(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        order.append(names[layer])
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].shape[:1] == examples.shape[:1]:
            shapes[names[layer]] = tuple(inputs[0].shape[1:])

    def after(layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if isinstance(output, Tensor) and len(inputs) == 1 and not keywords:
            outputs[names[layer]] = output, output.clone()  # the copy shows a later change in place

    with ExitStack() as hooks, torch.no_grad(), without_fast_path():
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(before))
            hooks.enter_context(layer.register_forward_hook(after, with_kwargs=True))
        result = module.eval()(examples.clone())

    calls = Counter(order)
    tails = tuple(
        name
        for name, (output, copy) in outputs.items()
        if name and name in shapes and calls[name] == 1 and output is result and torch.equal(output, copy)
    )
    owners = [name for name in outputs if list(module.get_submodule(name).parameters(recurse=False))]
    activation_bytes = sum(outputs[name][0].nbytes for name in owners) // len(examples)
    work = sum(
        calls[name] * _multiplications(module.get_submodule(name), outputs[name][0]) for name in owners
    )
    changing = _changing(module, examples)
    found = Survey(
        tuple(order), shapes, tails, activation_bytes, changing, multiplications=work // len(examples)
    )
    if not isinstance(result, Tensor) or result.shape[:1] != examples.shape[:1]:
        return result, found  # the caller refuses such a module
    found = replace(found, output_shape=tuple(result.shape[1:]))
    if isinstance(module, Adapted):  # it is known to keep samples apart, and its passes are slow
        return result, found
    if isinstance(module, InputAdapter) and module.binding.packing:
        # What enters a tail is cached as one array, so it must have one shape, and come from one call.
        is_cached = module.binding.padding != "by_length" and result.dim() <= 2
        found = replace(found, tails=tuple(n for n in tails if is_cached and len(shapes[n]) == 1))
    found = replace(found, smallest_batch=smallest_batch(module, examples, result))
    if varies := variation(module, examples):
        found = replace(found, variation=varies, tails=())  # a tail's input could not be cached
    return result, found


def _multiplications(layer: nn.Module, output: Tensor) -> int:
    """Each output is taken to be a sum over one row of the layer's largest parameter."""
    weight = max(layer.parameters(recurse=False), key=Tensor.numel)
    return output.numel() * math.prod(weight.shape[1:])


@torch.no_grad()
def _changing(module: nn.Module, examples: Tensor) -> frozenset[str]:
    """The buffers that a training pass writes to. They are restored, and the module is left in eval mode."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.random.fork_rng(devices=[]):
        output = module.train()(examples.clone())
    if not isinstance(output, Tensor) and isinstance(module.eval()(examples.clone()), Tensor):
        raise ValueError(f"in training mode it returns a {type(output).__name__}, not the logits alone")
    after = dict(module.eval().named_buffers())
    changing = frozenset(
        name
        for name, old in before.items()
        if not torch.allclose(old, after[name], rtol=0, atol=0, equal_nan=True)
    )
    for name in changing:
        after[name].copy_(before[name])
    return changing

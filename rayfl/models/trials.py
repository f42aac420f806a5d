"""Helps to try a module before a run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from rayfl.core.randomness import seeded_torch
from rayfl.core.tensors import Tensors

HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def has_global_hooks() -> bool:
    return any(getattr(torch_module, f"_global_{kind}") for kind in HOOKS)


def nested_values(value: Any) -> list[Any]:
    """What lists, tuples and dicts hold, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [inner for item in value for inner in nested_values(item)]
    return [value]


def backward_steps(output: Tensor) -> set[Any]:
    """The nodes of the graph that a backward pass from `output` would run."""
    waiting, steps = [output.grad_fn], set()
    while waiting:
        step = waiting.pop()
        if step is not None and step not in steps:
            steps.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return steps


@contextmanager
def left_unchanged(module: nn.Module) -> Iterator[None]:
    """Puts back the module's mode, attributes and buffers, and the global generators, after a block."""
    attributes = [(layer, dict(vars(layer))) for layer in module.modules()]
    try:
        with buffers_left_unchanged(module), seeded_torch(0, "trial"):
            yield
    finally:
        for layer, own in attributes:
            vars(layer).clear()
            vars(layer).update(own)


@contextmanager
def buffers_left_unchanged(module: nn.Module) -> Iterator[None]:
    owners = [(layer, dict(layer._buffers)) for layer in module.modules()]
    contents = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for layer, buffers in owners:
            for name, buffer in buffers.items():  # a traced module's are not in a real dict
                layer._buffers[name] = buffer
        for buffer, old in contents:
            if not torch.equal(buffer, old):
                buffer.data.copy_(old)


@contextmanager
def without_fast_path() -> Iterator[None]:
    """On its fast path, torch's transformer gives its layers nested tensors, which have no shape."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def with_perturbed_weights(module: nn.Module) -> Iterator[None]:
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    own = {name: parameter.data for name, parameter in trained.items()}
    try:
        for name, tensor in perturbed(own).items():
            trained[name].data = tensor
        yield
    finally:
        for name, tensor in own.items():
            trained[name].data = tensor


def perturbed(tensors: Tensors, seed: int = 0) -> Tensors:
    """Other values of a like size. A layer that starts at zero would hide whatever comes before it."""
    random = torch.Generator().manual_seed(seed)
    return {name: _perturbed(tensor.detach(), random) for name, tensor in tensors.items()}


def _perturbed(tensor: Tensor, random: torch.Generator) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    noise = torch.rand(tensor.shape, generator=random, dtype=torch.float32).to(tensor)
    if tensor.dim() > 1:
        return noise.sub_(0.5).mul_(0.5 / math.sqrt(max(math.prod(tensor.shape[1:]), 1))).add_(tensor)
    # Away from zero, since a vector may be a variance or a temperature.
    return tensor + 0.2 * noise.copysign(tensor)


def relative_gap(ours: Tensor, theirs: Tensor, floor: float = 1e-30) -> float:
    """Their distance, over the length of `theirs` plus `floor`. Infinite if they cannot be compared."""
    if ours.shape != theirs.shape:
        return math.inf
    if not theirs.is_floating_point():
        return 0.0 if torch.equal(ours, theirs) else math.inf
    # Equal infinities are no difference: a model may rule a class out with one.
    difference = (ours - theirs).detach().masked_fill_(ours == theirs, 0)
    gap = float(difference.norm() / (theirs.detach().nan_to_num(0, 0, 0).norm() + floor))
    return math.inf if math.isnan(gap) else gap

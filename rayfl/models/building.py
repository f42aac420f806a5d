"""Builds a run's network, and proves on a few real samples that it fits the data."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from rayfl.core.errors import InputError, suggest
from rayfl.core.randomness import seeded_torch
from rayfl.models.architecture import Architecture
from rayfl.models.network import Network


def build_network(architecture: Architecture, examples: Tensor, classes: int, seed: int) -> Network:
    shape = tuple(examples.shape[1:])
    name = architecture.name
    with seeded_torch(seed, "model"):
        module = architecture.build(shape, classes).cpu()
        try:
            output, called = _trial(module, examples)  # this also initializes lazy layers
        except Exception as error:
            raise InputError(
                f"model: {name} does not fit the data. On float32 samples of shape {shape} it raised "
                f"{type(error).__name__}: {error}"
            ) from error

    if not isinstance(output, Tensor) or output.shape != (len(examples), classes):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"model: {name} does not fit the data. For {len(examples)} samples of {classes} classes it "
            f"must return logits of shape {(len(examples), classes)}, but it returned {found}."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(f"model: {name} has no parameter to train")
    return Network(module, _head(module, architecture.head_name(), called))


def _trial(module: nn.Module, examples: Tensor) -> tuple[object, list[str]]:
    """The module's output, and the names of its submodules in the order that they ran."""
    called: list[str] = []
    names = {layer: name for name, layer in module.named_modules()}
    with ExitStack() as hooks, torch.no_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(lambda ran, _: called.append(names[ran])))
        return module.eval()(examples), called


def _head(module: nn.Module, named: str | None, called: list[str]) -> str:
    if named is None:
        owners = [name for name in called if list(module.get_submodule(name).parameters(recurse=False))]
        return owners[-1] if owners else ""
    choices = [name for name in called if name and list(module.get_submodule(name).parameters())]
    if named not in choices:
        hint = suggest(named, set(choices))
        raise InputError(f"model.head: the model runs no submodule {named!r} with parameters. {hint}")
    return named

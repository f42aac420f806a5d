"""Builds a run's network, and proves on a few real samples that it fits the data."""

import copy
from typing import TypeVar

from torch import Tensor, nn

from rayfl.core.errors import InputError, suggest
from rayfl.core.methods import Method
from rayfl.core.model import Model
from rayfl.core.randomness import seeded_torch
from rayfl.models.architecture import Architecture
from rayfl.models.network import Network, layout_of
from rayfl.models.survey import survey

M = TypeVar("M", bound=Method)


def build_network(architecture: Architecture, examples: Tensor, classes: int, seed: int) -> Network:
    shape = tuple(examples.shape[1:])
    name = architecture.name
    with seeded_torch(seed, "model"):
        module = architecture.build(shape, classes).cpu()
        try:
            output, found = survey(module, examples)  # this also initializes lazy layers
        except Exception as error:
            raise InputError(
                f"model: {name} does not fit the data. On float32 samples of shape {shape} it raised "
                f"{type(error).__name__}: {error}"
            ) from error

    if not isinstance(output, Tensor) or output.shape != (len(examples), classes):
        given = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"model: {name} does not fit the data. For {len(examples)} samples of {classes} classes it "
            f"must return logits of shape {(len(examples), classes)}, but it returned {given}."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(f"model: {name} has no parameter to train")
    head = _head(module, architecture.head_name(), found.order)
    return Network(module, head, layout_of(module, head, {}), found)


def prepare_method(
    method: M, network: Network, examples: Tensor, classes: int, seed: int
) -> tuple[M, Network, dict[str, str]]:
    """Copies of the method and the network after `method.prepare`, and the new name of each old tensor."""
    if type(method).prepare is Method.prepare:
        return method, network, {name: name for name in network.layout.roles}
    method, network = method.model_copy(), copy.deepcopy(network)
    old = network.tensors()
    model = Model(network.module, network.head, network.survey.shapes, classes)
    with seeded_torch(seed, "prepare", type(method).__name__):
        method.prepare(model)
        _, found = survey(model.module, examples)

    groups = {group: [old[name] for name in names] for group, names in network.layout.added.items()}
    for group, parts in model.groups.items():
        groups.setdefault(group, []).extend(
            tensor
            for part in parts
            for tensor in (
                part.state_dict(keep_vars=True).values() if isinstance(part, nn.Module) else [part]
            )
        )
    prepared = Network(model.module, model.head, layout_of(model.module, model.head, groups), found)
    names = {id(tensor): name for name, tensor in prepared.tensors().items()}
    return method, prepared, {name: names[id(tensor)] for name, tensor in old.items() if id(tensor) in names}


def _head(module: nn.Module, named: str | None, called: tuple[str, ...]) -> str:
    if named is None:
        owners = [name for name in called if list(module.get_submodule(name).parameters(recurse=False))]
        return owners[-1] if owners else ""
    choices = [name for name in called if name and list(module.get_submodule(name).parameters())]
    if named not in choices:
        hint = suggest(named, set(choices))
        raise InputError(f"model.head: the model runs no submodule {named!r} with parameters. {hint}")
    return named

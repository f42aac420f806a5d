"""Builds a run's network, and proves on a few real samples that it fits the data."""

import copy
import math
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from torch import Tensor, nn
from torch.jit import RecursiveScriptModule  # type: ignore[attr-defined]

from rayfl.core.errors import InputError, RunError, suggest
from rayfl.core.methods import Algorithm, Method
from rayfl.core.model import Model
from rayfl.core.randomness import seeded_torch
from rayfl.models.architecture import Architecture
from rayfl.models.fitting import fit_to_inputs, refuse_looking_ahead
from rayfl.models.inputs import Inputs
from rayfl.models.network import Network, layout_of
from rayfl.models.own import UserModel
from rayfl.models.pixels import Images
from rayfl.models.probes import likely_slips
from rayfl.models.size_limit import require_memory_for
from rayfl.models.survey import survey
from rayfl.models.tasks import Classification, Task
from rayfl.models.tasks.positions import NextToken

M = TypeVar("M", bound=Method)
_LOGITS_IN_A_PASS = 2**25


def build_network(
    architecture: Architecture,
    examples: Tensor,
    classes: int,
    seed: int,
    task: Task | None = None,
    images: Images | None = None,
    inputs: Inputs | None = None,
) -> Network:
    """`images` is all the data, for a pretrained backbone to find the range of the pixels in.

    Without `inputs`, the examples stand for all the samples.
    """
    task, inputs = task or Classification(), inputs or Inputs(examples.numpy())
    outputs, name = task.outputs(classes), architecture.name
    notices: list[str] = []
    if images is not None:
        architecture, notices = architecture.for_data(images)
    architecture = architecture.for_inputs(inputs, task.is_per_position)
    shape = inputs.shape_of(inputs.main) if architecture.sequence_kind else inputs.shape
    if architecture.is_built_from_sizes:
        require_memory_for("model", lambda: architecture.build(shape, outputs))
    with seeded_torch(seed, "model"):
        module = architecture.build(shape, outputs).cpu()
        if any(isinstance(layer, RecursiveScriptModule) for layer in module.modules()):
            raise InputError(
                f"model: {name} is or holds a TorchScript module, whose layers rayfl cannot reach. "
                "Build the plain nn.Module, and load the weights into it."
            )
        module, output, found, input_notices = fit_to_inputs(architecture, module, examples, inputs)
    notices += input_notices
    _check_output(name, output, len(examples), task, classes)
    if isinstance(task, NextToken):
        refuse_looking_ahead(name, module, task, examples, inputs)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(f"model: {name} has no parameter to train")
    head = _head(module, architecture.head_name(), found.order)
    pass_size = architecture.pass_size
    if task.is_per_position:
        pass_size = min(pass_size, max(_LOGITS_IN_A_PASS // math.prod(found.output_shape), 2))
    network = Network(module, head, layout_of(module, head, found, {}), found, task, pass_size)
    if isinstance(architecture, UserModel):
        notices += likely_slips(network, examples)
    return replace(network, notices=tuple(notices))


def prepare_method(
    method: M, network: Network, examples: Tensor, classes: int, seed: int
) -> tuple[M, Network, dict[str, str]]:
    """Copies of the method and the network after `method.prepare`, and the new name of each old tensor."""
    if not method.has_hook("prepare"):
        return method, network, {name: name for name in network.layout.roles}
    method, network = method.model_copy(), copy.deepcopy(network)
    network.set_trained(network.layout.parameters())  # an earlier fit may have left some looking frozen
    old = network.tensors()
    unprepared = copy.deepcopy(network.module, {id(tensor): tensor for tensor in old.values()})
    classes = classes if network.task.provides("classes") else 0
    model = Model(network.module, network.head, network.survey.shapes, network.layout, classes)
    model.has_one_logit = classes == 2 and math.prod(network.survey.output_shape) == 1
    with seeded_torch(seed, "prepare", isinstance(method, Algorithm)):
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
    named = chain(model.module.named_parameters(), model.module.named_buffers())
    names = {id(tensor): name for name, tensor in named}
    for group, tensors in groups.items():
        if not all(id(tensor) in names for tensor in tensors):
            raise RunError(f"after {method.title}'s prepare, part of the group {group!r} is not in the model")
    layout = layout_of(model.module, model.head, found, groups)
    prepared = replace(
        network,
        module=model.module,
        head=model.head,
        layout=layout,
        survey=found,
        earlier=(unprepared, *network.earlier),
        is_personalizers=not isinstance(method, Algorithm),
    )
    return method, prepared, {name: names[id(tensor)] for name, tensor in old.items() if id(tensor) in names}


def _check_output(name: str, output: object, samples: int, task: Task, classes: int) -> None:
    has_rows = isinstance(output, Tensor) and output.shape[:1] == (samples,)
    shape = tuple(output.shape) if isinstance(output, Tensor) else ()
    # No task takes a sample's output of no numbers, so that gets each to say what it wants.
    wanted = task.accept_output(shape[1:] if has_rows else (0,), classes)
    if wanted or not has_rows:
        given = f"shape {shape}" if isinstance(output, Tensor) else type(output).__name__
        wanted = (wanted or "a tensor of shape (samples, ...)").replace("(samples,", f"({samples},")
        raise InputError(
            f"model: {name} does not fit the data. For {samples} samples it must return {wanted}, but it "
            f"returned {given}."
        )


def _head(module: nn.Module, named: str | None, called: tuple[str, ...]) -> str:
    if named is None:
        owners = [name for name in called if list(module.get_submodule(name).parameters(recurse=False))]
        return owners[-1] if owners else ""
    choices = [name for name in called if name and list(module.get_submodule(name).parameters())]
    if named not in choices:
        hint = suggest(named, set(choices))
        raise InputError(f"model.head: the model runs no submodule {named!r} with parameters. {hint}")
    return named

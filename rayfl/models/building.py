"""Builds a run's network, and proves on a few real samples that it fits the data."""

import copy
import inspect
import re
import traceback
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
from rayfl.models.network import Network, layout_of
from rayfl.models.own import UserModel
from rayfl.models.pixels import Images
from rayfl.models.probes import likely_slips
from rayfl.models.size_limit import require_memory_for
from rayfl.models.survey import survey
from rayfl.models.tasks import Classification, Task

M = TypeVar("M", bound=Method)
# What a wrong shape or type raises. Any other error is a slip in the model's code, and gets its traceback.
_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


def build_network(
    architecture: Architecture,
    examples: Tensor,
    classes: int,
    seed: int,
    task: Task | None = None,
    images: Images | None = None,
) -> Network:
    """`images` is all the data, for a pretrained backbone to find the range of the pixels in."""
    task = task or Classification()
    outputs = task.outputs(classes)
    shape = tuple(examples.shape[1:])
    name = architecture.name
    notices: list[str] = []
    if images is not None:
        architecture, notices = architecture.for_data(images)
    if architecture.is_built_from_sizes:
        require_memory_for("model", lambda: architecture.build(shape, outputs))
    with seeded_torch(seed, "model"):
        module = architecture.build(shape, outputs).cpu()
        if any(isinstance(layer, RecursiveScriptModule) for layer in module.modules()):
            raise InputError(
                f"model: {name} is or holds a TorchScript module, whose layers rayfl cannot reach. "
                "Build the plain nn.Module, and load the weights into it."
            )
        try:
            output, found = survey(module, examples)  # this also initializes lazy layers
        except _SHAPE_ERRORS as error:
            raise InputError(
                f"model: {name} does not fit the data. On float32 samples of shape {shape} it raised "
                f"{type(error).__name__}{_place(error)}: {error}{_hint(module, error)}"
            ) from error
        except TypeError as error:
            if missing := _further_inputs(module):
                raise InputError(
                    f"model: {name} also takes {', '.join(missing)} in forward, but a model gets one tensor. "
                    "Compute the others from that tensor in forward, as in mask = ids != 0."
                ) from error
            raise

    fitting: list[tuple[int, ...]] = [(len(examples), outputs)]
    if outputs == 1:
        fitting.append((len(examples),))
    if not isinstance(output, Tensor) or output.shape not in fitting:
        given = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        wanted = (
            f"of {classes} classes it must return logits" if outputs == classes else "it must return a tensor"
        )
        raise InputError(
            f"model: {name} does not fit the data. For {len(examples)} samples {wanted} of shape "
            f"{fitting[0]}, but it returned {given}."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(f"model: {name} has no parameter to train")
    head = _head(module, architecture.head_name(), found.order)
    network = Network(module, head, layout_of(module, head, found, {}), found, task, architecture.pass_size)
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


def _place(error: Exception) -> str:
    """The last line of the user's own code that the error passed through, if any."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [
        (f, n) for f, n in frames if f.f_globals.get("__name__", "").split(".")[0] not in ("torch", "rayfl")
    ]
    return f" at {own[-1][0].f_code.co_filename}, line {own[-1][1]}" if own else ""


def _further_inputs(module: nn.Module) -> list[str]:
    """The arguments that `forward` requires after its first."""
    further = list(inspect.signature(module.forward).parameters.values())[1:]
    return [
        p.name for p in further if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def _hint(module: nn.Module, error: Exception) -> str:
    if any("_orig_mod" in layer._modules for layer in module.modules()):
        return "\nThe cause may be torch.compile. Return the module without it."
    # PyTorch words its demand for integers in several ways.
    if re.search(r"Long, Int|must be long|LongTensor|dtype int(32|64)", str(error)):
        return (
            "\nrayfl gives a model all samples as float32. If they are ids, call .long() on them in forward."
        )
    return ""


def _head(module: nn.Module, named: str | None, called: tuple[str, ...]) -> str:
    if named is None:
        owners = [name for name in called if list(module.get_submodule(name).parameters(recurse=False))]
        return owners[-1] if owners else ""
    choices = [name for name in called if name and list(module.get_submodule(name).parameters())]
    if named not in choices:
        hint = suggest(named, set(choices))
        raise InputError(f"model.head: the model runs no submodule {named!r} with parameters. {hint}")
    return named

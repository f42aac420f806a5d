"""What a run really built and imported: all that decides its results, and that no setting shows.

A record has a hash or a sketch of each thing, by topic. Two records conflict only over a thing that both
have, so a folder from before a thing was recorded still resumes.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayfl.config.schema import Experiment
from rayfl.core.options import Component, Options
from rayfl.core.sketches import are_alike, sketch
from rayfl.core.tensors import Role, Tensors
from rayfl.core.user_code import is_reference, sources_of
from rayfl.core.user_modules import Sources, own_functions, with_defining_files
from rayfl.models.foundation.frozen import FrozenWeight
from rayfl.models.input_adapter import unwrapped
from rayfl.models.network import Network
from rayfl.simulation.job import Job
from rayfl.storage.run_state import short_hash
from rayfl.storage.summary import BuildRecord, Mark

# The topics, by what depends on them.
ROUNDS = "rounds"
SCORES = "scores"  # personalization and scoring
NAMES = "names"  # only what the tables show

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def model_marks(experiment: Experiment, network: Network) -> dict[str, Mark]:
    """Of the network as the algorithm has prepared it, before anything else has run it."""
    loads_tensors = is_reference(experiment.model.name) or hasattr(experiment.model, "backbone")
    if not (loads_tensors or any(own_components(experiment.algorithm))):
        return {}  # the settings and the seed decide every tensor
    tensors, roles = _without_backbone(network), network.layout.roles
    frozen = {name: tensor for name, tensor in tensors.items() if roles[name] is Role.FROZEN}
    # Anything else that a layer holds, such as a mean that was read from a file, or a dropout rate. A
    # library's layers are left out, since its next version may hold other things.
    layers = {
        f"{name}:{type(layer).__name__}": {"": 1} | _attributes(layer)
        for name, layer in unwrapped(network.module).named_modules()
        if own_functions(type(layer)) or type(layer).__module__.startswith("torch.nn.")
    }
    version = f"in PyTorch {torch.__version__}"  # whose layers gain attributes too
    return {
        "model: its frozen tensors": sketch(frozen),
        "model: its initial tensors": sketch({n: t for n, t in tensors.items() if n not in frozen}),
        f"model: its layers or their attributes ({version})": sketch(_tensors_in(layers)),
    }


def build_record(experiment: Experiment, job: Job, of_model: dict[str, Mark]) -> BuildRecord:
    federation = job.federation
    record: BuildRecord = {ROUNDS: dict(of_model), SCORES: {}}
    for topic, key, sources in own_sources(experiment, job):
        for name, source in sources.items():
            record[topic][f"{key}: {f'the module {name}' if name else 'its file'}"] = short_hash(source.text)
    if federation.answers is not None or federation.has_pretrained_tokens:
        record[ROUNDS]["model: the tokens that it makes of the data"] = short_hash(federation.x.tobytes())
    for method in own_components((job.algorithm, job.network.task)):
        record[ROUNDS][f"{method.title}: the values that it holds"] = sketch(_held(method))
    for stage in job.personalizations.values():
        if is_reference(stage.method.name):
            held = _held(stage.method)
            if stage.network is not job.network:
                held |= _without_backbone(stage.network)
            settings = stage.method.model_dump_json(exclude={"name", "label"})
            name = stage.method.name.rpartition(":")[2]
            record[SCORES][f"{name} with the settings {short_hash(settings.encode())}"] = sketch(held)
    if len(federation.central):
        record[ROUNDS]["data: its test set"] = federation.central_digest()
    record[NAMES] = {
        "clients": short_hash("\0".join(federation.names.tolist()).encode(errors="surrogatepass")),
        "classes": short_hash(repr(federation.classes).encode()),
    }
    return record


def conflicts(stored: BuildRecord, record: BuildRecord, *topics: str) -> list[str]:
    """The things that differ."""
    return [
        thing
        for topic in topics
        for thing, mark in record.get(topic, {}).items()
        if not _match(stored.get(topic, {}).get(thing, mark), mark)
    ]


def merged(stored: BuildRecord, record: BuildRecord) -> BuildRecord:
    """A folder keeps the scores of a personalizer that is no longer asked for, and so its record too."""
    return {topic: stored.get(topic, {}) | record.get(topic, {}) for topic in stored | record}


def _match(one: Mark, other: Mark) -> bool:
    return are_alike(one, other) if isinstance(one, list) and isinstance(other, list) else one == other


def own_sources(experiment: Experiment, job: Job) -> Iterator[tuple[str, str, Sources]]:
    """For each of the user's components: its topic, its key, and the modules that it uses.

    The data's hash already covers a source, a partition and a shift.
    """
    sections = [
        (ROUNDS, "task", experiment.task),
        (ROUNDS, "model", experiment.model),
        (ROUNDS, "algorithm", experiment.algorithm),
        (ROUNDS, "train.schedule", experiment.train),
        (ROUNDS, "data.augment", experiment.data.augment),
        (ROUNDS, "the round's component", experiment.round_components),
        (SCORES, "personalize", experiment.personalize),
        (SCORES, "eval.diagnostics", experiment.eval),
    ]
    for topic, key, section in sections:
        for component in own_components(section):
            sources = sources_of(component.name, type(component))
            if component is experiment.model:
                sources = with_defining_files(
                    sources, set(map(type, unwrapped(job.network.module).modules()))
                )
            yield topic, f"{key} {component.name.rpartition(':')[2]}", sources


def own_components(node: object) -> Iterator[Component]:
    """Those that the user wrote, anywhere in these settings."""
    if isinstance(node, Component) and is_reference(node.name):
        yield node
    if isinstance(node, Options):
        node = tuple(value for _, value in node)
    if isinstance(node, tuple):
        for item in node:
            yield from own_components(item)


def _without_backbone(network: Network) -> Tensors:
    """A foundation model's backbone has a hash of its own among the identity's inputs."""
    return {name: one for name, one in network.tensors().items() if not isinstance(one, FrozenWeight)}


def _attributes(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in _MODULE_ATTRIBUTES}


def _held(component: Component) -> Tensors:
    """Pydantic keeps a private attribute beside the options, unless the class declares it."""
    undeclared = {name: value for name, value in vars(component).items() if name.startswith("_")}
    return _tensors_in(undeclared | (component.__pydantic_private__ or {}))


def _tensors_in(value: Any, name: str = "", depth: int = 5) -> Tensors:
    """The tensors, arrays and numbers in a value, as tensors by their place in it."""
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, list | tuple):
        if all(isinstance(item, int | float) for item in value):
            value = np.array(value, np.float64)
        else:
            value = dict(enumerate(value))
    if isinstance(value, Mapping) and depth:
        keys = [key for key in value if isinstance(key, str | int)]  # others may be written with an address
        found = (_tensors_in(value[key], f"{name}/{key}", depth - 1) for key in keys)
        return {place: tensor for tensors in found for place, tensor in tensors.items()}
    if isinstance(value, np.ndarray | np.number | int | float) and np.asarray(value).dtype.kind in "biuf":
        return {name: torch.tensor(np.array(value, np.float64))}
    if isinstance(value, Tensor) and not (isinstance(value, FrozenWeight) or value.is_meta):
        return {name: value}
    return {}

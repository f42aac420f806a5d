"""FedPeWS's activation analysis: does a client's data excite its own neurons in the dense model?

A client's own neurons are `own_neurons` in its state, where the algorithm keeps that; otherwise client i
has the i-th of equal runs of each layer. With no specialization, their share of the activation equals
their share of the neurons.

The neurons are those of the model that the rounds train. A personalizer's adapters add none. If an algorithm
adds layers that neurons cannot be followed through, they are those of the model as the experiment names it.
"""

import copy
from contextlib import ExitStack
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from rayfl.core.errors import InputError
from rayfl.evaluation.diagnostics.diagnostic import MetricDiagnostic, Subject
from rayfl.evaluation.records import ScoreColumns
from rayfl.models.network import Network
from rayfl.models.neurons import Neurons, find_neurons

# A network's neurons, and the name of the submodule that reads each layer of them.
_FOUND: WeakKeyDictionary[Network, tuple[Neurons, list[str]]] = WeakKeyDictionary()


class Activations(MetricDiagnostic):
    """The share of each hidden layer's summed activation that falls on the client's own neurons."""

    metrics = ("own_activation", "own_neurons")

    def check(self, network: Network) -> None:
        _neurons(network)

    def measure(self, subject: Subject) -> ScoreColumns:
        neurons, clients = _neurons(subject.network)[0], subject.federation.clients
        own = subject.state.get("own_neurons")
        if own is None or len(own) != sum(neurons.sizes):
            own = neurons.group(subject.index / clients, (subject.index + 1) / clients)
        row: ScoreColumns = {}
        for split in subject.splits:
            parts = zip(self._sums(subject, split), own.cpu().split(neurons.sizes), strict=True)
            shares = [(sums[mine].sum() / sums.sum()).item() for sums, mine in parts]
            row |= {f"{split}/own_activation_{number}": np.array(s) for number, s in enumerate(shares, 1)}
            row[f"{split}/own_activation"] = np.array(np.mean(shares))
            row[f"{split}/own_neurons"] = np.mean(
                [part.double().mean().item() for part in own.cpu().split(neurons.sizes)]
            )
        return row

    def _sums(self, subject: Subject, split: str) -> list[Tensor]:
        """Each neuron's activation where the next layer reads it, summed over the samples."""
        neurons, names = _neurons(subject.network)
        readers = dict(zip(map(subject.network.module.get_submodule, names), neurons.sizes, strict=True))
        sums: dict[nn.Module, Tensor] = {}

        def add(reader: nn.Module, inputs: tuple[Tensor]) -> None:
            x = torch.atleast_2d(inputs[0])  # a single sample may have lost its batch axis
            by_neuron = x.abs().reshape(len(x), readers[reader], -1).sum((0, 2)).cpu()
            sums[reader] = sums.get(reader, 0) + by_neuron

        with ExitStack() as hooks:
            for reader in readers:
                hooks.enter_context(reader.register_forward_pre_hook(add))
            subject.outputs(split)
        return [sums[reader] for reader in readers]


def _neurons(network: Network) -> tuple[Neurons, list[str]]:
    if network not in _FOUND:
        _FOUND[network] = _find(network)
    return _FOUND[network]


def _find(network: Network) -> tuple[Neurons, list[str]]:
    for module in network.earlier if network.is_personalizers else (network.module, *network.earlier):
        spare = copy.deepcopy(module)
        for parameter in spare.parameters():  # a frozen layer has no mask, but it has activations
            parameter.requires_grad_(parameter.is_floating_point())
        try:
            neurons = find_neurons(spare, network.survey.shapes[""])
            return neurons, [_name_in(network, module, layer.readers[0]) for layer in neurons.layers]
        except InputError as error:
            problem = str(error).partition(" To leave ")[0]  # the rest is advice for FedPeWS
    raise InputError(f"the diagnostic activations cannot measure this model: {problem}")


def _name_in(network: Network, module: nn.Module, name: str) -> str:
    """The submodule that takes what `name` took in `module`: one in its place, or else the layer itself."""
    if name in network.survey.order:
        return name
    weight = module.get_parameter(f"{name}.weight")
    for moved, tensor in network.tensors().items():
        if tensor is weight:
            return moved.rpartition(".")[0]
    raise InputError(f"a method has removed its layer {name}")

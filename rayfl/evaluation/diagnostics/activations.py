"""FedPeWS's activation analysis: does a client's data excite its own neurons in the dense model?

A client's own neurons are `own_neurons` in its state, where the algorithm keeps that; otherwise client i
has the i-th of equal runs of each layer. With no specialization, their share of the activation equals
their share of the neurons.
"""

from contextlib import ExitStack
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from rayfl.evaluation.diagnostics.diagnostic import MetricDiagnostic, Subject
from rayfl.evaluation.records import ScoreColumns
from rayfl.models.network import Network
from rayfl.models.neurons import Neurons, find_neurons

_FOUND: WeakKeyDictionary[Network, Neurons] = WeakKeyDictionary()


class Activations(MetricDiagnostic):
    """The share of each hidden layer's summed activation that falls on the client's own neurons."""

    metrics = ("own_activation", "own_neurons")

    def check(self, network: Network) -> None:
        _neurons(network)

    def measure(self, subject: Subject) -> ScoreColumns:
        neurons, clients = _neurons(subject.network), subject.federation.clients
        own = subject.state.get("own_neurons")
        if own is None or len(own) != sum(neurons.sizes):
            own = neurons.group(subject.index / clients, (subject.index + 1) / clients)
        row: ScoreColumns = {}
        for split in subject.splits:
            parts = zip(self._sums(subject, split, neurons), own.cpu().split(neurons.sizes), strict=True)
            shares = [(sums[mine].sum() / sums.sum()).item() for sums, mine in parts]
            row |= {f"{split}/own_activation_{number}": np.array(s) for number, s in enumerate(shares, 1)}
            row[f"{split}/own_activation"] = np.array(np.mean(shares))
            row[f"{split}/own_neurons"] = np.mean(
                [part.double().mean().item() for part in own.cpu().split(neurons.sizes)]
            )
        return row

    def _sums(self, subject: Subject, split: str, neurons: Neurons) -> list[Tensor]:
        """Each neuron's activation where the next layer reads it, summed over the samples."""
        readers = {
            subject.network.module.get_submodule(layer.readers[0]): layer.size for layer in neurons.layers
        }
        sums: dict[nn.Module, Tensor] = {}

        def add(reader: nn.Module, inputs: tuple[Tensor]) -> None:
            by_neuron = inputs[0].abs().reshape(len(inputs[0]), readers[reader], -1).sum((0, 2)).cpu()
            sums[reader] = sums.get(reader, 0) + by_neuron

        with ExitStack() as hooks:
            for reader in readers:
                hooks.enter_context(reader.register_forward_pre_hook(add))
            subject.outputs(split)
        return [sums[reader] for reader in readers]


def _neurons(network: Network) -> Neurons:
    if network not in _FOUND:
        _FOUND[network] = find_neurons(network.module, network.survey.shapes[""])
    return _FOUND[network]

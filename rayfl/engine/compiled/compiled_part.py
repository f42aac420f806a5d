"""Finds the part of a model that has kernels: all of it, or all but a last submodule that holds the head."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from torch import nn

from rayfl.core.model import Shape
from rayfl.core.tensors import Layout
from rayfl.engine.compiled.graph import graph_of
from rayfl.engine.tracing import UnsupportedModelError
from rayfl.models.network import EVALUATION, TRAINING, Network


class CompiledPart:
    def __init__(self, network: Network, shape: Shape, tail: Network | None = None) -> None:
        """PyTorch runs the `tail`, on what `network` gives. Raises `UnsupportedModelError`."""
        self.network, self.tail = network, tail
        self.graph = cache(partial(graph_of, network, shape=shape))
        for mode in (TRAINING, EVALUATION):
            self.graph(mode)


def compiled_part(network: Network, shape: Shape) -> CompiledPart:
    """For samples of `shape`. Raises `UnsupportedModelError`, with what is wrong with the whole model."""
    try:
        return CompiledPart(network, shape)
    except UnsupportedModelError:
        for name in network.survey.tails:
            if tail := network.tail(name):
                with suppress(UnsupportedModelError):
                    part = CompiledPart(_without(network, name, tail), shape, tail)
                    if part.graph(EVALUATION).whole.parameters:
                        return part
        raise


def _without(network: Network, name: str, tail: Network) -> Network:
    """A network with the same tensors, which ends where the submodule `name` begins."""
    module = copy.deepcopy(network, {id(tensor): tensor for tensor in network.tensors().values()}).module
    module.set_submodule(name, nn.Identity())
    roles = {tensor: role for tensor, role in network.layout.roles.items() if tensor not in tail.layout.roles}
    shape = network.survey.shapes[name]
    survey = replace(network.survey, output_shape=shape, smallest_batch=1)
    return replace(network, module=module, head=name, layout=Layout(roles, {}), survey=survey)

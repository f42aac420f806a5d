"""A network's hidden neurons, and the weights that begin or end at each. A channel counts as one neuron."""

import copy
import math
import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn import functional

from rayfl.core.errors import InputError, suggest
from rayfl.core.model import Shape
from rayfl.core.tensors import Tensors, is_within

_NORMS = {nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm}
_WITHIN_CHANNELS = {
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Identity),
    *(nn.Dropout, nn.Dropout2d, functional.dropout),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    *(functional.relu, functional.leaky_relu, functional.gelu, functional.silu, functional.elu),
    *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d),
    *(torch.relu, torch.tanh, torch.sigmoid, torch.max_pool2d, "relu", "tanh", "sigmoid", "contiguous"),
}
_FLATTENS = {nn.Flatten, torch.flatten, "flatten", "view", "reshape", torch.squeeze, "squeeze"}
_SUMS = {operator.add, torch.add, "add"}


@dataclass(eq=False)
class NeuronLayer:
    size: int  # under GroupNorm, a whole group counts as one neuron
    writers: list[str]  # layers with a row for each neuron: those that compute them, and their norms
    readers: list[str] = field(default_factory=list)  # layers with columns for each neuron
    is_stream: bool = False  # whether a residual addition joins it
    is_dense: bool = False
    problem: str | None = None


@dataclass(frozen=True)
class Neurons:
    """A model's maskable neurons. A vector with an entry for each holds the layers one after another."""

    layers: list[NeuronLayer]
    shapes: dict[str, Shape]  # of the tensors that have a row or a column for some neuron
    is_plain: bool  # no normalization and no residual connection

    @property
    def sizes(self) -> list[int]:
        return [layer.size for layer in self.layers]

    def masks(self, z: Tensor, rows: bool = True) -> Tensors:
        """For each tensor, the product of `z` at the two ends of every entry, in a shape that broadcasts.

        Without `rows`, only the columns are masked, which equals multiplying each activation by its z.
        """
        masks: Tensors = {}
        parts = z.split_with_sizes(self.sizes)
        for layer, name, axis, repeats, shape in self._uses:
            if rows or axis:
                spread = parts[layer] if repeats == 1 else parts[layer].repeat_interleave(repeats)
                spread = spread.view(shape)  # even a bias's, since the gradient's rounding follows the graph
                masks[name] = masks[name] * spread if name in masks else spread
        return masks

    @cached_property
    def _uses(self) -> list[tuple[int, str, int, int, Shape]]:
        """Each is a layer, a tensor, its axis, how many entries a neuron has there, and a view's shape."""
        uses = []
        for place, layer in enumerate(self.layers):
            ends = [(f"{reader}.weight", 1) for reader in layer.readers]
            ends += [(name, 0) for name in self.shapes if name.rpartition(".")[0] in layer.writers]
            for name, axis in ends:
                shape = self.shapes[name]
                uses.append(
                    (place, name, axis, shape[axis] // layer.size, (-1, *[1] * (len(shape) - axis - 1)))
                )
        return uses

    def group(self, start: float, end: float) -> Tensor:
        """Whether each neuron lies between these shares of its layer."""
        bounds = [
            (size, math.floor(start * size + 1e-9), math.floor(end * size + 1e-9)) for size in self.sizes
        ]
        return torch.cat(
            [(torch.arange(size) >= low) & (torch.arange(size) < high) for size, low, high in bounds]
        )


def find_neurons(
    module: nn.Module, shape: Shape, dense: Collection[str] = (), streams: bool = False
) -> Neurons:
    """The neurons that can be masked. Those of `dense` layers cannot, nor residual ones without `streams`."""
    names = [name for name, _ in module.named_modules() if name]
    for name in dense:
        if name not in names:
            raise InputError(f"algorithm.dense: the model has no submodule {name!r}. {suggest(name, names)}")
    try:
        traced = fx.symbolic_trace(copy.deepcopy(module).cpu().eval())
        ShapeProp(traced).propagate(torch.zeros(2, *shape))
    except Exception as error:
        raise InputError(
            f"the model's neurons cannot be found, as its forward pass cannot be traced: {error}"
        ) from error

    walk = _Walk(traced, dense)
    for node in traced.graph.nodes:
        walk.visit(node)
    found = list(dict.fromkeys(walk.layer_of.values()))
    layers = [
        layer for layer in found if layer.readers and not layer.is_dense and (streams or not layer.is_stream)
    ]
    for layer in layers:
        if layer.problem:
            raise InputError(
                f"the neurons of layer {layer.writers[0]} have no mask rule, since {layer.problem}. "
                f"To leave them unmasked, set algorithm.dense: [{layer.writers[0]}]"
            )
    if not layers:
        raise InputError("the model has no hidden neurons to mask")
    owners = {name for layer in layers for name in (*layer.writers, *layer.readers)}
    shapes = {
        n: tuple(t.shape)
        for n, t in module.state_dict().items()
        if n.rpartition(".")[0] in owners and t.dim()
    }
    is_plain = all(len(layer.writers) == 1 and not layer.is_stream for layer in found)
    return Neurons(layers, shapes, is_plain)


class _Walk:
    """Follows each layer's output through a traced model, to the layers that read it."""

    def __init__(self, root: fx.GraphModule, dense: Collection[str]) -> None:
        self._root = root
        self._dense = dense
        self._seen: set[int] = set()
        self.layer_of: dict[fx.Node, NeuronLayer] = {}

    def visit(self, node: fx.Node) -> None:
        sources = [self.layer_of[source] for source in node.all_input_nodes if source in self.layer_of]
        module = self._root.get_submodule(str(node.target)) if node.op == "call_module" else None
        kind = node.target if module is None else type(module)
        if node.op == "output":
            for source in sources:
                source.is_dense = True
        elif module is not None and module.state_dict():
            self._layer(node, module, sources)
        elif sources and "tensor_meta" in node.meta:
            self.layer_of[node] = sources[0]
            shapes = [_shape(source) for source in node.all_input_nodes if "tensor_meta" in source.meta]
            is_flattening = kind in _FLATTENS and _shape(node) == (2, math.prod(shapes[0][1:]))
            if kind in _SUMS and shapes == [_shape(node)] * 2:
                self._join(sources)
            elif kind not in _WITHIN_CHANNELS and not is_flattening:
                for source in sources:
                    source.problem = f"they pass through {getattr(kind, '__name__', kind)}"

    def _layer(self, node: fx.Node, module: Any, sources: list[NeuronLayer]) -> None:
        name = str(node.target)
        kind = type(module)
        is_dense = any(is_within(name, dense) for dense in self._dense)
        computes = (kind is nn.Linear and len(_shape(node)) == 2) or (
            kind is nn.Conv2d and module.groups == 1
        )
        tensors = {id(tensor) for tensor in module.parameters()}
        has_rule = (computes or kind in _NORMS) and tensors.isdisjoint(self._seen)
        has_rule &= all(parameter.requires_grad for parameter in module.parameters())
        self._seen |= tensors
        if not (has_rule or is_dense):
            raise InputError(
                f"layer {name} ({kind.__name__}) has no mask rule. Rules cover Linear on vectors, ungrouped "
                "Conv2d, BatchNorm and GroupNorm, where they are trainable and used once. To leave it "
                f"unmasked, set algorithm.dense: [{name}]"
            )
        for source in sources:
            source.is_dense |= not has_rule or (is_dense and not computes)
            (source.readers if computes else source.writers).append(name)
            if kind is nn.GroupNorm:
                source.size = math.gcd(source.size, module.num_groups)
            if not computes:
                self.layer_of[node] = source
        if computes:
            self.layer_of[node] = NeuronLayer(len(module.weight), [name], is_dense=is_dense)

    def _join(self, operands: list[NeuronLayer]) -> None:
        """The two operands of an addition must have one mask."""
        first, second = operands[0], operands[-1]
        first.is_stream = True
        first.is_dense = len(operands) == 1 or first.is_dense or second.is_dense
        if second is not first:
            first.size = math.gcd(first.size, second.size)
            first.problem = first.problem or second.problem
            first.writers += second.writers
            first.readers += second.readers
            self.layer_of = {
                node: first if layer is second else layer for node, layer in self.layer_of.items()
            }


def _shape(node: fx.Node) -> Shape:
    return tuple(getattr(node.meta["tensor_meta"], "shape", ()))

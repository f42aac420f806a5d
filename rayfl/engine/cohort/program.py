"""Traces a model into a list of cohort rules."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from rayfl.core.client import Output
from rayfl.core.model import Shape
from rayfl.core.tensors import Tensors
from rayfl.engine.cohort.early_pooling import pool_early
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.rules import Rule, rule_for
from rayfl.engine.precision import Precision, autocast, widened
from rayfl.engine.tracing import kind_of, trace
from rayfl.models.network import Mode, Network


class Program:
    """A model's forward pass, in one mode, for any number of clients."""

    def __init__(self, network: Network, mode: Mode, precision: Precision = "float32") -> None:
        root, graph, features = trace(network, mode)
        own_rules = pool_early(graph, root, keep=features)
        nodes = list(graph.nodes)
        self._input = nodes[0]
        self._logits = nodes[-1].args[0]
        self._features = features or self._input

        self._aliases = network.aliases()
        self._steps = [(node, own_rules.get(node) or self._rule(node, root)) for node in nodes[1:-1]]
        self._precision = precision
        self._survey, self._head = network.survey, network.head
        # Whether a sample's output can depend on chance or on its batch, even in evaluation mode.
        self.varies_with_batches = any(map(_draws, nodes)) or any(map(_varies_with_batches, root.modules()))
        # The weights that a `SelfTrainingLinear` may train. Its steps are in float32, so none under bfloat16.
        self.linear_weights = (
            frozenset() if precision == "bfloat16" else self._used_once_by_linear(nodes, root)
        )

    def __call__(self, run: Pass, x: Tensor) -> Output:
        if x.shape[1] > 1:
            return self._run(run, x)
        # As in `Network.forward`.
        survey, copies = self._survey, self._survey.smallest_batch
        logits, features = self._run(run, torch.cat([x, x], 1) if copies > 1 else x)
        if self._head in survey.shapes:
            features = _first_rows(features, copies, survey.shapes[self._head])
        return Output(_first_rows(logits, copies, survey.output_shape), features)

    def _run(self, run: Pass, x: Tensor) -> Output:
        run.weights = {name: run.weights[first] for name, first in self._aliases.items()}
        values: dict[Any, Any] = {self._input: x}
        with autocast(self._precision, x.device):
            for node, rule in self._steps:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = rule(run, *args, **kwargs)
        return Output(widened(values[self._logits]), widened(values[self._features]))

    def _rule(self, node: fx.Node, root: nn.Module) -> Rule:
        if node.op == "placeholder":  # a further argument of `forward`, which keeps its default
            return lambda run, default: default
        if node.op != "get_attr":
            return rule_for(node, root)
        name = str(node.target)
        if name in self._aliases:
            return lambda run: run.weights[name]
        owner, _, attribute = name.rpartition(".")
        constant = getattr(root.get_submodule(owner), attribute)
        placed = cache(constant.to)
        return lambda run: placed(run.device).expand(len(run.sizes), *constant.shape)

    def _used_once_by_linear(self, nodes: list[fx.Node], root: nn.Module) -> frozenset[str]:
        """The weights that the forward pass reads just once, in a Linear layer."""
        uses = [str(node.target) for node in nodes if node.op == "get_attr"]
        for name in (str(node.target) for node in nodes if node.op == "call_module"):
            uses += dict(root.get_submodule(name).named_parameters(name, remove_duplicate=False))
        tensors = [self._aliases.get(name) for name in uses]
        linear = (f"{node.target}.weight" for node in nodes if kind_of(node, root) is nn.Linear)
        return frozenset(name for name in linear if tensors.count(name) == 1 and self._aliases[name] == name)


def _first_rows(stack: Tensor, copies: int, shape: Shape) -> Tensor:
    """Of a pass on one sample, whose batch axis the model may have squeezed away.

    `shape` is that of another sample, which may have had another length.
    """
    if stack.dim() != 2 + len(shape) or stack.shape[1] != copies:
        stack = stack.reshape(len(stack), copies, *([-1, *shape[1:]] if shape else []))
    return stack[:, :1]


def _draws(node: fx.Node) -> bool:
    """Whether it is a function with its dropout switched on."""
    if node.target is functional.scaled_dot_product_attention:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return bool(node.kwargs.get("training"))


def _varies_with_batches(layer: nn.Module) -> bool:
    """A model may keep a layer in training mode for good."""
    if isinstance(layer, _BatchNorm):
        return layer.training or not layer.track_running_stats
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.training and layer.dropout > 0
    return isinstance(layer, nn.Dropout | nn.Dropout1d | nn.Dropout2d) and layer.training


def stacked(tensors: Tensors, clients: int) -> Tensors:
    """The same tensors for every client, without copies."""
    return {name: tensor.detach().expand(clients, *tensor.shape) for name, tensor in tensors.items()}


def stack_of(tensors: Sequence[Tensor]) -> Tensor:
    """For reading only. If all are the same tensor, it is not copied."""
    return (
        tensors[0].expand(len(tensors), *tensors[0].shape)
        if are_same(tensors)
        else torch.stack(list(tensors))
    )


def are_same(tensors: Sequence[Tensor]) -> bool:
    return all(tensor is tensors[0] for tensor in tensors)

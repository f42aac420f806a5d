"""A traced model, in one mode, as a graph of layers that have kernels."""

import inspect
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn

from rayfl.core.model import Shape
from rayfl.engine.compiled.convolution import Convolution
from rayfl.engine.compiled.layers import Activate, BatchNorm, Dropout, Pool
from rayfl.engine.compiled.linear import Linear
from rayfl.engine.compiled.passes import Node
from rayfl.engine.compiled.rules import RESHAPES, RULES, laid_out, reshaped
from rayfl.engine.tracing import Trace, UnsupportedModelError, kind_of, trace
from rayfl.models.network import Mode, Network

# The model's arithmetic on shapes is done for two batch sizes, which shows what depends on the batch size.
_BATCHES = (5, 7)
_READS_A_SHAPE = ("size", "dim", "numel")


@dataclass(frozen=True, eq=False)
class Stage:
    """The nodes from one value to a later one, in order. Both have a row for each sample."""

    nodes: Sequence[Node]

    @property
    def first(self) -> Node:
        return self.nodes[0]

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    def is_frozen_in(self, trained: tuple[str, ...]) -> bool:
        """Whether it gives a sample the same result throughout a fit of these parameters."""
        return self.is_fixed and set(self.parameters).isdisjoint(trained)

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for node in self.nodes[1:] if node.layer for name in node.layer.tensors)

    @cached_property
    def norms(self) -> list[BatchNorm]:
        return [node.layer for node in self.nodes[1:] if isinstance(node.layer, BatchNorm)]

    @cached_property
    def statistics(self) -> tuple[str, ...]:
        return tuple(name for norm in self.norms for name in (norm.running_mean, norm.running_var) if name)

    @cached_property
    def counters(self) -> tuple[str, ...]:
        """Those that a pass raises."""
        return tuple(norm.counter for norm in self.norms if norm.counter)

    @cached_property
    def updated(self) -> tuple[str, ...]:
        """The buffers that a pass writes to."""
        norms = [norm for norm in self.norms if norm.uses_batch]
        return tuple(
            filter(None, (n for one in norms for n in (one.running_mean, one.running_var, one.counter)))
        )

    @cached_property
    def dropouts(self) -> dict[int, "Stage"]:
        """Each as a stage of its own, by its number."""
        stages = {}
        for node in self.nodes[1:]:
            if isinstance(node.layer, Dropout):
                first = Node(None, (), node.shape, is_image=False)
                last = laid_out(replace(node, inputs=(laid_out(first, node.is_image),)), is_image=False)
                stages[node.layer.number] = Stage(_ancestors(last, first))
        return stages

    @cached_property
    def is_fixed(self) -> bool:
        """Whether a sample's result depends on nothing but the sample and the weights."""
        return not self.dropouts and not any(norm.uses_batch for norm in self.norms)

    @cached_property
    def work(self) -> int:
        """About how many multiplications one sample's forward pass takes."""
        work = 0
        for node in self.nodes[1:]:
            terms = node.inputs[0].shape[0] if isinstance(node.layer, Linear | Convolution) else 1
            work += (
                math.prod(node.shape)
                * terms
                * (node.layer.taps if isinstance(node.layer, Convolution) else 1)
            )
        return work


@dataclass(frozen=True, eq=False)
class Graph:
    whole: Stage
    features: Node  # the head's input
    # The stages before and after it. None if something passes from one to the other beside the features.
    parts: tuple[Stage, Stage] | None


def graph_of(network: Network, mode: Mode, shape: Shape) -> Graph:
    """For samples of `shape`. Raises `UnsupportedModelError`."""
    traced = trace(network, mode)
    reader = _Reader(traced, network.aliases(), shape)
    first, logits, features = reader.input, reader.logits, reader.features
    nodes = _ancestors(logits, first)
    used = Counter(name for node in nodes if node.layer for name in node.layer.tensors)
    if max(used.values(), default=0) > 1:
        raise UnsupportedModelError(f"it uses {used.most_common(1)[0][0]} more than once")
    norms = [node.layer.running_mean for node in nodes if isinstance(node.layer, BatchNorm)]
    if features not in nodes or Counter(filter(None, norms)) != Counter(set(reader.running_means)):
        raise UnsupportedModelError("it leaves a layer's output unused, or runs a BatchNorm twice")

    renewed = _optimized(nodes, features)
    logits, features = renewed[logits], renewed[features]
    head = _ancestors(logits, features)
    parts = Stage(_ancestors(features, first)), Stage(head)
    is_cut = all(node.layer for node in head[1:])
    return Graph(Stage(_ancestors(logits, first)), features, parts if is_cut else None)


def _ancestors(last: Node, first: Node) -> list[Node]:
    """What `last` is computed from, as far back as `first`. Each comes after its inputs."""
    found, waiting = {first: None}, [last]
    while waiting:
        if missing := [node for node in waiting[-1].inputs if node not in found and waiting[-1] not in found]:
            waiting.append(missing[0])
        else:
            found[waiting.pop()] = None
    return list(found)


def _optimized(nodes: list[Node], features: Node) -> dict[Node, Node]:
    """Each node's new form. Max-pooling moves ahead of a ReLU.

    max(relu(x)) = relu(max(x)), and the second has fewer values to rectify.
    """
    readers = Counter([features, *(source for node in nodes for source in node.inputs)])
    renewed = {nodes[0]: nodes[0]}
    for node in nodes[1:]:
        layer, inputs = node.layer, tuple(renewed[source] for source in node.inputs)
        is_maximum = isinstance(layer, Pool) and layer.shares is None
        if is_maximum and inputs[0].layer == Activate("relu") and readers[node.inputs[0]] == 1:
            layer, inputs = inputs[0].layer, (replace(node, inputs=inputs[0].inputs),)
        renewed[node] = replace(node, layer=layer, inputs=inputs)
    return renewed


class _Reader:
    """Applies the rules to a trace, node by node."""

    def __init__(self, traced: Trace, aliases: dict[str, str], shape: Shape) -> None:
        self._root, self._aliases = traced.root, aliases
        self._nodes: dict[fx.Node, Node] = {}
        # For each batch size, what each traced node gives. A tensor has the right shape and no values.
        self._trials = [fx.Interpreter(traced.root, graph=traced.graph) for _ in _BATCHES]
        self._dropouts = count()
        self.running_means: list[str] = []
        self.input = Node(None, (), shape, is_image=False)

        first, *others, last = traced.graph.nodes
        self._note(first, self.input)
        for step in others:
            try:
                node = self._read(step)
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"{self._described(step)} {error}") from None
            if node:
                self._note(step, laid_out(node, is_image=False) if step is traced.features else node)
        self.logits = laid_out(self._nodes[last.args[0]], is_image=False)
        self.features = self._nodes[traced.features or first]

    def _note(self, step: fx.Node, node: Node) -> None:
        self._nodes[step] = node
        for trial, batch in zip(self._trials, _BATCHES, strict=True):
            trial.env[step] = torch.empty(batch, *node.shape)

    def _read(self, step: fx.Node) -> Node | None:
        """None for a step that gives no tensor."""
        kind = kind_of(step, self._root)
        tensors = [self._nodes[source] for source in step.all_input_nodes if source in self._nodes]
        if step.op == "get_attr":
            raise UnsupportedModelError("is used outside a layer")
        if not tensors or kind in _READS_A_SHAPE or (kind is getattr and step.args[1] == "shape"):
            for trial, value in zip(self._trials, self._results(step), strict=True):
                if isinstance(value, Tensor):
                    raise UnsupportedModelError("makes a new tensor")
                trial.env[step] = value
            return None
        if kind in RESHAPES:
            results = list(self._results(step))
            shape = tuple(results[0].shape[1:])
            if [(one.shape, one.dtype) for one in results] != [
                ((n, *shape), torch.float32) for n in _BATCHES
            ]:
                raise UnsupportedModelError("does not keep the samples apart")
            return reshaped(tensors[0], shape)
        if kind not in RULES:
            raise UnsupportedModelError("has no kernel")
        node = self._apply_rule(step, RULES[kind])
        if isinstance(node.layer, Dropout) and node is not tensors[0]:
            return replace(node, layer=replace(node.layer, number=next(self._dropouts)))
        return node

    def _results(self, step: fx.Node) -> Iterator[Any]:
        for trial in self._trials:
            yield step.args[0] if step.op == "placeholder" else trial.run_node(step)

    def _apply_rule(self, step: fx.Node, rule: Any) -> Node:
        args, kwargs = fx.map_arg((step.args, step.kwargs), self._argument)
        signature = inspect.signature(rule)
        if step.op == "call_module":
            layer = self._root.get_submodule(str(step.target))
            names = [name for name in list(signature.parameters)[1:] if hasattr(layer, name)]
            kwargs = {name: self._attribute(str(step.target), name) for name in names}
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            raise UnsupportedModelError("has arguments that its kernel does not take") from None
        return rule(*args, **kwargs)

    def _argument(self, source: fx.Node) -> Any:
        if source in self._nodes:
            return self._nodes[source]
        first, second = (trial.env[source] for trial in self._trials)
        if first != second:
            raise UnsupportedModelError("depends on the batch size")
        return first

    def _attribute(self, layer: str, name: str) -> Any:
        """A tensor is given by its name."""
        value = getattr(self._root.get_submodule(layer), name)
        if not isinstance(value, Tensor):
            return value
        path = f"{layer}.{name}"
        is_plain = type(value) in (Tensor, nn.Parameter) and value.is_contiguous()
        if (
            path not in self._aliases
            or not is_plain
            or (value.is_floating_point() and value.dtype != torch.float32)
        ):
            raise UnsupportedModelError(f"has a {name} that is not a plain float32 tensor")
        if name == "running_mean":
            self.running_means.append(self._aliases[path])
        return self._aliases[path]

    def _described(self, step: fx.Node) -> str:
        kind = kind_of(step, self._root)
        if step.op == "call_module":
            return f"layer {step.target} ({kind.__name__})"
        return (
            f"the tensor {kind}"
            if step.op == "get_attr"
            else f"the operation {getattr(kind, '__name__', kind)}"
        )

"""Traces a model's forward pass, for the engines that run it by rules of their own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from rayfl.engine.transformer_layers import TRACEABLE_FORWARDS
from rayfl.models.adapters import MatrixLora
from rayfl.models.network import Mode, Network


class UnsupportedModelError(Exception):
    """An engine cannot run a model. The message says why."""


class Trace(NamedTuple):
    root: nn.Module  # a copy of the model that shares its tensors, and stays in the mode that was traced
    graph: fx.Graph  # in which nothing is done in place
    features: fx.Node | None  # the head's input; None if the whole model is the head


class ModelTracer(fx.Tracer):
    """It also goes into torch's transformer encoder, down to the attention layers."""

    proxy_buffer_attributes = True  # or their values at the time of tracing would be baked in

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if type(m) is MatrixLora:  # it swaps its layer's weights, which a trace would not see
            return True
        return type(m) not in TRACEABLE_FORWARDS and super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if type(m) in TRACEABLE_FORWARDS:
            forward = partial(TRACEABLE_FORWARDS[type(m)], m)
        return super().call_module(m, forward, args, kwargs)


class _Tracer(ModelTracer):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self._head = head
        self.features: fx.Node | None = None

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if m is self._head:
            self.features = args[0].node
        return super().call_module(m, forward, args, kwargs)


def trace(network: Network, mode: Mode) -> Trace:
    network = copy.deepcopy(network, {id(tensor): tensor for tensor in network.tensors().values()})
    network.set_mode(mode)
    root = network.module
    for layer in root.modules():
        if hasattr(layer, "inplace"):
            vars(layer)["inplace"] = False
    tracer = _Tracer(root.get_submodule(network.head))
    try:
        with torch.enable_grad():  # the same trace, whichever pass asks for it first
            graph = tracer.trace(root)
    except Exception as error:
        raise UnsupportedModelError(f"its forward pass cannot be traced ({error})") from error
    for node in graph.nodes:
        if node.kwargs.get("inplace"):
            node.update_kwarg("inplace", False)
    return Trace(root, graph, tracer.features)


def kind_of(node: fx.Node, root: nn.Module) -> Any:
    """A node's layer class, function or method name."""
    return type(root.get_submodule(str(node.target))) if node.op == "call_module" else node.target

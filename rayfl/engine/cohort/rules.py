"""Chooses, for each node of a traced model, the function that runs it for a cohort.

Layers with tensors of their own need a rule in layers.py. Any other operation that has no quicker
rule here goes through `torch.vmap`.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from rayfl.engine.cohort import layers
from rayfl.engine.cohort.gradient_layout import with_gradient_in_same_layout
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.tracing import UnsupportedModelError, kind_of

# Takes the pass and then the node's arguments.
Rule = Callable[..., Any]


_LAYERS: dict[type[nn.Module], Rule] = {
    nn.Linear: layers.linear,
    nn.Conv2d: layers.conv2d,
    nn.BatchNorm1d: layers.batch_norm,
    nn.BatchNorm2d: layers.batch_norm,
    nn.GroupNorm: layers.group_norm,
    nn.LayerNorm: layers.layer_norm,
}
_POOLS = {
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d, torch.max_pool2d),
}
# For each kind of dropout, whether it drops whole channels.
_DROPOUTS = {nn.Dropout: False, functional.dropout: False, nn.Dropout2d: True, functional.dropout2d: True}
_ELEMENTWISE = {
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Identity),
    *(functional.relu, functional.leaky_relu, functional.gelu, functional.silu, functional.elu),
    *(torch.relu, torch.tanh, torch.sigmoid, "relu", "tanh", "sigmoid"),
}
_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv}


def rule_for(node: fx.Node, root: nn.Module) -> Rule:
    kind = kind_of(node, root)
    function: Callable[..., Any]
    if node.op == "call_module":
        layer: Any = root.get_submodule(str(node.target))
        function = layer
        if kind in _LAYERS or layer.state_dict():
            return _layer_rule(layer, str(node.target))
        if kind in _DROPOUTS:
            return partial(layers.dropout, p=layer.p, training=layer.training, whole_channels=_DROPOUTS[kind])
        if kind is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            return lambda run, x: x.flatten(2)
    elif kind in _DROPOUTS:
        return lambda run, x, p=0.5, training=True, inplace=False: layers.dropout(
            run, x, p, training, _DROPOUTS[kind]
        )
    elif kind == "size":
        return lambda run, x, dim=None: x.shape[1:] if dim is None else x.shape[1:][dim]
    elif kind is getattr and node.args[1] in ("shape", "dtype", "device"):
        return lambda run, x, name: x.shape[1:] if name == "shape" else getattr(x, name)
    elif kind == "dim":
        return lambda run, x: x.dim() - 1
    elif isinstance(kind, str):
        if kind.endswith("_"):
            raise UnsupportedModelError(f"the model changes a tensor in place, with {kind}")
        # A cohort's strides are not the ones that the model's author had in mind for `view`.
        function = partial(_call_method, "reshape" if kind == "view" else kind)
    elif kind.__name__.endswith("_") and kind not in (operator.and_, operator.or_):
        raise UnsupportedModelError(f"the model changes a tensor in place, with {kind.__name__}")
    else:
        function = kind

    if kind in _ELEMENTWISE:
        return lambda run, *args, **kwargs: with_gradient_in_same_layout(function(*args, **kwargs))
    if kind in _POOLS:
        return lambda run, *args, **kwargs: layers.pool(function, *args, **kwargs)
    return partial(_arithmetic if kind in _ARITHMETIC else _mapped, function)


def _layer_rule(layer: nn.Module, name: str) -> Rule:
    described = f"{name} ({type(layer).__name__})"
    if type(layer) not in _LAYERS:
        raise UnsupportedModelError(f"layer {described} has no cohort rule")
    if getattr(layer, "padding_mode", "zeros") != "zeros":
        raise UnsupportedModelError(f"layer {described} pads with {layer.padding_mode}")
    if getattr(layer, "momentum", 0) is None:
        raise UnsupportedModelError(f"layer {described} keeps a cumulative average")
    rule = _LAYERS[type(layer)]
    return lambda run, x: rule(run, layer, name + ".", x)


def _call_method(name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(target, name)(*args, **kwargs)


def _arithmetic(function: Callable[..., Any], run: Pass, *operands: Any) -> Any:
    ranks = {operand.dim() for operand in operands if isinstance(operand, Tensor)}
    return function(*operands) if len(ranks) < 2 else _mapped(function, run, *operands)


def _mapped(function: Callable[..., Any], run: Pass, *args: Any, **kwargs: Any) -> Any:
    """Runs a function that was written for one client on the whole cohort, through `torch.vmap`."""
    stacked: list[Tensor] = []
    fx.node.map_aggregate(
        (args, kwargs), lambda value: stacked.append(value) if isinstance(value, Tensor) else None
    )
    if not stacked:  # arithmetic on shapes, or a new constant
        result = function(*args, **kwargs)
        return result.expand(len(run.sizes), *result.shape) if isinstance(result, Tensor) else result
    if function is operator.getitem and not isinstance(args[0], Tensor):  # one of several results
        return function(*args)

    def for_one_client(*tensors: Tensor) -> Any:
        own = iter(tensors)
        placed: Any = fx.node.map_aggregate(
            (args, kwargs), lambda value: next(own) if isinstance(value, Tensor) else value
        )
        return function(*placed[0], **placed[1])

    return torch.vmap(for_one_client)(*stacked)

"""Chooses, for each node of a traced model, the function that runs it for a cohort.

Layers with tensors of their own need a rule in layers.py, recurrent.py or attention.py. Any other operation
that has no quicker rule here goes through `torch.vmap`.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from rayfl.engine.cohort import layers
from rayfl.engine.cohort.attention import dot_product_attention, multihead_attention
from rayfl.engine.cohort.gradient_layout import with_gradient_in_same_layout
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.matrix_lora import matrix_lora
from rayfl.engine.cohort.recurrent import recurrent
from rayfl.engine.tracing import UnsupportedModelError, kind_of
from rayfl.models.adapters import MatrixLora
from rayfl.models.row_wise import is_row_wise

# Takes the pass and then the node's arguments.
Rule = Callable[..., Any]


_LAYERS: dict[type[nn.Module], Rule] = {
    nn.Linear: layers.linear,
    nn.Embedding: layers.embedding,
    nn.Conv1d: layers.conv1d,
    nn.Conv2d: layers.conv2d,
    nn.BatchNorm1d: layers.batch_norm,
    nn.BatchNorm2d: layers.batch_norm,
    nn.GroupNorm: layers.group_norm,
    nn.LayerNorm: layers.layer_norm,
    nn.LSTM: recurrent,
    nn.GRU: recurrent,
    nn.MultiheadAttention: multihead_attention,
}
# The layers' options that have no rule: each one's usual value, and what a layer does with another.
_UNSUPPORTED_OPTIONS = {
    "max_norm": (None, "rescales its rows in place"),
    "scale_grad_by_freq": (False, "scales its gradient by counts over the batch"),
    "sparse": (False, "has a sparse gradient"),
    "proj_size": (0, "projects its hidden state"),
    "bias_k": (None, "appends a learned key"),
    "add_zero_attn": (False, "appends a key of zeros"),
}
_POOLS = {
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d, torch.max_pool2d),
}
_POOLS_1D = {
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d),
    *(functional.max_pool1d, functional.avg_pool1d, functional.adaptive_avg_pool1d, torch.max_pool1d),
}
# For each kind of dropout, how many of a stack's axes its mask varies along, as the end of a slice.
_DROPOUTS = {
    **dict.fromkeys((nn.Dropout, functional.dropout)),
    **dict.fromkeys((nn.Dropout1d, functional.dropout1d), -1),
    **dict.fromkeys((nn.Dropout2d, functional.dropout2d), 3),
}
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
            return partial(layers.dropout, p=layer.p, training=layer.training, drawn_axes=_DROPOUTS[kind])
        if kind is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            return lambda run, x: x.flatten(2)
        if kind in _POOLS_1D and getattr(layer, "return_indices", False):
            return partial(_mapped, layer)
        if kind is nn.AdaptiveMaxPool1d and layer.output_size == 1:
            # On CUDA, the layer's own kernel has no deterministic backward pass.
            return lambda run, x: x.max(-1, keepdim=True).values
    elif kind in _DROPOUTS:
        return lambda run, x, p=0.5, training=True, inplace=False: layers.dropout(
            run, x, p, training, _DROPOUTS[kind]
        )
    elif is_row_wise(kind):
        return partial(layers.row_wise, kind)
    elif kind is functional.scaled_dot_product_attention:
        return dot_product_attention
    elif kind == "size":
        return lambda run, x, dim=None: x.shape[1:] if dim is None else x.shape[1:][dim]
    elif kind is getattr and node.args[1] in ("shape", "dtype", "device", "values", "indices"):
        return lambda run, x, name: x.shape[1:] if name == "shape" else getattr(x, name)
    elif kind == "dim" or (kind is getattr and node.args[1] == "ndim"):
        return lambda run, x, *_: x.dim() - 1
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
    if kind in _POOLS_1D:
        return lambda run, *args, **kwargs: layers.pool1d(function, *args, **kwargs)
    return partial(_arithmetic if kind in _ARITHMETIC else _mapped, function)


def _layer_rule(layer: nn.Module, name: str) -> Rule:
    if type(layer) is MatrixLora:
        return partial(matrix_lora, _layer_rule(layer.base, f"{name}.base"), layer, f"{name}.")
    described = f"{name} ({type(layer).__name__})"
    if type(layer) not in _LAYERS:
        raise UnsupportedModelError(f"layer {described} has no cohort rule")
    if getattr(layer, "padding_mode", "zeros") != "zeros":
        raise UnsupportedModelError(f"layer {described} pads with {layer.padding_mode}")
    if getattr(layer, "momentum", 0) is None:
        raise UnsupportedModelError(f"layer {described} keeps a cumulative average")
    for option, (usual, effect) in _UNSUPPORTED_OPTIONS.items():
        value = getattr(layer, option, usual)
        if isinstance(value, Tensor) or value != usual:
            raise UnsupportedModelError(f"layer {described} {effect}")
    if isinstance(layer, nn.MultiheadAttention) and list(layer.out_proj.children()):
        raise UnsupportedModelError(f"layer {described} has an out_proj with layers of its own")
    rule = _LAYERS[type(layer)]
    return lambda run, *args, **kwargs: rule(run, layer, name + ".", *args, **kwargs)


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

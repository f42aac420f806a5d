"""Moves max-pooling ahead of the ReLU and the convolution's bias b that precede it.

    max(relu(y + b)) = relu(max(y) + b),

and the second has a quarter as many values to shift and rectify, and to take the gradients of.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from rayfl.engine.cohort.layers import Pass, as_channels, as_clients, conv2d
from rayfl.engine.cohort.rules import Rule, rule_for
from rayfl.engine.tracing import kind_of

_RELUS = {nn.ReLU, functional.relu, torch.relu, "relu"}
_MAX_POOLS = {nn.MaxPool2d, functional.max_pool2d, torch.max_pool2d}


def pool_early(graph: fx.Graph, root: nn.Module, keep: fx.Node | None) -> dict[fx.Node, Rule]:
    """Reorders `graph` in place, and returns new rules for the convolutions and pools that pass on a bias.

    The node `keep`, which is the head's input, still computes what it did before.
    """

    def feeds_one(node: Any, kinds: set[Any]) -> bool:
        return kind_of(node, root) in kinds and bool(node.args) and len(node.users) == 1 and node is not keep

    rules: dict[fx.Node, Rule] = {}
    for pool in list(graph.nodes):
        if pool.op == "placeholder" or kind_of(pool, root) not in _MAX_POOLS or not pool.args:
            continue
        relu: Any = pool.args[0]
        if feeds_one(relu, _RELUS) and pool is not keep:
            pool.update_arg(0, relu.args[0])
            pool.replace_all_uses_with(relu)
            relu.update_arg(0, pool)
            pool.append(relu)
        conv: Any = pool.args[0]
        if feeds_one(conv, {nn.Conv2d}):
            rules |= _with_late_bias(conv, pool, root)
    return rules


def _with_late_bias(conv: fx.Node, pool: fx.Node, root: nn.Module) -> dict[fx.Node, Rule]:
    layer: Any = root.get_submodule(str(conv.target))
    prefix = f"{conv.target}."
    pooling = rule_for(pool, root)
    if layer.bias is None or layer.padding_mode != "zeros":
        return {}

    def pooled(run: Pass, *args: Any, **kwargs: Any) -> Tensor:
        x = pooling(run, *args, **kwargs)
        return as_clients(as_channels(x) + run.weights[prefix + "bias"].reshape(-1, 1, 1), len(x))

    return {conv: lambda run, x: conv2d(run, layer, prefix, x, with_bias=False), pool: pooled}

"""For each PyTorch operation that has kernels, the layer that it becomes.

A rule has the signature of the function that it stands for, with a `Node` for each tensor. A module's
attributes have the same names as those arguments, so one rule serves both.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rayfl.core.model import Shape
from rayfl.engine.compiled import layers
from rayfl.engine.compiled.convolution import Axis, Convolution
from rayfl.engine.compiled.linear import Linear
from rayfl.engine.compiled.passes import Layer, Node
from rayfl.engine.compiled.windows import adaptive_windows, both_axes, pool_of, sliding_windows
from rayfl.engine.tracing import UnsupportedModelError

Rule = Callable[..., Node]


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise UnsupportedModelError(problem)


def laid_out(x: Node, is_image: bool) -> Node:
    return x if x.is_image == is_image else Node(layers.Transpose(is_image), (x,), x.shape, is_image)


def _after(layer: Layer, x: Node, shape: Shape | None = None) -> Node:
    return Node(layer, (x,), x.shape if shape is None else shape, x.is_image)


def _image(x: Node) -> Node:
    _require(len(x.shape) == 3, f"takes the shape {x.shape}, and not an image")
    return laid_out(x, is_image=True)


def _vector(x: Node) -> Node:
    _require(len(x.shape) == 1, f"takes the shape {x.shape}, and not a vector")
    return laid_out(x, is_image=False)


def reshaped(x: Node, shape: Shape) -> Node:
    return x if shape == x.shape else _after(layers.Reshape(shape), laid_out(x, is_image=False), shape)


def _linear(x: Node, weight: str, bias: str | None, out_features: int) -> Node:
    return _after(Linear(weight, bias, out_features), _vector(x), (out_features,))


def _conv2d(
    x: Node,
    weight: str,
    bias: str | None,
    out_channels: int,
    kernel_size: Shape,
    stride: tuple[int, int],
    padding: Any,
    dilation: Shape,
    groups: int,
    padding_mode: str,
) -> Node:
    _require(groups == 1, "has groups of channels")
    _require(padding_mode == "zeros", f"pads with {padding_mode}")
    x, axes = _image(x), []
    for axis, size in enumerate(x.shape[1:]):
        extent = dilation[axis] * (kernel_size[axis] - 1)
        total = {"same": extent, "valid": 0}[padding] if isinstance(padding, str) else 2 * padding[axis]
        starts = np.arange(0, size + total - extent, stride[axis]) - total // 2
        axes.append(Axis.of(np.add.outer(starts, np.arange(0, extent + 1, dilation[axis])), size))
        _require(axes[-1].counts.any(1).all(), "has more padding than its filter covers")
    shape = out_channels, len(axes[0].reads), len(axes[1].reads)
    return _after(Convolution(weight, bias, shape, (axes[0], axes[1]), stride), x, shape)


def _batch_norm(
    x: Node,
    weight: str | None,
    bias: str | None,
    running_mean: str | None,
    running_var: str | None,
    num_batches_tracked: str | None,
    track_running_stats: bool,
    training: bool,
    eps: float,
    momentum: float | None,
) -> Node:
    _require(momentum is not None, "keeps a cumulative average")
    if training and not track_running_stats:
        running_mean = running_var = None
    counter = num_batches_tracked if training and running_mean else None
    uses_batch = training or running_mean is None
    layer = layers.BatchNorm(weight, bias, running_mean, running_var, counter, uses_batch, eps, momentum or 0)
    return _after(layer, laid_out(x, is_image=True))


def _sliding(
    x: Node, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, counts_padding: bool
) -> list[Any]:
    by_axis = zip(x.shape[1:], *map(both_axes, (kernel, stride or kernel, padding, dilation)), strict=True)
    return [sliding_windows(ceil_mode, counts_padding, *axis) for axis in by_axis]


def _pooled(x: Node, windows: list[Any], is_maximum: bool, divisor: int | None = None) -> Node:
    layer = pool_of(x.shape, windows[0], windows[1], is_maximum, divisor)
    return _after(layer, x, layer.shape)


def _max_pool(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    _require(not return_indices, "returns indices")
    x = _image(x)
    return _pooled(x, _sliding(x, kernel_size, stride, padding, dilation, ceil_mode, False), is_maximum=True)


def _average_pool(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    x = _image(x)
    windows = _sliding(x, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)
    return _pooled(x, windows, False, divisor_override)


def _adaptive_pool(is_maximum: bool, x: Node, output_size: Any, return_indices: bool = False) -> Node:
    _require(not return_indices, "returns indices")
    x = _image(x)
    return _pooled(x, list(map(adaptive_windows, x.shape[1:], both_axes(output_size))), is_maximum)


def _mean(x: Node, dim: Any = (), keepdim: bool = False) -> Node:
    _require({axis % 4 for axis in np.ravel(dim)} == {2, 3}, "is not over an image's two sides")
    pooled = _adaptive_pool(False, x, 1)
    return pooled if keepdim else reshaped(pooled, pooled.shape[:1])


def _activation(name: str, x: Node, inplace: bool = False) -> Node:
    return _after(layers.Activate(name), x)


def _leaky_relu(x: Node, negative_slope: float = 0.01, inplace: bool = False) -> Node:
    return _after(layers.Activate("leaky_relu", negative_slope), x)


def _hardtanh(x: Node, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Node:
    return _after(layers.Activate("hardtanh", min_val, max_val), x)


def _relu6(x: Node, inplace: bool = False) -> Node:
    return _hardtanh(x, 0, 6)


def _elu(x: Node, alpha: float = 1, inplace: bool = False) -> Node:
    return _after(layers.Activate("elu", alpha), x)


def _gelu(x: Node, approximate: str = "none") -> Node:
    return _activation("tanh_gelu" if approximate == "tanh" else "gelu", x)


def _log_softmax(x: Node, dim: int | None = None, _stacklevel: int = 3, dtype: None = None) -> Node:
    _require(dim in (None, 1, -1) and dtype is None, "is not along each sample's outputs")
    return _after(layers.LogSoftmax(), _vector(x))


def _dropout(
    drops_channels: bool, x: Node, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Node:
    if not (training and p):
        return x
    return _after(layers.Dropout(p, drops_channels), _image(x) if drops_channels else x)


def _affine(x: Any, scale: Any, shift: Any) -> Node:
    is_plain = isinstance(x, Node) and all(isinstance(number, int | float) for number in (scale, shift))
    _require(
        is_plain and math.isfinite(scale), "is neither a sum of two tensors, nor of a tensor and a number"
    )
    return _after(layers.Activate("affine", scale, shift), x)


def _add(first: Any, second: Any) -> Node:
    if not isinstance(first, Node):
        first, second = second, first
    if not isinstance(second, Node):
        return _affine(first, 1, second)
    _require(first.shape == second.shape, "adds tensors of different shapes")
    is_image = first.is_image or second.is_image
    return Node(layers.Add(), (laid_out(first, is_image), laid_out(second, is_image)), first.shape, is_image)


def _subtract(first: Any, second: Any) -> Node:
    return _add(first, _affine(second, -1, 0) if isinstance(second, Node) else -second)


def _multiply(first: Any, second: Any) -> Node:
    return _affine(first, second, 0) if isinstance(first, Node) else _affine(second, first, 0)


def _divide(first: Any, second: Any) -> Node:
    return _affine(first, 1 / second if isinstance(second, int | float) else second, 0)


# By a module's class, a function, or the name of a tensor's method.
RULES: dict[Any, Rule] = {
    nn.Linear: _linear,
    nn.Conv2d: _conv2d,
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d), _batch_norm),
    **dict.fromkeys((nn.MaxPool2d, functional.max_pool2d, torch.max_pool2d), _max_pool),
    **dict.fromkeys((nn.AvgPool2d, functional.avg_pool2d), _average_pool),
    **dict.fromkeys((nn.AdaptiveAvgPool2d, functional.adaptive_avg_pool2d), partial(_adaptive_pool, False)),
    **dict.fromkeys((nn.AdaptiveMaxPool2d, functional.adaptive_max_pool2d), partial(_adaptive_pool, True)),
    **dict.fromkeys((torch.mean, "mean"), _mean),
    **dict.fromkeys((nn.ReLU, functional.relu, torch.relu, "relu"), partial(_activation, "relu")),
    **dict.fromkeys((nn.Tanh, torch.tanh, "tanh"), partial(_activation, "tanh")),
    **dict.fromkeys((nn.Sigmoid, torch.sigmoid, "sigmoid"), partial(_activation, "sigmoid")),
    **dict.fromkeys((nn.SiLU, functional.silu), partial(_activation, "silu")),
    **dict.fromkeys((nn.Hardswish, functional.hardswish), partial(_activation, "hardswish")),
    **dict.fromkeys((nn.LeakyReLU, functional.leaky_relu), _leaky_relu),
    **dict.fromkeys((nn.Hardtanh, nn.ReLU6, functional.hardtanh), _hardtanh),
    functional.relu6: _relu6,
    **dict.fromkeys((nn.ELU, functional.elu), _elu),
    **dict.fromkeys((nn.GELU, functional.gelu), _gelu),
    **dict.fromkeys((nn.LogSoftmax, functional.log_softmax, torch.log_softmax, "log_softmax"), _log_softmax),
    **dict.fromkeys((nn.Dropout, functional.dropout), partial(_dropout, False)),
    **dict.fromkeys((nn.Dropout2d, functional.dropout2d), partial(_dropout, True)),
    **dict.fromkeys((operator.add, torch.add, "add"), _add),
    operator.sub: _subtract,
    operator.mul: _multiply,
    operator.truediv: _divide,
}
# These only give a tensor another shape, or leave it as it is.
RESHAPES = {
    *(nn.Flatten, nn.Unflatten, nn.Identity, torch.flatten, torch.reshape, torch.squeeze, torch.unsqueeze),
    *("flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze", "contiguous", "float"),
}

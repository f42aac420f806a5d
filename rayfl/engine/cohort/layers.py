"""Each layer, for a whole cohort.

Activations are (clients, batch, ...) and weights (clients, ...). Batches shorter than the longest are
padded, so a layer that looks across the batch must use `Pass.sizes`.

Image layers treat the clients as groups of channels. Their activations are views of channels-last
memory, (batch, height, width, clients x channels), so going from one such layer to the next copies nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayfl.core.tensors import Tensors
from rayfl.engine.cohort.colour_inputs import input_is_colour, with_fourth_channel
from rayfl.engine.cohort.product import is_shared, matmul
from rayfl.engine.cohort.small_maps import as_linear, map_is_small


@dataclass
class Pass:
    """One forward pass of a cohort."""

    weights: Tensors  # stacked, under every name that the module has for them
    sizes: list[int]  # of the clients' batches
    generators: Sequence[torch.Generator]  # for each client. On a GPU, all are the same
    # Stand-ins for `matmul` with particular weights, by name.
    products: dict[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    uploaded_sizes: Tensor | None = None  # if they are on the device already

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def is_padded(self) -> bool:
        return min(self.sizes) < max(self.sizes)

    @cached_property
    def shares(self) -> Tensor:
        """(clients, batch): 1/size for a real sample and 0 for padding, so that a weighted sum is a mean."""
        sizes = (
            torch.tensor(self.sizes).to(self.device) if self.uploaded_sizes is None else self.uploaded_sizes
        )
        return (torch.arange(max(self.sizes), device=self.device) < sizes[:, None]) / sizes[:, None]


def as_channels(x: Tensor) -> Tensor:
    """(clients, batch, channels, ...) to (batch, clients x channels, ...)."""
    if x.dim() == 5:
        x = x.permute(1, 3, 4, 0, 2).flatten(3).contiguous()
        if x.shape[3] == 1:  # any stride fits a single channel, and kernels choose their layout by it
            x = x.squeeze(3).unsqueeze(3)
        return x.permute(0, 3, 1, 2)
    return x.transpose(0, 1).flatten(1, 2)


def as_clients(x: Tensor, clients: int) -> Tensor:
    """The inverse of `as_channels`."""
    return x.unflatten(1, (clients, -1)).transpose(0, 1)


def _flat(run: Pass, name: str) -> Tensor | None:
    return run.weights[name].flatten(0, 1) if name in run.weights else None


def linear(run: Pass, layer: nn.Linear, prefix: str, x: Tensor) -> Tensor:
    name = prefix + "weight"
    rows = x if x.dim() == 3 else x.reshape(len(x), -1, x.shape[-1])
    out = run.products[name](rows) if name in run.products else matmul(rows, run.weights[name])
    if layer.bias is not None:
        out = out + run.weights[prefix + "bias"].unsqueeze(1)
    return out if x.dim() == 3 else out.view(*x.shape[:-1], -1)


def embedding(run: Pass, layer: nn.Embedding, prefix: str, ids: Tensor) -> Tensor:
    """The clients' tables lie end to end."""
    table, rows = run.weights[prefix + "weight"], layer.num_embeddings
    if is_shared(table):
        return functional.embedding(ids, table[0])
    firsts = torch.arange(0, len(table) * rows, rows, device=ids.device).view(-1, *[1] * (ids.dim() - 1))
    # An id outside its table must fail, and not read another client's.
    places = (ids + firsts).masked_fill_(ids.clamp(0, rows - 1) != ids, -1)
    out = functional.embedding(places, table.flatten(0, 1))
    if layer.padding_idx is None or not out.requires_grad:
        return out
    return torch.where((ids == layer.padding_idx).unsqueeze(-1), out.detach(), out)


def conv1d(run: Pass, layer: nn.Conv1d, prefix: str, x: Tensor) -> Tensor:
    if x.dim() == 3:  # a sample with no batch axis
        return conv1d(run, layer, prefix, x.unsqueeze(1)).squeeze(1)
    weight, bias = run.weights[prefix + "weight"].flatten(0, 1), _flat(run, prefix + "bias")
    # A copy, since odd strides would choose the channels-last kernels that `conv2d` has to steer around.
    channels = x.transpose(0, 1).clone(memory_format=torch.contiguous_format).flatten(1, 2)
    groups = layer.groups * len(x)
    out = functional.conv1d(channels, weight, bias, layer.stride, layer.padding, layer.dilation, groups)
    return as_clients(out, len(x))


def conv2d(run: Pass, layer: nn.Conv2d, prefix: str, x: Tensor, with_bias: bool = True) -> Tensor:
    weight = run.weights[prefix + "weight"]
    bias = _flat(run, prefix + "bias") if with_bias else None
    if map_is_small(layer, x):
        return as_linear(layer, x, weight, bias)
    if input_is_colour(layer, x, weight):
        x, weight = with_fourth_channel(x), with_fourth_channel(weight)
    clients = len(x)
    weight = weight.flatten(0, 1)
    stride = layer.stride
    if x.stride(0) == 0 and layer.groups == 1:  # every client has the same input: one ordinary convolution
        x = x[:1]
    groups = layer.groups * len(x)
    if layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "valid") and weight.shape[1] < 16:
        # With a stride, oneDNN's channels-last kernel for so few channels writes out of bounds.
        x = x[..., :: stride[0], :: stride[1]]
        stride = (1, 1)
    channels = as_channels(x)
    if channels.shape[3] <= layer.dilation[1]:  # likewise on a map no wider than the dilation
        channels = channels.clone(memory_format=torch.contiguous_format)  # `contiguous` skips a single pixel
    out = functional.conv2d(channels, weight, bias, stride, layer.padding, layer.dilation, groups)
    return as_clients(out, clients)


def batch_norm(run: Pass, layer: nn.BatchNorm1d | nn.BatchNorm2d, prefix: str, x: Tensor) -> Tensor:
    names = ("running_mean", "running_var", "weight", "bias")
    mean, variance, weight, bias = (_flat(run, prefix + name) for name in names)
    uses_batch = layer.training or mean is None
    momentum = layer.momentum or 0.0
    if layer.training and mean is not None:
        run.weights[prefix + "num_batches_tracked"].add_(1)
    channels = as_channels(x)
    if not (uses_batch and run.is_padded):
        out = functional.batch_norm(channels, mean, variance, weight, bias, uses_batch, momentum, layer.eps)
        return as_clients(out, len(x))

    # Statistics over the real samples alone. `shares` is (batch, clients x channels).
    shares = run.shares.T.repeat_interleave(x.shape[2], dim=1)
    per_channel = (-1, *[1] * (channels.dim() - 2))

    def average(values: Tensor) -> Tensor:
        pooled = values.mean(tuple(range(2, values.dim()))) if values.dim() > 2 else values
        return (pooled * shares).sum(0)

    batch_mean = average(channels)
    centred = channels - batch_mean.view(per_channel)
    batch_variance = average(centred.square())
    if mean is not None and variance is not None:
        count = x[0, 0, 0].numel() / shares[0]
        mean.lerp_(batch_mean.detach(), momentum)
        variance.lerp_(batch_variance.detach() * count / (count - 1), momentum)
    scale = (batch_variance + layer.eps).rsqrt() * (1 if weight is None else weight)
    out = centred * scale.view(per_channel)
    return as_clients(out if bias is None else out + bias.view(per_channel), len(x))


def group_norm(run: Pass, layer: nn.GroupNorm, prefix: str, x: Tensor) -> Tensor:
    weight, bias = _flat(run, prefix + "weight"), _flat(run, prefix + "bias")
    out = functional.group_norm(as_channels(x), layer.num_groups * len(x), weight, bias, layer.eps)
    return as_clients(out, len(x))


def layer_norm(run: Pass, layer: nn.LayerNorm, prefix: str, x: Tensor) -> Tensor:
    out = functional.layer_norm(x, layer.normalized_shape, eps=layer.eps)
    shape = (len(x), *[1] * (x.dim() - 1 - len(layer.normalized_shape)), *layer.normalized_shape)
    if layer.weight is not None:
        out = out * run.weights[prefix + "weight"].view(shape)
    return out if layer.bias is None else out + run.weights[prefix + "bias"].view(shape)


def dropout(run: Pass, x: Tensor, p: float, training: bool, drawn_axes: int | None = None) -> Tensor:
    """On a CPU each client draws from its own generator, for its real samples. A GPU draws just once.

    The mask varies along the axes `x.shape[:drawn_axes]`.
    """
    if not training or not p:
        return x
    drawn = x.shape[:drawn_axes]
    keep = x.new_ones((*drawn, *[1] * (x.dim() - len(drawn))))
    if x.is_cpu:
        for rows, size, generator in zip(keep, run.sizes, run.generators, strict=True):
            # A model may have reshaped its batch, and then the rows are not samples.
            real = rows[:size] if len(rows) == max(run.sizes) else rows
            real.bernoulli_(1 - p, generator=generator)
            if len(real) < len(rows):  # they may also be positions, as many as the batch has samples
                rows[size:] = real[torch.arange(size, len(rows)) % size]
    else:
        keep.bernoulli_(1 - p, generator=run.generators[0])
    return x * (keep if p == 1 else keep.div_(1 - p))


def row_wise(function: Callable[..., Tensor], run: Pass, *arguments: Any) -> Tensor:
    """For a function that treats each sample by itself, the clients are one large batch."""
    stacks = [one for one in arguments if isinstance(one, Tensor)]
    clients = 1 if all(map(is_shared, stacks)) else len(run.sizes)
    result = function(*(one[:clients].flatten(0, 1) if isinstance(one, Tensor) else one for one in arguments))
    return result.unflatten(0, (clients, stacks[0].shape[1])).expand(len(run.sizes), -1, *result.shape[1:])


def pool1d(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return function(x.flatten(0, -3), *args, **kwargs).unflatten(0, x.shape[:-2])


def pool(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return as_clients(function(as_channels(x), *args, **kwargs), len(x))

"""Passes over a client's rows that train nothing: the loaded weights, in evaluation mode, unaugmented."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayfl.core.client import Output
from rayfl.core.packing import IGNORED
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.engine.batching import in_order
from rayfl.engine.contract import Samples
from rayfl.engine.optimizer import gradients_of
from rayfl.models.network import EVALUATION, Network


def _batches(network: Network, samples: Samples, rows: Array) -> Iterator[tuple[Tensor, Tensor]]:
    network.set_mode(EVALUATION)
    yield from map(samples, in_order(rows, network.pass_size))


def _joined(batches: Sequence[Tensor], fill: int) -> Tensor:
    """End to end. A batch of shorter sequences is first padded to the longest."""
    shape = [max(sizes) for sizes in zip(*(batch.shape[1:] for batch in batches), strict=True)]

    def padded(batch: Tensor) -> Tensor:
        lacking = [size - own for size, own in zip(shape, batch.shape[1:], strict=True)]
        sides = [side for count in reversed(lacking) for side in (0, count)]
        return functional.pad(batch, sides, value=fill) if any(lacking) else batch

    return torch.cat([padded(batch) for batch in batches])


@torch.no_grad()
def logits_of(network: Network, samples: Samples, rows: Array) -> tuple[Tensor, Tensor]:
    """The logits and the labels, as the task's metrics take them."""
    parts = [network.task.condense_output(network.logits(x), y) for x, y in _batches(network, samples, rows)]
    logits, y = (torch.cat(column) for column in zip(*parts, strict=True))
    return logits, y


@torch.no_grad()
def outputs_of(network: Network, samples: Samples, rows: Array) -> tuple[Output, Tensor]:
    """The logits and features, and the labels."""
    some = rows if len(rows) else np.arange(1)  # with no rows, any one gives the shapes
    parts = [(*network.forward(x), y) for x, y in _batches(network, samples, some)]
    logits, features, y = map(_joined, zip(*parts, strict=True), (0, 0, IGNORED))
    if not len(rows):
        logits, features, y = logits[:0], features[:0], y[:0]
    return Output(logits, features), y


@torch.no_grad()
def inputs_of(network: Network, submodule: str, samples: Samples, rows: Array) -> tuple[Tensor, Tensor]:
    """What enters `submodule`, and the labels."""
    seen: list[Tensor] = []
    labels = []
    layer = network.module.get_submodule(submodule)
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone())):
        for x, y in _batches(network, samples, rows):
            network.logits(x)
            if len(x) == 1:
                seen[-1] = network.first_row(seen[-1], network.survey.shapes[submodule])
            labels.append(y)
    return _joined(seen, 0), _joined(labels, IGNORED)


@torch.enable_grad()
def gradient_of(network: Network, names: tuple[str, ...], samples: Samples, rows: Array) -> Tensors:
    """The gradient of the mean loss."""
    network.set_trained(names)
    live = network.tensors()
    trained = {name: live[name] for name in names}
    total = {name: torch.zeros_like(tensor) for name, tensor in trained.items()}
    for x, y in _batches(network, samples, rows):
        loss = network.losses(network.logits(x), y).sum() / len(rows)
        for name, gradient in gradients_of(loss, trained).items():
            total[name] += gradient
    return total

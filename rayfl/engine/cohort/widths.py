"""Whether a training step stays the same when its sequences get more padding.

A batch is cut to its longest sequence. The clients of a cohort share one batch, so each of them may get more
padding than it would alone.
"""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayfl.core.packing import IGNORED
from rayfl.core.tensors import Tensors
from rayfl.data.federation import Federation
from rayfl.engine.comparison import Gap, switch_off_dropout, without_dropout
from rayfl.models.input_adapter import InputAdapter
from rayfl.models.network import TRAINING, Network
from rayfl.models.trials import left_unchanged, relative_gap, with_perturbed_weights

_SAMPLES = 9


@torch.no_grad()
def gaps_from_padding(network: Network, federation: Federation) -> list[Gap]:
    """Between a batch of the shortest sequences, and the same batch at the width of the longest."""
    packing = network.module.binding.packing if isinstance(network.module, InputAdapter) else None
    if packing is None:
        return []
    rows = federation.train.numbers
    lengths = federation.x[:, packing.length_columns].max(1)[rows]
    x, y = federation.samples(np.resize(rows[np.argsort(lengths, kind="stable")[:_SAMPLES]], _SAMPLES))
    network = copy.deepcopy(network)
    network.set_mode(TRAINING)
    switch_off_dropout(network.module)
    with without_dropout(x.dtype), with_perturbed_weights(network.module):
        narrow = _results(network, x, y)
        wide = _results(network, _widened(x, federation.x.shape, 0), _widened(y, federation.y.shape, IGNORED))
    return [Gap(relative_gap(wide[place], narrow[place], 0.01), place) for place in narrow]


def _results(network: Network, x: Tensor, y: Tensor) -> Tensors:
    with left_unchanged(network.module):
        logits, features = network.forward(x.clone())
        results = {"its loss": network.losses(logits, y.clone())}
        if network.task.provides("features"):
            results["its head's input"] = features
        return results | {f"the buffer {n}": t for n, t in network.read(network.layout.buffers()).items()}


def _widened(batch: Tensor, shape: tuple[int, ...], fill: int) -> Tensor:
    return functional.pad(batch, (0, shape[1] - batch.shape[1]), value=fill) if batch.dim() == 2 else batch

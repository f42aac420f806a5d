"""Where a fit of several epochs trains only the model's last part, the rest runs just once.

If the model is t(b(x)), and b neither trains nor draws random numbers nor sees augmented data, then b(x) is
the same in every epoch. So those values are cached, and the fit trains t alone on them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rayfl.core.heartbeat import beat
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.engine.batching import Batch
from rayfl.engine.contract import Fit, Samples
from rayfl.models.network import Network


def with_cached_inputs(
    inputs_of: Callable[[Tensors, Array], tuple[Tensor, Tensor]], tail: Network, fits: list[Fit]
) -> tuple[Samples, list[Fit]]:
    """The cached inputs of `tail`, and the same fits for it alone. `inputs_of` takes weights and rows."""
    shortened, own_rows = [], []
    offset = 0  # of this fit's rows in the cache
    for fit in fits:
        own_rows.append(rows := np.unique(np.concatenate([batch.rows for batch in fit.batches])))
        batches = [Batch(offset + np.searchsorted(rows, batch.rows), None) for batch in fit.batches]
        weights = {tensor: fit.weights[tensor] for tensor in tail.layout.select()}
        shortened.append(replace(fit, weights=weights, batches=batches))
        offset += len(rows)
    first = fits[0]
    body = first.weights.keys() - tail.layout.roles.keys()
    if first.device.type != "cpu" and all(f.weights[n] is first.weights[n] for f in fits for n in body):
        x, y = inputs_of(first.weights, np.concatenate(own_rows))  # in fewer and larger launches
    else:
        parts = [inputs_of(fit.weights, rows) for fit, rows in zip(fits, own_rows, strict=True)]
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))

    def looked_up(batch: Batch) -> tuple[Tensor, Tensor]:
        beat()
        return x[batch.rows], y[batch.rows]

    return looked_up, shortened

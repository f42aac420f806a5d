"""Where a fit of several epochs trains only the model's last part, the rest runs just once.

If the model is t(b(x)), and b neither trains nor draws random numbers nor sees augmented data, then b(x) is
the same in every epoch. So those values are cached, and the fit trains t alone on them.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rayfl.core.heartbeat import beat
from rayfl.engine.batching import Batch
from rayfl.engine.contract import Fit, Samples
from rayfl.engine.passes import inputs_of
from rayfl.models.network import Network


def with_cached_inputs(
    network: Network, name: str, tail: Network, samples: Samples, fits: list[Fit]
) -> tuple[Samples, list[Fit]]:
    """The cached inputs of `tail`, which is the submodule `name`, and the same fits for `tail` alone."""
    parts = []
    shortened = []
    offset = 0  # of this fit's rows in the cache
    for fit in fits:
        rows = np.unique(np.concatenate([batch.rows for batch in fit.batches]))
        network.load(fit.weights)
        parts.append(inputs_of(network, name, samples, rows))
        batches = [Batch(offset + np.searchsorted(rows, batch.rows), None) for batch in fit.batches]
        weights = {tensor: fit.weights[tensor] for tensor in tail.layout.select()}
        shortened.append(replace(fit, weights=weights, batches=batches))
        offset += len(rows)
    x, y = (torch.cat(column) for column in zip(*parts, strict=True))

    def looked_up(batch: Batch) -> tuple[Tensor, Tensor]:
        beat()
        return x[batch.rows], y[batch.rows]

    return looked_up, shortened

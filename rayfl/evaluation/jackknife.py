"""The error that a score has because the test set is only a sample.

The rows are dealt into blocks at random, and each score is taken again without each block in turn. The
spread of these replicates gives its standard error (Kott, "The delete-a-group jackknife", 2001). That holds
for any metric. A row is in the same block in all runs on a source, so the replicates of several seeds can be
averaged, and those of two methods subtracted.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rayfl.data.dataset import Array
from rayfl.data.federation import JACKKNIFE_BLOCKS

MOST_CLIENTS = 10_000  # that are scored. With more, the replicates would take too much time and memory

Replicates = dict[str, Array]  # by metric, its value without each block


def standard_error(replicates: Array | Sequence[float]) -> float:
    return float(np.sqrt((len(replicates) - 1) * np.var(replicates)))


def without_each_block(metric: Callable[[Any, Any], Any], output: Any, y: Any, blocks: Array) -> Array:
    """One client's metric without the rows of each block. NaN where no row is left, or it is undefined."""
    values = torch.as_tensor(metric(output, y)).double().numpy()
    counts = np.bincount(blocks, minlength=JACKKNIFE_BLOCKS)
    if values.size == len(blocks):
        left = np.where(counts < len(blocks), len(blocks) - counts, np.nan)
        return (values.sum() - np.bincount(blocks, values.ravel(), JACKKNIFE_BLOCKS)) / left
    replicates = np.where(counts > 0, np.nan, float(values))
    for block in np.flatnonzero((counts > 0) & (counts < len(blocks))):
        rows = np.flatnonzero(blocks != block).tolist()
        with suppress(ValueError, ArithmeticError):  # as a metric of scikit-learn's, with one class left
            part = metric(_rows_of(output, rows), _rows_of(y, rows))
            replicates[block] = float(part)
    return replicates


def _rows_of(values: Any, rows: list[int]) -> Any:
    return values[rows] if isinstance(values, torch.Tensor) else [values[row] for row in rows]

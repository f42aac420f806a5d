"""How well scores rank one kind of sample above another.

The metrics run for every pair of a model and a client, and scikit-learn's take over 20 times as long.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor


def area_under_roc(high: Tensor, low: Tensor) -> float:
    """The chance that one of `high` exceeds one of `low`. A tie counts half."""
    low, high = low.sort().values, high.contiguous()
    below = torch.searchsorted(low, high) + torch.searchsorted(low, high, right=True)
    return below.sum().item() / (2 * len(high) * len(low))


def average_precision(high: Tensor, low: Tensor) -> float:
    """The mean over `high` of the precision with that score as the threshold."""
    high, low = high.sort().values, low.sort().values
    true, false = (len(scores) - torch.searchsorted(scores, high) for scores in (high, low))
    return (true.double() / (true + false)).mean().item()


def mean_or_nan(values: Iterable[float]) -> float:
    values = list(values)
    return sum(values) / len(values) if values else math.nan

"""An experiment's `aggregation`: the rules that combine n updates, of which at most f are faulty.

The rules take a matrix with a row for each update, in the order of the clients. That order breaks ties.
Nearest-neighbour mixing is from Allouah et al., "Fixing by Mixing", AISTATS 2023.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor

from rayfl.core.options import Component, Registry, refuse_unused_keys
from rayfl.simulation.clipping import Clipping, ClipSetting

_BLOCK_NUMBERS = 2**20  # so many entries of the matrix are copied at a time
_USUAL_FAULTY = 5  # one in so many


class AggregationRule(Component):
    """The rules that derive from this class alone need only a running sum."""


class Mean(AggregationRule):
    """The mean, with the algorithm's own weights."""


class ClippedMean(AggregationRule):
    """The mean of the updates, each clipped to a norm."""

    clip: ClipSetting = "adaptive"
    quantile: float = Field(0.8, gt=0, lt=1)
    first_clip: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.clip != "adaptive":
            refuse_unused_keys(self, ("quantile", "first_clip"), "unless clip is adaptive")
        return self

    def step(self) -> Clipping:
        if self.clip == "adaptive":
            return Clipping("aggregation", self.first_clip, self.quantile)
        return Clipping("aggregation", self.clip)


class RobustRule(AggregationRule):
    """A rule that needs every update at once."""

    spare: ClassVar[int] = 1  # it needs n ≥ 2f + spare
    reads_faulty: ClassVar[bool] = True
    faulty: NonNegativeInt | None = None  # default: a fifth of the round's updates
    mixing: bool = False

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if not (self.reads_faulty or self.mixing):
            refuse_unused_keys(self, ("faulty",), "for this rule without mixing")
        return self

    def most_faulty(self, count: int) -> int:
        """That the rule can withstand among so many updates."""
        return max((count - self.spare) // 2, 0)

    def combine(self, updates: Tensor) -> Tensor:
        """It may change `updates`. In a round that is too small for `faulty`, f is as large as it can be."""
        count = len(updates)
        faulty = min(count // _USUAL_FAULTY if self.faulty is None else self.faulty, self.most_faulty(count))
        if self.mixing:
            _mix_in_place(updates, count - faulty)
        return self.reduce(updates, faulty)

    @abstractmethod
    def reduce(self, updates: Tensor, faulty: int) -> Tensor: ...


class Median(RobustRule):
    """The median of each coordinate."""

    paper = "Yin et al., 2018"
    reads_faulty = False

    def reduce(self, updates: Tensor, faulty: int) -> Tensor:
        return _median(updates)


class TrimmedMean(RobustRule):
    """The mean of each coordinate, without its f least and f greatest values."""

    paper = "Yin et al., 2018"

    def reduce(self, updates: Tensor, faulty: int) -> Tensor:
        return _trimmed_mean(updates, faulty)


class Krum(RobustRule):
    """The update with the least sum of squared distances to its n − f − 2 nearest others."""

    paper = "Blanchard et al., 2017"
    spare = 3

    def reduce(self, updates: Tensor, faulty: int) -> Tensor:
        return updates[_by_krum_score(updates, faulty)[0]].clone()


class MultiKrum(RobustRule):
    """The mean of the n − f updates that Krum ranks first."""

    paper = "Blanchard et al., 2017"
    spare = 3

    def reduce(self, updates: Tensor, faulty: int) -> Tensor:
        chosen = _by_krum_score(updates, faulty)[: len(updates) - faulty]
        return by_columns(updates, lambda block: block[chosen].mean(0))


class GeometricMedian(RobustRule):
    """The point with the least sum of distances to the updates."""

    paper = "Pillutla et al., 2022"
    reads_faulty = False

    def reduce(self, updates: Tensor, faulty: int) -> Tensor:
        """100 smoothed Weiszfeld steps from the median.

        Each point is a weighted mean of the updates, so the steps need only their inner products.
        """
        start = _median(updates)
        products, shares = _inner_products(updates.sub_(start)), torch.zeros(len(updates)).double()
        for _ in range(100):
            with_point = products @ shares
            distances = (products.diagonal() - 2 * with_point + shares @ with_point).clamp(min=0).sqrt()
            shares = 1 / distances.clamp(min=1e-6)
            shares /= shares.sum()
        return start + shares.to(updates) @ updates


AGGREGATION_RULES = Registry(
    "aggregation",
    AggregationRule,
    {
        "mean": Mean,
        "clipped_mean": ClippedMean,
        "median": Median,
        "trimmed_mean": TrimmedMean,
        "krum": Krum,
        "multi_krum": MultiKrum,
        "geometric_median": GeometricMedian,
    },
)


def by_columns(updates: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """For a reduction whose working copies would be as large as the matrix."""
    return torch.cat(list(map(reduce, _blocks(updates))))


def _blocks(updates: Tensor) -> tuple[Tensor, ...]:
    return updates.split(max(_BLOCK_NUMBERS // len(updates), 1), dim=1)


def _trimmed_mean(updates: Tensor, trimmed: int) -> Tensor:
    def reduce(block: Tensor) -> Tensor:
        ordered = np.sort(block.numpy(), axis=0)  # many times faster than torch.sort
        return torch.from_numpy(ordered[trimmed : len(block) - trimmed].mean(0))

    return by_columns(updates, reduce)


def _median(updates: Tensor) -> Tensor:
    """Of an even count, the mean of the middle two."""
    return _trimmed_mean(updates, (len(updates) - 1) // 2)


def _inner_products(updates: Tensor) -> Tensor:
    products = torch.zeros(len(updates), len(updates), dtype=torch.float64)
    for block in map(Tensor.double, _blocks(updates)):
        products.addmm_(block, block.T)
    return products


def _squared_distances(updates: Tensor) -> Tensor:
    products = _inner_products(updates)
    lengths = products.diagonal()
    return (lengths[:, None] + lengths - (products + products.T)).clamp(min=0)


def _by_krum_score(updates: Tensor, faulty: int) -> Tensor:
    """The rows' positions, best first."""
    nearest = _squared_distances(updates).sort().values[:, 1 : max(len(updates) - faulty - 1, 2)]
    return nearest.sum(1).argsort(stable=True)


def _mix_in_place(updates: Tensor, neighbours: int) -> None:
    """Each update becomes the mean of its nearest, itself among them."""
    nearest = _squared_distances(updates).fill_diagonal_(-1).argsort(stable=True)[:, :neighbours]
    shares = updates.new_zeros(len(updates), len(updates)).scatter_(1, nearest, 1 / neighbours)
    for block in _blocks(updates):
        block.copy_(shares @ block)

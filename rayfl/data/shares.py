"""Turns proportions into whole numbers of rows."""

from typing import Annotated

import numpy as np
from pydantic import Field

from rayfl.core.options import one_or_many
from rayfl.data.dataset import Array
from rayfl.data.limits import require_memory

Correlations = Annotated[tuple[Annotated[float, Field(ge=0, le=1)], ...], Field(min_length=1), one_or_many]


def apportion(total: int, weights: Array, random: np.random.Generator) -> Array:
    """Whole numbers in proportion to `weights` that sum to `total`: largest remainders, ties at random."""
    exact = weights / weights.sum() * total
    counts = np.floor(exact).astype(np.int64)
    order = np.lexsort((random.random(len(weights)), counts - exact))
    counts[order[: total - counts.sum()]] += 1
    return counts


def assign_rows(labels: Array, counts: Array, random: np.random.Generator) -> Array:
    """Each row's owner, giving client i `counts[i, k]` random rows of class k. Spare rows get -1."""
    owner = np.full(len(labels), -1, np.int64)
    for label, column in enumerate(counts.T):
        rows = random.permutation(np.flatnonzero(labels == label))
        owner[rows[: column.sum()]] = np.repeat(np.arange(len(counts)), column)
    return owner


def require_table(clients: int, classes: int) -> None:
    what = f"data.partition: the counts of {clients:,} clients in {classes:,} classes"
    require_memory(8 * int(clients) * int(classes), what, "Lower clients.")


def label_counts(owner: Array, labels: Array, clients: int, classes: int) -> Array:
    """The inverse of `assign_rows`: a table of clients by classes."""
    require_table(clients, classes)
    held = owner >= 0
    return np.bincount(owner[held] * classes + labels[held], minlength=clients * classes).reshape(-1, classes)


def random_ranks(owner: Array, random: np.random.Generator) -> Array:
    """For each row, its position (0, 1, ...) in a random order of the rows that have the same owner."""
    return ranks_by(owner, random.random(len(owner)))


def ranks_by(owner: Array, *keys: Array) -> Array:
    """As `random_ranks`, in the order of `keys`. The last key counts most, and ties keep their order."""
    order = np.lexsort((*keys, owner))
    places = np.empty(len(owner), np.int64)
    places[order] = np.arange(len(owner)) - np.searchsorted(owner[order], owner[order])
    return places


deal = assign_rows  # its name in release 1
ranks = random_ranks  # its name in release 1

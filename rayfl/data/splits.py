"""Gives each client its training, validation and test rows."""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from rayfl.core.errors import InputError
from rayfl.core.options import Options
from rayfl.data.dataset import TEST, TRAIN, VAL, Array
from rayfl.data.shares import apportion, assign_rows, label_counts, random_ranks


class Fractions(Options):
    """The shares of each client's rows that are held out."""

    val: float = Field(0.1, ge=0, lt=1)
    test: float = Field(0.2, ge=0, lt=1)

    @model_validator(mode="after")
    def _leave_rows_to_train_on(self) -> Self:
        if self.val + self.test >= 1:
            raise InputError(f"val ({self.val}) and test ({self.test}) leave nothing to train on")
        return self


def hold_out(owner: Array, val: float, test: float, random: np.random.Generator) -> Array:
    """The split of each row. Every client keeps at least one row to train on."""
    sizes = np.bincount(owner)[owner]
    tested = np.minimum(np.floor(sizes * test + 0.5), sizes - 1)
    held = np.minimum(tested + np.floor(sizes * val + 0.5), sizes - 1)
    place = random_ranks(owner, random)
    return np.select([place < tested, place < held], [TEST, VAL], TRAIN)


def assign_held_out_rows(
    labels: Array, owner: Array, owned_labels: Array, clients: int, random: np.random.Generator
) -> Array:
    """Owners for a source's own held-out rows, so that each client's label mix repeats its training mix.

    Each class is divided among the clients in proportion to their training rows of that class. If a share
    of those training rows has no owner, the same share of the held-out rows gets none.
    """
    classes = max(labels.max(), owned_labels.max()) + 1
    # The last "client" stands for the rows that no one holds.
    held = label_counts(np.where(owner < 0, clients, owner), owned_labels, clients + 1, classes)
    counts = [
        apportion(total, column if column.any() else held.sum(axis=1), random)
        for total, column in zip(np.bincount(labels, minlength=classes), held.T, strict=True)
    ]
    return assign_rows(labels, np.column_stack(counts)[:clients], random)


mirror = assign_held_out_rows  # its name in release 1

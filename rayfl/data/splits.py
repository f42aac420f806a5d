"""Gives each client its training, validation and test rows."""

from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from rayfl.core.errors import InputError
from rayfl.core.options import Options
from rayfl.data.dataset import TEST, TRAIN, VAL, Array
from rayfl.data.shares import apportion, assign_rows, label_counts, random_ranks, ranks_by
from rayfl.data.sources.source import ColumnName


class Fractions(Options):
    """The shares of each client's rows that are held out, and how those rows are chosen."""

    val: float = Field(0.1, ge=0, lt=1)
    test: float = Field(0.2, ge=0, lt=1)
    stratify: bool = False  # each class is held out in the same shares
    order: ColumnName | None = None  # the rows that come last in this column are held out
    column: ColumnName | None = None  # names each row's split; the shares come out of its training rows

    @model_validator(mode="before")
    @classmethod
    def _a_column_holds_out_nothing_more(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("column") is not None:
            return {"val": 0, "test": 0, **given}
        return given

    @model_validator(mode="after")
    def _leave_rows_to_train_on(self) -> Self:
        if self.val + self.test >= 1:
            raise InputError(f"val ({self.val}) and test ({self.test}) leave nothing to train on")
        return self

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.stratify and self.order is not None:
            raise InputError("stratify and order both say which rows are held out; keep one")
        if (self.stratify or self.order is not None) and not (self.val or self.test):
            raise InputError(f"{'stratify' if self.stratify else 'order'} needs a share, such as val: 0.1")
        return self


def hold_out(
    owner: Array,
    val: float,
    test: float,
    random: np.random.Generator,
    strata: Array | None = None,
    order: Array | None = None,
) -> Array:
    """The split of each row. Every client keeps at least one row to train on.

    The rows are chosen at random, evenly from the `strata`, or as the last in `order`. Their numbers are the
    same in each case.
    """
    sizes = np.bincount(owner)[owner]
    tested = np.minimum(np.floor(sizes * test + 0.5), sizes - 1)
    held = np.minimum(tested + np.floor(sizes * val + 0.5), sizes - 1)
    if strata is not None:
        is_test = _stratified_ranks(owner, strata, random) < tested
        rest = ~is_test
        split = np.where(is_test, TEST, TRAIN)
        is_val = _stratified_ranks(owner[rest], strata[rest], random) < (held - tested)[rest]
        split[rest] = np.where(is_val, VAL, TRAIN)
        return split
    # Of rows with one value in `order`, the later in the file counts as later.
    place = random_ranks(owner, random) if order is None else sizes - 1 - ranks_by(owner, order)
    return np.select([place < tested, place < held], [TEST, VAL], TRAIN)


def _stratified_ranks(owner: Array, strata: Array, random: np.random.Generator) -> Array:
    """An order of each client's rows in which every beginning has the strata in proportion.

    One row of each stratum comes first, so that a rare class is held out too. The last row of each stratum
    comes last, so that the class is still trained on.
    """
    cell = np.unique(owner * (strata.max(initial=0) + 1) + strata, return_inverse=True)[1]
    sizes = np.bincount(cell)[cell]
    place = random_ranks(cell, random)
    turn = np.select([place == sizes - 1, place == 0], [2, 0], 1) + (place + 0.5) / sizes
    return ranks_by(owner, random.random(len(owner)), turn)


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

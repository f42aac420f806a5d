"""Keeps a seeded part of a source."""

from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from rayfl.core.errors import InputError
from rayfl.core.options import Options, one_or_many
from rayfl.core.randomness import generator
from rayfl.data.dataset import SPLITS, Array, ClassName, Dataset, find_classes
from rayfl.data.shares import random_ranks


def _count_or_share(given: Any) -> Any:
    if given is None or (isinstance(given, float) and 0 < given <= 1):
        return given
    if isinstance(given, int | float) and given >= 1 and given % 1 == 0:
        return int(given)
    raise InputError(f"expected a count such as 400, or a share such as 0.1, not {given!r}")


Amount = Annotated[int | float | None, BeforeValidator(_count_or_share)]


class Subsample(Options):
    """How many of the rows that the source marks train, val and test are kept. Each is drawn on its own."""

    train: Amount = None
    val: Amount = None
    test: Amount = None
    per_class: bool = False
    classes: Annotated[tuple[ClassName, ...], one_or_many] = ()

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_for_training(cls, given: Any) -> Any:
        if given is None:
            return {}
        return {"train": given} if isinstance(given, int | float) else given

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.per_class and not (self.train or self.val or self.test):
            raise InputError("per_class needs an amount, as in {train: 400, per_class: true}")
        return self

    def keep(self, dataset: Dataset, key: str, *stream: int | str) -> Dataset:
        """The kept rows. `key` names these settings in messages, and `stream` seeds the choice."""
        if self.classes:
            dataset.require_classes(f"{key}.classes")
        if self.per_class:
            dataset.require_classes(f"{key}.per_class")
        dataset = self.of_classes(dataset, key)
        kept = np.ones(len(dataset.y), bool)
        for code, split in enumerate(SPLITS):
            amount = getattr(self, split)
            if amount is None:
                continue
            rows = dataset.split == code
            if not rows.any():
                raise InputError(
                    f"{key}.{split}: the source has no {split} rows of its own. Remove it: data.split "
                    "holds out a share of each client's rows."
                )
            groups = dataset.y[rows] if self.per_class else np.zeros(rows.sum(), np.int64)
            quotas = self._quotas(amount, np.bincount(groups), dataset.classes, f"{key}.{split}")
            kept[rows] = random_ranks(groups, generator(*stream, "subsample", split)) < quotas[groups]
        return dataset if kept.all() else dataset.take(kept)

    def of_classes(self, dataset: Dataset, key: str) -> Dataset:
        if not self.classes:
            return dataset
        chosen = find_classes(self.classes, dataset.classes, f"{key}.classes")
        if len(chosen) < 2:
            raise InputError(f"{key}.classes: name at least two")
        codes = np.full(len(dataset.classes), -1)
        codes[chosen] = np.arange(len(chosen))
        classes = tuple(dataset.classes[k] for k in chosen)
        renamed = replace(dataset, y=codes[dataset.y], classes=classes, has_class_order=True)
        return renamed.take(renamed.y >= 0)

    def _quotas(self, amount: float, available: Array, classes: tuple[str, ...], key: str) -> Array:
        if isinstance(amount, float):
            return np.maximum(np.floor(available * amount + 0.5), 1)
        short = np.flatnonzero((available > 0) & (available < amount))
        if len(short):
            subject = f"class {classes[short[0]]!r}" if self.per_class else "the source"
            raise InputError(f"{key} is {amount:,}, but {subject} has only {available[short[0]]:,} such rows")
        return np.full(len(available), amount)

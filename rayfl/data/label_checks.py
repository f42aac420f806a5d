"""Checks a source's classes and clients, once all its files and members are put together."""

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.data import limits
from rayfl.data.dataset import SPLITS, TEST, TRAIN, VAL, Array, Dataset
from rayfl.data.wording import SUMMARY_WORDS, is_integer, short_list, short_repr, similar_name_notices

_FEW_CLASSES = 10  # more may be characters, of which some are digits
# `None` and `-` are left out: they are ordinary answers, as beside `Mild` or `+`.
_NO_VALUE = (
    *("na", "n/a", "#n/a", "<na>", "nan", "null", "?", ".", "\\n", "-99", "-999", "-9999"),
    *("missing", "unknown", "unlabeled", "unlabelled", "#value!", "#div/0!", "#ref!", "#name?", "#num!"),
)


def check_classes(whole: Dataset, origin: str) -> None:
    """Refuses labels that cannot be classes. `whole` is the source before any subsample."""
    classes = len(whole.classes)
    if classes == 1 and not whole.has_class_order:
        raise InputError(f"{origin}: every sample has the label {whole.classes[0]}. Check data.label.")
    if classes > limits.CLASSES and not whole.has_class_order:
        raise InputError(
            f"{origin} has {classes:,} different labels, but the limit is {limits.CLASSES:,}. "
            "Check data.label, or set task: regression"
        )


def class_notices(dataset: Dataset, origin: str, label: str) -> list[str]:
    """Cautions about the classes. Refuses a val or test set that has none of the training classes."""
    classes = dataset.classes
    notices = []
    for split in (VAL, TEST):
        notices += _untrained_class_notices(dataset, split, origin)
    notices += similar_name_notices(classes, "classes")
    rows = len(dataset.y)
    if len(classes) > max(20, rows / 5) and not dataset.has_class_order:
        advice = (
            "To predict a number, set task: regression."
            if all(map(is_integer, classes))
            else "Check data.label."
        )
        notices.append(Caution(f"{rows:,} rows have {len(classes):,} classes. {advice}"))
    if not dataset.has_class_order and not dataset.lists("categorical", label):
        counts = np.bincount(dataset.y, minlength=len(classes))
        # Beside 0 and 1 alone, -1 is an ordinary class.
        no_value = (*_NO_VALUE, "-1") if {"0", "2"} <= set(classes) and "-2" not in classes else _NO_VALUE
        if marks := [k for k, name in enumerate(classes) if name.lower() in no_value]:
            notices.append(
                Caution(
                    f"Labels that look like empty cells are trained and scored as classes: "
                    f"{_with_counts(classes, counts, marks)}. If those rows have no label, remove them."
                )
            )
        elif _mixes_numbers_and_words(classes):
            shown = _with_counts(classes, counts, list(range(len(classes))), _FEW_CLASSES)
            notices.append(
                Caution(
                    f"The labels mix numbers and words: {shown}. If some mean the same, write them alike."
                )
            )
    return notices


def _mixes_numbers_and_words(classes: tuple[str, ...]) -> bool:
    return len(classes) <= _FEW_CLASSES and any(map(is_integer, classes)) and any(map(str.isalpha, classes))


def _untrained_class_notices(dataset: Dataset, split: int, origin: str) -> list[str]:
    classes = dataset.classes
    trained = np.bincount(dataset.y[dataset.split == TRAIN], minlength=len(classes))
    held_out = np.bincount(dataset.y[dataset.split == split], minlength=len(classes))
    untrained = np.flatnonzero((held_out > 0) & (trained == 0)).tolist()
    if not untrained:
        return []
    name = SPLITS[split]
    shown = _with_counts(classes, held_out, untrained)
    if held_out[untrained].sum() == held_out.sum():
        known = short_list(short_repr(classes[k]) for k in np.flatnonzero(trained))
        raise InputError(
            f"{origin}: no {name} label occurs in training, so no answer could be right. The {name} rows "
            f"have {shown}, and the training rows have {known}. Write the labels in one way."
        )
    return [
        Caution(
            f"{held_out[untrained].sum():,} of {held_out.sum():,} {name} rows have a label that no training "
            f"row has, so no model learns it: {shown}."
        )
    ]


def class_count_notice(dataset: Dataset, trained: Array) -> str:
    counts = np.bincount(dataset.y[trained], minlength=len(dataset.classes))
    shown = _with_counts(dataset.classes, counts, list(range(len(counts))), 10)
    return f"Classes, with their numbers of training rows: {shown}."


def client_notices(names: Array) -> list[str]:
    """Cautions about the ids of a source's own clients."""
    ids = names.tolist()
    notices = similar_name_notices(ids, "clients")
    if odd := [name for name in ids if name.lower() in _NO_VALUE or SUMMARY_WORDS.fullmatch(name)]:
        shown = short_list(map(short_repr, odd))
        notices.append(Caution(f"These look like empty cells or sums, but are taken as clients: {shown}."))
    return notices


def _with_counts(classes: tuple[str, ...], counts: Array, chosen: list[int], most: int = 5) -> str:
    return short_list((f"{short_repr(classes[k])} ({counts[k]:,})" for k in chosen), most)

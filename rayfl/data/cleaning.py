"""What `data.classes` and `data.missing` do to a source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rayfl.core.errors import InputError
from rayfl.data.array_fields import plain_columns
from rayfl.data.dataset import Array, ClassName, Dataset, find_classes
from rayfl.data.features import MISSING
from rayfl.data.wording import short_list

_WORDS_FOR_EMPTY = set(MISSING) - {"none", "-"}  # those two are ordinary answers, as beside `mild` or `+`


def with_merged_classes(dataset: Dataset, merged: Mapping[str, Sequence[ClassName]]) -> Dataset:
    """`merged` has the source's labels for each new class."""
    dataset.require_classes("data.classes")
    listed = find_classes([one for own in merged.values() for one in own], dataset.classes, "data.classes")
    if unlisted := [repr(name) for place, name in enumerate(dataset.classes) if place not in listed]:
        raise InputError(f"data.classes must list every label, but lacks {short_list(unlisted)}")
    codes = np.zeros(len(dataset.classes), np.int64)
    codes[listed] = np.repeat(np.arange(len(merged)), [len(own) for own in merged.values()])
    return replace(dataset, y=codes[dataset.y], classes=tuple(merged), has_class_order=True)


def without_incomplete_rows(dataset: Dataset) -> Dataset:
    if not (columns := plain_columns(dataset.x)):
        raise InputError("data.missing applies to the columns of a table, which these samples are not")
    empty = {name: _is_empty(dataset.x[name]) for name in columns}
    is_dropped = np.any(list(empty.values()), axis=0)
    counts = short_list(f"{name!r} ({own.sum():,})" for name, own in empty.items() if own.any())
    if is_dropped.all():
        raise InputError(f"data.missing is drop, but every row has an empty cell: {counts}. See data.ignore.")
    if not is_dropped.any():
        return dataset
    note = f"{is_dropped.sum():,} of {len(is_dropped):,} rows are left out for their empty cells: {counts}."
    return replace(dataset.take(~is_dropped), notes=(*dataset.notes, note))


def _is_empty(values: Array) -> Array:
    if values.dtype.hasobject:
        return np.array([word.lower() in _WORDS_FOR_EMPTY for word in values])
    return np.isnan(values)

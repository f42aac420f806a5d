"""Looks for signs that a source's own clients wrote their data in different ways, or hold the same rows."""

import numpy as np

from rayfl.core.notices import Caution
from rayfl.data.array_fields import array_fields, plain_columns
from rayfl.data.dataset import Array, Dataset
from rayfl.data.wording import short_list, short_repr

_ENOUGH_ROWS = 20  # a client with fewer shows any of these patterns by chance
_MOST_CLIENTS = 100  # more are devices or people, whose data one program wrote
_MOST_COLUMNS = 100
_OTHER_UNIT = 5  # the ratio of two medians


def disagreement_notices(dataset: Dataset, owner: Array, names: Array) -> list[str]:
    """`owner` is each row's index into `names`, or -1."""
    if not 1 < len(names) <= _MOST_CLIENTS:
        return []
    rows = {name: np.flatnonzero(owner == client) for client, name in enumerate(names.tolist())}
    rows = {name: own for name, own in rows.items() if len(own) >= _ENOUGH_ROWS}
    if len(rows) < 2:
        return []
    notices = []
    if dataset.classes and not dataset.has_class_order and not dataset.holds_instructions:
        notices += _coding_notices(dataset, rows)
    if columns := plain_columns(dataset.x)[:_MOST_COLUMNS]:
        notices += _unit_notices(dataset.x, columns, rows)
        if not array_fields(dataset.x):
            labels = dataset.y.reshape(len(dataset.y), -1).T[:_MOST_COLUMNS]
            notices += _copy_notices([*(dataset.x[name] for name in columns), *labels], rows)
    return notices


def _coding_notices(dataset: Dataset, rows: dict[str, Array]) -> list[str]:
    """Two lists of classes of one length, as 0/1 beside 1/2, may be two codings of the same classes."""
    holders: dict[tuple[int, ...], list[str]] = {}
    for name, own in rows.items():
        holders.setdefault(tuple(np.unique(dataset.y[own]).tolist()), []).append(name)
    lengths = set(map(len, holders))
    if len(holders) != 2 or len(lengths) > 1 or lengths == {1}:
        return []
    first, second = (
        f"{short_list(short_repr(dataset.classes[label]) for label in labels)} at {short_list(clients, 3)}"
        for labels, clients in holders.items()
    )
    return [
        Caution(f"The labels are {first}, but {second}. If they mean the same classes, write them alike.")
    ]


def _unit_notices(table: Array, columns: tuple[str, ...], rows: dict[str, Array]) -> list[str]:
    """A column whose varied values at one client are all far below those at another."""
    for column in columns:
        if table.dtype[column].hasobject:
            continue
        values = {name: table[column][own[:: max(len(own) // 1000, 1)]] for name, own in rows.items()}
        values = {name: own[~np.isnan(own)] for name, own in values.items()}
        values = {name: own for name, own in values.items() if len(np.unique(own)) >= _ENOUGH_ROWS / 2}
        if len(values) < 2:
            continue
        medians = {name: np.median(own) for name, own in values.items()}
        low, *_, high = sorted(medians, key=medians.__getitem__)
        is_count = (np.diff(values[low]) > 0).all()
        is_apart = values[low].max() < values[high].min() and 0 < _OTHER_UNIT * medians[low] < medians[high]
        # Another unit scales the spread too. A meter that only stands at another level does not.
        is_scaled = _OTHER_UNIT / 2 * values[low].std() < values[high].std()
        if is_apart and is_scaled and not is_count:
            return [
                Caution(
                    f"The column {column!r} is about {medians[low]:.3g} at {low}, but about "
                    f"{medians[high]:.3g} at {high}. Check its unit."
                )
            ]
    return []


def _copy_notices(columns: list[Array], rows: dict[str, Array]) -> list[str]:
    """A folder may hold a copy of one client's file, or a file with the rows of all."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        if values.dtype.hasobject:
            bits = np.fromiter(map(hash, values), np.int64, len(values)).view(np.uint64)
        else:
            bits = values.astype(np.float64).view(np.uint64)
        keys = (keys ^ bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    distinct = {name: np.unique(keys[own]) for name, own in rows.items()}
    # Where a client's own rows repeat, the columns have too few values to tell.
    if any(len(distinct[name]) < 0.9 * len(own) for name, own in rows.items()):
        return []
    found, holders = np.unique(np.concatenate(list(distinct.values())), return_counts=True)
    copied = [name for name, own in distinct.items() if (holders[np.searchsorted(found, own)] > 1).all()]
    if not copied:
        return []
    return [
        Caution(
            f"Each row of these clients is also another client's: {short_list(copied)}. Test rows may then "
            "be trained on. Remove any copy, and any file that has the rows of all clients."
        )
    ]

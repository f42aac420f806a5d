"""Turns a table's records into a model's inputs. The encoding is fitted on the training rows only.

Records are a structured array. A field holds float64, with NaN for an empty cell, or `str` objects.
array_fields.py has the fields with an array for each sample.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.data import limits
from rayfl.data.array_fields import joined_fields, plain_columns
from rayfl.data.wording import normalize_name, short_list, similar_name_notices, with_one_spelling

# In a column of numbers, these stand for an empty cell.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "\\n", "nan", "null", "none", "?", "-", ".")
_ADVICE = "Rename it, or list it in data.ignore."


def records(columns: dict[str, NDArray[Any]]) -> NDArray[Any]:
    rows = len(next(iter(columns.values())))
    result = np.empty(rows, [(name, values.dtype) for name, values in columns.items()])
    for name, values in columns.items():
        result[name] = values
    return result


def join_records(tables: Sequence[tuple[str, NDArray[Any]]]) -> NDArray[Any]:
    """Columns are matched by name. A column that is empty in one table takes its type from the others."""
    first_origin, first_table = tables[0]
    names = first_table.dtype.names or ()
    pieces: dict[str, list[tuple[str, NDArray[Any]]]] = {name: [] for name in names}
    for origin, table in tables:
        own = table.dtype.names or ()
        unmatched = {normalize_name(name): name for name in own if name not in pieces}
        for name in names:
            found = name if name in own else unmatched.pop(normalize_name(name), None)
            if found is None:
                raise InputError(f"{origin} has no input column {name!r}, but {first_origin} has. {_ADVICE}")
            pieces[name].append((origin, table[found]))
        if unmatched:
            raise InputError(
                f"{first_origin} has no input column {min(unmatched.values())!r}, but {origin} has. {_ADVICE}"
            )
    return records({name: _join_column(name, parts) for name, parts in pieces.items()})


def _join_column(name: str, pieces: list[tuple[str, NDArray[Any]]]) -> NDArray[Any]:
    with_lists = [origin for origin, values in pieces if values.dtype.names]
    if len(with_lists) == len(pieces):
        return joined_fields([values for _, values in pieces])
    if with_lists:
        other = next(origin for origin, values in pieces if not values.dtype.names)
        raise InputError(f"the column {name!r} holds lists in {with_lists[0]}, but single values in {other}")
    with_values = [(origin, values) for origin, values in pieces if _has_values(values)]
    with_text = [origin for origin, values in with_values if values.dtype == object]
    with_numbers = [origin for origin, values in with_values if values.dtype != object]
    if with_text and with_numbers:
        raise InputError(
            f"the column {name!r} holds text in {with_text[-1]}, but numbers in {with_numbers[-1]}. "
            "If they are categories, list it in data.categorical."
        )
    dtype = np.dtype(np.float64 if with_numbers else object)
    empty = np.nan if with_numbers else ""
    columns = [
        values if values.dtype == dtype else np.full(len(values), empty, dtype) for _, values in pieces
    ]
    return np.concatenate(columns if with_numbers else with_one_spelling(columns))


def _has_values(values: NDArray[Any]) -> bool:
    if values.dtype == object:
        return any(word.lower() not in MISSING for word in values)
    return not np.isnan(values).all()


def encode(
    table: NDArray[Any], trained: NDArray[np.bool], whose: str = "the"
) -> tuple[NDArray[Any], dict[str, Any], list[str]]:
    """The plain columns as float32 inputs, the encoding as plain data, and the notices.

    `whose` tells the notices whose training rows scale the numbers.
    """
    names = plain_columns(table)
    fitted = {name: _fit(name, table[name][trained]) for name in names}
    features = [feature for own in fitted.values() for feature in own]
    if not features:
        raise InputError(f"data.input: no training row has a value in {short_list(map(repr, names))}")
    limits.require_memory(
        4 * len(table) * len(features), f"{len(table):,} rows of {len(features):,} features"
    )
    x = np.zeros((len(table), len(features)), np.float32)
    start = 0
    for name, own in fitted.items():
        if own and table.dtype[name].hasobject:
            codes = _codes(table[name], own)
            x[codes >= 0, start + codes[codes >= 0]] = 1
        elif own:
            x[:, start] = scaled(table[name], own[0])
        start += len(own)
    return x, {"features": features}, _notices(table, fitted, int((~trained).sum()), whose)


def _fit(name: str, values: NDArray[Any]) -> list[dict[str, Any]]:
    """A column's features: one for numbers, one for each category of text, and none if it is empty."""
    plain = {"column": name, "category": None, "fill": None, "mean": 0.0, "std": 1.0}
    if not _has_values(values):
        return []
    if values.dtype == object:
        categories = sorted(set(values))
        if len(categories) > limits.CATEGORIES:
            raise InputError(
                f"the column {name!r} has {len(categories):,} categories, but the limit is "
                f"{limits.CATEGORIES:,}. If it holds ids or dates, list it in data.ignore. For free text, "
                "set data.text."
            )
        return [plain | {"category": category} for category in categories]
    fill = float(np.nanmedian(values))
    filled = np.where(np.isnan(values), fill, values)
    if filled.min() == filled.max():
        # The computed mean of a constant column can be off by a rounding error, which scaling would magnify.
        return [plain | {"fill": fill, "mean": fill}]
    return [plain | {"fill": fill, "mean": float(filled.mean()), "std": float(filled.std()) or 1.0}]


def _codes(values: NDArray[Any], features: list[dict[str, Any]]) -> NDArray[Any]:
    places = {feature["category"]: place for place, feature in enumerate(features)}
    return np.fromiter((places.get(word, -1) for word in values), np.int64, len(values))


def scaled(values: NDArray[Any], feature: dict[str, Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        filled = np.where(np.isnan(values), feature["fill"], values)
        result = ((filled - feature["mean"]) / feature["std"]).astype(np.float32)
    if np.isinf(result).any():
        raise InputError(
            f"the column {feature['column']!r} has {values[np.isinf(result)][0]}, which is too far from its "
            "training values to be scaled"
        )
    return result


def _notices(
    table: NDArray[Any], fitted: dict[str, list[dict[str, Any]]], held_out: int, whose: str
) -> list[str]:
    text = {name: own for name, own in fitted.items() if own and table.dtype[name].hasobject}
    numeric = [name for name, own in fitted.items() if own and name not in text]
    unseen = {name: (_codes(table[name], own) < 0).sum() for name, own in text.items()}
    counts = {
        "Categorical columns, with their numbers of categories": {
            name: len(own) for name, own in text.items()
        },
        "Empty cells filled with the training median": {
            name: np.isnan(table[name]).sum() for name in numeric
        },
        "Empty cells taken as a category": {name: (table[name] == "").sum() for name in text},
        "Cells whose category no training row has, which set no feature": unseen,
    }
    notices = []
    if numeric:
        notices.append(
            f"Numeric columns, standardized on {whose} training rows: {short_list(map(repr, numeric))}."
        )
    for topic, by_column in counts.items():
        if shown := [f"{name!r} ({count:,})" for name, count in by_column.items() if count]:
            notice = f"{topic}: {short_list(shown, 20)}."
            is_suspect = by_column is unseen and max(unseen.values()) >= max(3, held_out / 5)
            notices.append(Caution(notice) if is_suspect else notice)
    if unused := [repr(name) for name, own in fitted.items() if not own]:
        notices.append(f"Columns left out, since no training row has a value: {short_list(unused)}.")
    for name in text:
        notices += similar_name_notices(sorted(set(table[name])), f"categories of {name!r}")
    return notices

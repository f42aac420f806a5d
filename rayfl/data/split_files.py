"""A federation's split as JSON: lists of row numbers by client, perhaps under train, val and test."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rayfl.core.errors import InputError, reading
from rayfl.data import limits
from rayfl.data.dataset import SPLIT_WORDS, SPLITS, Array
from rayfl.data.federation import Rows
from rayfl.data.parts import unique_values
from rayfl.data.wording import is_integer

_FORMS = 'Write {"CLIENT": [ROW, ...], ...}, or one such mapping under each of "train", "val" and "test".'
_BYTES_IN_MEMORY = 10  # for each byte of the file, while its numbers are Python's objects

Lists = dict[tuple[int | None, str], Any]  # by split and client


class ListedRows(NamedTuple):
    """The arrays but `names` have an entry for each listed row: by split, then by client, then as listed."""

    names: Array
    rows: Array
    owner: Array
    split: Array | None  # None if the file names no splits
    splits: frozenset[int]  # those that it names, even with no rows


def read_split_file(path: Path, length: int) -> ListedRows:
    """`length` is the number of rows that the source has."""
    if not path.is_file():
        raise InputError(f"data.partition: there is no file {path}")
    limits.require_memory(_BYTES_IN_MEMORY * path.stat().st_size, path)
    with reading(path, "JSON"):
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeated_keys)
    lists, splits = _lists_in(content, path)
    if not lists:
        raise InputError(f"{path} lists no client. {_FORMS}")
    names = unique_values(np.array([client for _, client in lists]))[0].tolist()  # as for a client column
    index = {name: number for number, name in enumerate(names)}
    keys = sorted(lists, key=lambda key: (key[0] or 0, index[key[1]]))
    parts = [_row_numbers(lists[key], length, f"{path}: {_place(key)}") for key in keys]
    sizes, rows = list(map(len, parts)), np.concatenate(parts)
    if (counts := np.bincount(rows, minlength=1)).max() > 1:
        first, second = np.repeat(np.arange(len(keys)), sizes)[rows == counts.argmax()][:2]
        where = f"twice for {_place(keys[first])}"
        if first != second:
            where = f"for {_place(keys[first])} and for {_place(keys[second])}"
        advice = " If the source has a test set, its rows are numbered after the training rows."
        raise InputError(
            f"{path} lists row {counts.argmax()} {where}. A row has one client and one split."
            + (advice if keys[first][0] != keys[second][0] else "")
        )
    owner = np.repeat([index[client] for _, client in keys], sizes)
    split = np.repeat([code or 0 for code, _ in keys], sizes) if splits else None
    return ListedRows(np.array(names), rows, owner, split, splits)


def split_file_text(names: Array, splits: Mapping[str, Rows], source_rows: Array) -> str:
    """With a line for each client. `source_rows` has each row's number in the source."""
    blocks = []
    for split, rows in splits.items():
        lines = (
            f"    {json.dumps(name)}: {json.dumps(source_rows[rows.of(client)].tolist())}"
            for client, name in enumerate(names.tolist())
        )
        blocks.append(f'  "{split}": {{\n' + ",\n".join(lines) + "\n  }")
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(f"it has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return content


def _lists_in(content: Any, path: Path) -> tuple[Lists, frozenset[int]]:
    """And the splits that the file names. They may stand outside the clients, or inside each."""
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no mapping. {_FORMS}")
    is_by_split = all(key.lower() in SPLIT_WORDS for key in content)
    if not any(isinstance(value, dict) for value in content.values()):
        if content and is_by_split:
            raise InputError(f"{path} has splits, but no clients in them. {_FORMS}")
        return {(None, client): rows for client, rows in content.items()}, frozenset()
    lists: Lists = {}
    for outer, inside in content.items():
        if not isinstance(inside, dict):
            raise InputError(f"{path}: {outer!r} holds no mapping, but another key does. {_FORMS}")
        for inner, rows in inside.items():
            word, client = (outer, inner) if is_by_split else (inner, outer)
            if word.lower() not in SPLIT_WORDS:
                odd = next(key for key in content if key.lower() not in SPLIT_WORDS)
                raise InputError(f"{path}: neither {odd!r} nor {inner!r} is a split. {_FORMS}")
            if (key := (SPLIT_WORDS[word.lower()], client)) in lists:
                raise InputError(f"{path} has two lists for {_place(key)}")
            lists[key] = rows
    words = content if is_by_split else (word for inside in content.values() for word in inside)
    return lists, frozenset(SPLIT_WORDS[word.lower()] for word in words)


def _row_numbers(listed: Any, length: int, origin: str) -> Array:
    if not isinstance(listed, list):
        raise InputError(f"{origin} has no list of row numbers. {_FORMS}")
    listed = [
        int(row) if isinstance(row, str) and len(row) < 20 and is_integer(row) else row for row in listed
    ]
    for row in listed:
        if type(row) not in (int, float) or row % 1 != 0:
            raise InputError(f"{origin} lists {json.dumps(row)[:40]}, which is no row number")
        if not 0 <= row < length:
            raise InputError(f"{origin} lists row {row}, but the source's rows are 0 to {length - 1}")
    return np.array(listed, np.int64)


def _place(key: tuple[int | None, str]) -> str:
    split, client = key
    return f"client {client!r}" if split is None else f"client {client!r} under {SPLITS[split]}"

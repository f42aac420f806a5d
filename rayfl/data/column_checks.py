"""Looks for input columns of a table that would make a score misleading.

Nothing here changes a value. A column that the user lists in `data.input` or `data.categorical` is meant, and
is spared the checks that only guess at that.
"""

import re

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.data.array_fields import array_fields, plain_columns
from rayfl.data.dataset import SPLIT_WORDS, SPLITS, TEST, TRAIN, VAL, Array, Dataset
from rayfl.data.features import MISSING
from rayfl.data.wording import short_list, short_repr

_ENOUGH_ROWS = 20  # fewer show any of these patterns by chance
_SAMPLED_ROWS = 5_000
# As pandas, R and Spark name an index that was saved and read again.
_INDEX_NAME = re.compile(r"(?i)unnamed: ?\d+(\.\d+)?|\.\.\.\d+|level_\d|__index_level_\d__|_c0")
_ID_NAME = re.compile(
    r"(?i:(.*[ _.])?id|index|idx|row([ _.]?(number|num|no|names))?|n[or]\.?|#)|.*[a-z]I[Dd]"
)
_PERSON_NAME = re.compile(r"(?i)patient|subject|participant|person|customer|user")
_SENTENCE_WORDS = 5
_CODES_FOR_EMPTY = (-9, -99, -999, -9999, -99999, 999, 9999, 99999, 999999)


def row_number_notices(whole: Dataset) -> list[str]:
    """`whole` has all the source's rows, in their order."""
    found = [
        repr(name)
        for name in plain_columns(whole.x)
        if not whole.lists("input", name) and _numbers_rows(name, whole.x[name], whole.y)
    ]
    if not found:
        return []
    return [
        Caution(
            f"Inputs that look like row numbers or ids: {short_list(found)}. If the rows were sorted, they "
            "give the label away. List them in data.ignore, or in data.input if they are meant."
        )
    ]


def _numbers_rows(name: str, values: Array, y: Array) -> bool:
    if values.dtype.hasobject or not (values == values.round()).all():
        return False
    if _INDEX_NAME.fullmatch(name):
        return True
    if _ID_NAME.fullmatch(name) and len(np.unique(values)) >= min(_ENOUGH_ROWS, max(len(values), 5)):
        return True
    if np.ptp(values) < _ENOUGH_ROWS - 1:
        return False
    steps = np.diff(values)
    # The count may start again in each file, or skip rows that were removed. An hour of the day does neither.
    runs_on = max((steps == 1).mean(), (steps == -1).mean()) >= 0.8 and np.ptp(values) >= len(values) / 20
    is_shuffled_count = np.ptp(values) == len(values) - 1 and len(np.unique(values)) == len(values)
    # Record numbers and time stamps have gaps. They do harm where the rows are sorted by their labels.
    only_rises = len(values) >= _ENOUGH_ROWS and (steps > 0).all()
    follows_label = only_rises and y.dtype.kind != "f" and np.count_nonzero(np.diff(y)) < len(np.unique(y))
    return bool(runs_on or is_shuffled_count or follows_label)


def column_notices(dataset: Dataset, split: Array) -> list[str]:
    """Cautions about the input columns. `split` is each row's final split."""
    trained = np.flatnonzero(split == TRAIN)
    sampled = trained[np.linspace(0, len(trained) - 1, min(len(trained), _SAMPLED_ROWS)).astype(np.int64)]
    notices = []
    telling = []
    is_by_column = dataset.y.ndim == 1 or dataset.label_columns
    labels = list(dataset.y[sampled].reshape(len(sampled), -1).T) if is_by_column else []
    for name in plain_columns(dataset.x):
        values = dataset.x[name]
        if values.dtype.hasobject:
            notices += _text_notices(name, values[trained], dataset)
        else:
            notices += _empty_code_notices(f"The column {name!r}", values[sampled])
            notices += _other_scale_notices(name, values, sampled, dataset.split)
        if any(_gives_label(values[sampled], y) for y in labels):
            telling.append(repr(name))
    if not dataset.classes:
        notices += [notice for y in labels for notice in _empty_code_notices("The label", y)]
    if len(notices) > 5:
        notices[5:] = [Caution(f"There are {len(notices) - 5:,} more such cautions about columns.")]
    if telling:
        notices.append(
            Caution(
                f"Inputs that alone give the label of every training row: {short_list(telling)}. If they "
                "are copies or results of the label, list them in data.ignore."
            )
        )
    return notices + ([] if array_fields(dataset.x) else _repeated_row_notices(dataset.x, split, sampled))


def _text_notices(name: str, values: Array, dataset: Dataset) -> list[str]:
    words = [word for word in values if word.lower() not in MISSING]
    distinct = set(words)
    is_category = dataset.lists("categorical", name)
    if len(distinct) >= _ENOUGH_ROWS / 2 and len(distinct) > len(words) / 2:
        # Ids or names beside other inputs only add noise. Sentences, or the only input, were meant to count.
        are_sentences = np.median([len(word.split()) for word in words[:_SAMPLED_ROWS]]) >= _SENTENCE_WORDS
        must_count = not is_category and bool(are_sentences or len(dataset.x.dtype.names or ()) == 1)
        return _free_text_notices(name, words, len(values), must_count)
    if is_category or dataset.lists("input", name):
        return []
    if len(distinct) >= _ENOUGH_ROWS and (_ID_NAME.fullmatch(name) or _PERSON_NAME.fullmatch(name)):
        return [
            Caution(
                f"The input {name!r} looks like an id, by which a model can recall labels. Name it in "
                "data.group or data.ignore, or in data.categorical if it is meant."
            )
        ]
    if {"train"} <= {word.lower() for word in distinct} <= SPLIT_WORDS.keys() and len(distinct) > 1:
        return [
            Caution(
                f"The column {name!r} names splits, but it is an input, and the rows are split anew. To use "
                f"its splits, set data.split: {name}"
            )
        ]
    return []


def _free_text_notices(name: str, words: list[str], rows: int, must_count: bool) -> list[str]:
    distinct = len(set(words))
    problem = (
        f"the column {name!r} has {distinct:,} different values in {len(words):,} training rows, such as "
        f"{short_repr(words[0])}. Each would be a category of its own, which tells nothing about other rows. "
        "If it holds names or ids, list it in data.ignore. To learn from free text, set data.text."
    )
    if distinct >= max(_ENOUGH_ROWS, 0.9 * len(words), rows / 2) and must_count:
        raise InputError(f"{problem} If they are categories, list it in data.categorical.")
    return [Caution(problem[0].upper() + problem[1:])]


def _empty_code_notices(subject: str, values: Array) -> list[str]:
    values = values[~np.isnan(values)]
    if len(values) < _ENOUGH_ROWS:
        return []
    for code in {values.min(), values.max()}.intersection(_CODES_FOR_EMPTY):
        others = values[values != code]
        if not len(others):
            continue
        stands_apart = abs(others - code).min() > 2 * np.ptp(others) > 0
        if stands_apart or code < 0 <= others.min() < others.max():
            return [
                Caution(
                    f"{subject} has {code:.0f}, apart from its other values, and it is read as a "
                    "number. If it stands for a missing value, empty those cells or remove their rows."
                )
            ]
    return []


def _other_scale_notices(name: str, values: Array, sampled: Array, own_split: Array) -> list[str]:
    """A source's own val or test file may lack a column's values, or have them in another unit."""
    trained = values[sampled]
    trained = trained[~np.isnan(trained)]
    if len(trained) < max(_ENOUGH_ROWS, len(sampled) / 2):
        return []
    for split in (VAL, TEST):
        own = values[own_split == split]
        if len(own) < 5:
            continue
        own = own[~np.isnan(own)]
        if not len(own):
            return [Caution(f"The column {name!r} is empty in every {SPLITS[split]} row.")]
        is_apart = own.min() > trained.max() or own.max() < trained.min()
        if is_apart and abs(np.median(own) - trained.mean()) > 4 * trained.std() > 0:
            return [
                Caution(
                    f"The column {name!r} is about {np.median(trained):.3g} in training, but about "
                    f"{np.median(own):.3g} in the {SPLITS[split]} rows. Check its unit and its name."
                )
            ]
    return []


def _gives_label(values: Array, y: Array) -> bool:
    if len(y) < _ENOUGH_ROWS:
        return False
    if y.dtype.kind == "f":
        if values.dtype.hasobject or np.isnan(values).any() or not (np.ptp(values) and np.ptp(y)):
            return False
        return bool(abs(np.corrcoef(values, y)[0, 1]) > 0.99999)
    codes = _codes(values)
    distinct = codes.max() + 1
    has_two_real_classes = len(y) - np.bincount(y).max() >= 5
    pairs = len(np.unique(codes * (y.max() + 1) + y))
    return bool(has_two_real_classes and pairs == distinct <= len(y) / 5)


def _codes(values: Array) -> Array:
    if not values.dtype.hasobject:
        return np.unique(values, return_inverse=True)[1]
    places: dict[str, int] = {}
    return np.fromiter((places.setdefault(word, len(places)) for word in values), np.int64, len(values))


def _chance_of_match(values: Array) -> float:
    """The share of all pairs of rows that have the same value."""
    counts = np.bincount(_codes(values))
    return float((counts * (counts - 1)).sum() / (len(values) * (len(values) - 1)))


def _repeated_row_notices(table: Array, split: Array, sampled: Array) -> list[str]:
    """Copies of training rows among the test rows, where the columns are too varied for chance."""
    tested, trained = split == TEST, split == TRAIN
    names = table.dtype.names or ()
    if tested.sum() < _ENOUGH_ROWS / 2 or len(sampled) < _ENOUGH_ROWS:
        return []
    matches = [_chance_of_match(table[name][sampled]) for name in names]
    # Columns may depend on each other, so some must be varied by themselves.
    if trained.sum() * np.prod(matches) > 0.001 or min(matches) > 0.1:
        return []
    keys = np.zeros(len(table), np.int64)
    for name in np.array(names)[np.argsort(matches)]:
        keys = _codes(keys * len(table) + _codes(table[name]))
        copies = np.isin(keys[tested], keys[trained]).sum()
        if copies < max(5, tested.sum() / 10):
            return []
    return [
        Caution(
            f"{copies:,} of {tested.sum():,} test rows have the same inputs as a training row, so test "
            "scores may be too good. Remove repeated rows, or keep them together with data.group."
        )
    ]

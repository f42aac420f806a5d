"""Samples as a source gives them, before they are assigned to clients."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import StrictInt, StrictStr

from rayfl.core.errors import InputError, suggest
from rayfl.data.array_fields import array_field, array_fields
from rayfl.data.features import join_records, records
from rayfl.data.images import are_pictures, pictures
from rayfl.data.parts import (
    Part,
    blank_values,
    checked_column,
    checked_inputs,
    concatenate_column,
    concatenate_labels,
    numeric_labels,
    unique_values,
)
from rayfl.data.tokens import Unit
from rayfl.data.unread import UnreadArray, is_large
from rayfl.data.wording import normalize_name

Array = NDArray[Any]
ClassName = StrictInt | StrictStr
SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
SPLIT_WORDS = {"train": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "test": TEST}


@dataclass(frozen=True)
class Dataset:
    # Until they are decoded, large inputs are an `UnreadArray`.
    x: Array  # uint8 images as (samples, channels, height, width), float32, `Picture`s, records, or texts
    y: Array  # int64 indices into `classes`; or else float32, as one number or an array for each sample
    classes: tuple[str, ...]
    split: Array  # TRAIN, VAL or TEST; rows that the source does not mark are TRAIN
    client: Array | None = None  # natural client ids
    attribute: Array | None = None  # a property besides the label, which the `spurious` partition reads
    member: Array | None = None  # in a join: indices into `members`
    members: tuple[str, ...] = ()
    group: Array | None = None  # rows with the same number go to the same client and split
    notes: tuple[str, ...] = ()
    unowned: Array | None = None  # whether a row is from a val or test file that names no clients
    order: Array | None = None  # the column `data.split.order`, as numbers or text
    group_id: Array | None = None  # each row's group as the source names it
    has_class_order: bool = False  # whether the source or the user listed the classes
    # Pairs of a key, such as `ignore`, and a column that the user lists under it, as `normalize_name` has it.
    listed: frozenset[tuple[str, str]] = frozenset()
    row: Array | None = None  # each row's number in the whole source, once that has been loaded
    label_columns: tuple[str, ...] = ()  # if there are several
    text_unit: Unit | None = None  # the tokens that suit its text, if the source knows

    @classmethod
    def of(cls, train: Part, val: Part | None = None, test: Part | None = None) -> "Dataset":
        return cls.of_parts(
            [(code, part) for code, part in ((TRAIN, train), (VAL, val), (TEST, test)) if part]
        )

    @classmethod
    def of_parts(cls, coded: Sequence[tuple[int, Part]], targets: bool = False) -> "Dataset":
        """Check and join a source's files, each with its split. With `targets`, labels are numbers."""
        parts = [part for _, part in coded]
        x = concatenate([(part.origin, checked_inputs(part)) for part in parts])
        split = np.concatenate([_split(part, code) for code, part in coded])
        classes: tuple[str, ...] = ()
        has_class_order = False
        if targets:
            y = concatenate_labels([(part.origin, numeric_labels(part)) for part in parts])
        else:
            y, classes, has_class_order = _class_indices(parts, split)
        client, unowned, client_notes = _clients(parts, split)
        group_id = None if parts[0].group is None else concatenate_column(parts, "group")
        starts = np.cumsum([0, *(len(part.x) for part in parts)])

        def place_of_group(row: int) -> str:
            part = np.searchsorted(starts, row, side="right") - 1
            return parts[part].place(row - starts[part], "group")

        return cls(
            x,
            y,
            classes,
            split,
            client,
            attribute=None if parts[0].attribute is None else concatenate_column(parts, "attribute"),
            group=None if group_id is None else group_numbers(group_id, split, place_of_group),
            notes=(*dict.fromkeys(note for part in parts for note in part.notes), *client_notes),
            unowned=unowned,
            order=None if parts[0].order is None else _order(parts, split),
            group_id=group_id,
            has_class_order=has_class_order,
            listed=frozenset().union(*(part.listed for part in parts)),
            label_columns=parts[0].label_columns,
            text_unit=parts[0].text_unit,
        )

    @property
    def holds_instructions(self) -> bool:
        return are_instructions(self.x)

    def lists(self, key: str, column: str) -> bool:
        return (key, normalize_name(column)) in self.listed

    def require_classes(self, key: str) -> None:
        if not self.classes:
            kind = "a regression are numbers" if self.y.ndim == 1 else "this task are several for each sample"
            raise InputError(f"{key} needs classes, but the labels of {kind}")

    def classes_or_deciles(self) -> Array:
        """Each row's class, or for a regression the decile of its label among the training labels.

        Rows with several labels are all in class 0.
        """
        if self.classes:
            return self.y
        if self.y.ndim > 1:
            return np.zeros(len(self.y), np.int64)
        return np.searchsorted(np.quantile(self.y[self.split == TRAIN], np.arange(1, 10) / 10), self.y)

    def has_client(self) -> Array:
        return np.ones(len(self.y), bool) if self.unowned is None else ~self.unowned

    def take(self, rows: Array | slice) -> "Dataset":
        columns = {n: value for n, value in vars(self).items() if isinstance(value, np.ndarray | UnreadArray)}
        return replace(self, **{name: column[rows] for name, column in columns.items()})  # type: ignore[arg-type]


def are_instructions(x: Array) -> bool:
    """Whether a sample is three strings: an instruction, an input and an answer. Other text has fewer."""
    return x.dtype.kind == "T" and x.shape[1] == 3


def find_classes(names: Sequence[ClassName], classes: Sequence[str], key: str) -> list[int]:
    """The indices of classes that the user names. Where no class is a number, a number is a position."""
    numbered = any(name.lstrip("-").isdigit() for name in classes)
    found = []
    for name in names:
        if str(name) in classes:
            found.append(classes.index(str(name)))
        elif isinstance(name, int) and not numbered and 0 <= name < len(classes):
            found.append(name)
        else:
            hint = suggest(name if isinstance(name, str) else "", classes)
            raise InputError(f"{key}: the {len(classes)} classes do not include {name!r}. {hint}")
        if found[-1] in found[:-1]:
            raise InputError(f"{key} names the class {name!r} twice")
    return found


def concatenate(inputs: Sequence[tuple[str, Array]]) -> Array:
    """Joins several files' inputs. Images that differ in shape become `Picture`s, which `decode` resizes."""
    inputs = _as_sequences(inputs)
    first_origin, first = inputs[0]
    if all(x.dtype.names for _, x in inputs):
        return join_records(inputs) if len(inputs) > 1 else first
    for origin, x in inputs:
        if (x.shape[1:], x.dtype) == (first.shape[1:], first.dtype):
            continue
        if all(x.dtype in (np.uint8, object) for _, x in inputs):
            return np.concatenate(
                [x if are_pictures(x) else pictures(np.asarray(x), origin) for origin, x in inputs]
            )
        raise InputError(f"{origin} has {_describe(x)}, but {first_origin} has {_describe(first)}")
    arrays = [x for _, x in inputs]
    return UnreadArray.joined(arrays).stand_in() if any(map(is_large, arrays)) else np.concatenate(arrays)


def _as_sequences(inputs: Sequence[tuple[str, Array]]) -> Sequence[tuple[str, Array]]:
    """If one file has sequences of unequal length, the arrays of the others are sequences too."""
    ragged = next((x for _, x in inputs if len(x.dtype.names or ()) == 1 and array_fields(x)), None)
    if ragged is None:
        return inputs
    [name] = array_fields(ragged)
    return [
        (origin, records({name: array_field(np.asarray(x))}) if x.dtype.kind in "biuf" else x)
        for origin, x in inputs
    ]


def _describe(x: Array) -> str:
    if x.dtype.kind == "T":
        return "instructions" if are_instructions(x) else f"{x.shape[1]} text for each sample"
    if x.dtype.names:
        return "the columns of a table"
    return "image files" if are_pictures(x) else f"{x.dtype} samples of shape {x.shape[1:]}"


def _class_indices(parts: list[Part], split: Array) -> tuple[Array, tuple[str, ...], bool]:
    """Each row's class, the classes, and whether the source names them in an order of its own."""
    first = parts[0]
    y = concatenate_column(parts, "label")
    names = list(first.label_names)
    if names and y.dtype.kind in "iu":
        for part in parts:
            if part.label_names and list(part.label_names) != names:
                raise InputError(
                    f"{part.origin} names other classes than {first.origin}, or in another order"
                )
            unnamed = (part.y < 0) | (part.y >= len(names))
            if unnamed.any():
                raise InputError(
                    f"{part.place(unnamed.argmax(), 'label')} has the label {part.y[unnamed][0]}, "
                    f"but {len(names)} classes are named. If the row has no label, remove it."
                )
        uses = Counter(names)
        classes = tuple(name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(names))
        return y.astype(np.int64), classes, True
    values, codes = unique_values(y)
    # Labels that only test rows have come last, so that they do not renumber the other classes.
    order = np.argsort(np.bincount(codes[split != TEST], minlength=len(values)) == 0, kind="stable")
    return np.argsort(order)[codes], tuple(map(str, values[order])), False


def _clients(parts: list[Part], split: Array) -> tuple[Array | None, Array | None, list[str]]:
    """Each row's client, which rows have none, and the notices. Such rows get an id that means nothing."""
    if parts[0].client is None:
        return None, None, []
    named, lacking, notes = [], [], []
    start = 0
    for part in parts:
        own_split = split[start : start + len(part.x)]
        start += len(part.x)
        unowned = _unowned_rows(part, own_split)
        lacking.append(unowned)
        if unowned.any():
            notes.append(_unowned_notice(part.origin, own_split[unowned][0], unowned.sum()))
        if not unowned.all():
            assert part.client is not None
            ids = part.client.copy()
            if unowned.any():
                ids[unowned] = ids[unowned.argmin()]
            named.append(replace(part, client=ids))
    ids = concatenate_column(named, "client")
    if not notes:
        return ids, None, []
    client = np.full(len(split), ids[0], ids.dtype)
    client[np.concatenate([np.full(len(rows), not rows.all()) for rows in lacking])] = ids
    return client, np.concatenate(lacking), notes


def _unowned_rows(part: Part, split: Array) -> Array:
    """A file without the client column has no clients, and nor has a test set whose every id is empty."""
    if part.client is None:
        return np.ones(len(split), bool)
    tested = split == TEST
    if part.client.shape[:1] == tested.shape and tested.any() and blank_values(part.client[tested]).all():
        return tested
    return np.zeros(len(split), bool)


def _unowned_notice(origin: str, split: int, rows: int) -> str:
    name = SPLITS[split]
    use = "are the central test set" if split == TEST else "are not used"
    return (
        f"{origin} names no clients for its {rows:,} {name} rows, so they {use}. Each client's own {name} "
        "rows are held out by data.split."
    )


def _order(parts: list[Part], split: Array) -> Array:
    """Only training rows are put in order, so a val or test file needs no values. It gets the first row's."""
    starts = np.cumsum([0, *(len(part.x) for part in parts)])
    is_read = [(split[start:end] == TRAIN).any() for start, end in pairwise(starts)]
    if not any(is_read):
        return np.zeros(len(split))
    values = concatenate_column(list(compress(parts, is_read)), "order")
    order = np.full(len(split), values[0], values.dtype)
    order[np.repeat(is_read, np.diff(starts))] = values
    return order


def _split(part: Part, code: int) -> Array:
    if part.split is None:
        return np.full(len(part.x), code, np.int8)
    words, rows, inverse = np.unique(
        checked_column(part, "split").astype(str), return_index=True, return_inverse=True
    )
    for word, row in zip(words, rows, strict=True):
        if word.strip().lower() not in SPLIT_WORDS:
            raise InputError(
                f"{part.place(row, 'split')} has the split {str(word)!r}; use train, val or test"
            )
    return np.array([SPLIT_WORDS[word.strip().lower()] for word in words], np.int8)[inverse]


def group_numbers(ids: Array, split: Array, place: Callable[[int], str]) -> Array:
    """A number for each row's group. `place` says where a row is, if its group is in two splits."""
    names, codes = unique_values(ids)
    first_rows = np.unique(codes, return_index=True)[1][codes]
    in_other_split = split != split[first_rows]
    if in_other_split.any():
        row = int(in_other_split.argmax())
        first, second = (f"{SPLITS[split[one]]} ({place(one)})" for one in (first_rows[row], row))
        raise InputError(
            f"data.group: the group {str(names[codes[row]])!r} is in {first} and in {second}. "
            "Move its rows to one split."
        )
    return codes

"""Samples as a source gives them, before they are assigned to clients."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import StrictInt, StrictStr

from rayfl.core.errors import InputError, suggest
from rayfl.data import limits
from rayfl.data.features import join_records
from rayfl.data.images import are_pictures, pictures
from rayfl.data.parts import (
    Part,
    checked_column,
    checked_inputs,
    concatenate_column,
    numeric_labels,
    unique_values,
)
from rayfl.data.wording import similar_name_notices

Array = NDArray[Any]
ClassName = StrictInt | StrictStr
SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
SPLIT_WORDS = {"train": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "test": TEST}


@dataclass(frozen=True)
class Dataset:
    x: Array  # uint8 images as (samples, channels, height, width), float32 arrays, `Picture`s, or records
    y: Array  # int64 indices into `classes`, or float32 targets if there are no classes
    classes: tuple[str, ...]
    split: Array  # TRAIN, VAL or TEST; rows that the source does not mark are TRAIN
    client: Array | None = None  # natural client ids
    attribute: Array | None = None  # a property besides the label, which the `spurious` partition reads
    member: Array | None = None  # in a join: indices into `members`
    members: tuple[str, ...] = ()
    group: Array | None = None  # rows with the same number go to the same client and split
    notes: tuple[str, ...] = ()
    unowned: Array | None = None  # whether a row is from a val or test file that names no clients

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
        if targets:
            y = np.concatenate([numeric_labels(part) for part in parts])
        else:
            y, classes = _class_indices(parts, split)
        client, unowned = _clients(parts)
        return cls(
            x,
            y,
            classes,
            split,
            client,
            attribute=None if parts[0].attribute is None else concatenate_column(parts, "attribute"),
            group=None if parts[0].group is None else _groups(parts, split),
            notes=(
                *dict.fromkeys(note for part in parts for note in part.notes),
                *_label_and_client_notices(classes, client, len(y)),
                *(
                    _unowned_notice(code, part)
                    for code, part in coded
                    if client is not None and part.client is None
                ),
            ),
            unowned=unowned,
        )

    def require_classes(self, key: str) -> None:
        if not self.classes:
            raise InputError(f"{key} needs classes, but the labels of a regression are numbers")

    def has_client(self) -> Array:
        return np.ones(len(self.y), bool) if self.unowned is None else ~self.unowned

    def take(self, rows: Array | slice) -> "Dataset":
        columns = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **{name: column[rows] for name, column in columns.items()})  # type: ignore[arg-type]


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
    first_origin, first = inputs[0]
    if all(x.dtype.names for _, x in inputs):
        return join_records(inputs) if len(inputs) > 1 else first
    for origin, x in inputs:
        if (x.shape[1:], x.dtype) == (first.shape[1:], first.dtype):
            continue
        if all(x.dtype in (np.uint8, object) for _, x in inputs):
            return np.concatenate([x if are_pictures(x) else pictures(x, origin) for origin, x in inputs])
        raise InputError(f"{origin} has {_describe(x)}, but {first_origin} has {_describe(first)}")
    return np.concatenate([x for _, x in inputs])


def _describe(x: Array) -> str:
    if x.dtype.names:
        return "the columns of a table"
    return "image files" if are_pictures(x) else f"{x.dtype} samples of shape {x.shape[1:]}"


def _class_indices(parts: list[Part], split: Array) -> tuple[Array, tuple[str, ...]]:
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
                    f"but {len(names)} classes are named"
                )
        uses = Counter(names)
        classes = tuple(name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(names))
        return y.astype(np.int64), classes
    values, codes = unique_values(y)
    if len(values) < 2:
        raise InputError(f"{first.origin}: every sample has the label {values[0]}. Check data.label.")
    if len(values) > limits.CLASSES:
        raise InputError(
            f"{first.origin} has {len(values):,} different labels, but the limit is {limits.CLASSES:,}. "
            "Check data.label, or set task: regression"
        )
    # Labels that only test rows have come last, so that they do not renumber the other classes.
    order = np.argsort(np.bincount(codes[split != TEST], minlength=len(values)) == 0, kind="stable")
    return np.argsort(order)[codes], tuple(map(str, values[order]))


def _clients(parts: list[Part]) -> tuple[Array | None, Array | None]:
    """Each row's client, and which rows have none. Those get the first row's id, which stands for nothing."""
    if parts[0].client is None:
        return None, None
    ids = concatenate_column([part for part in parts if part.client is not None], "client")
    unowned = np.repeat([part.client is None for part in parts], [len(part.x) for part in parts])
    if not unowned.any():
        return ids, None
    client = np.full(len(unowned), ids[0], ids.dtype)
    client[~unowned] = ids
    return client, unowned


def _unowned_notice(split: int, part: Part) -> str:
    use = "are the central test set" if split == TEST else "are not used"
    return (
        f"{part.origin} names no clients, so its {len(part.x):,} rows {use}. Each client's {SPLITS[split]} "
        "rows are held out of its own rows, by data.split."
    )


def _label_and_client_notices(classes: tuple[str, ...], client: Array | None, rows: int) -> list[str]:
    notices = similar_name_notices(classes, "classes")
    if client is not None and client.dtype.kind == "U":
        notices += similar_name_notices(np.unique(client).tolist(), "clients")
    if len(classes) > max(20, rows / 5) and all(name.lstrip("-").isdigit() for name in classes):
        notices.append(
            f"{rows:,} rows have {len(classes):,} classes. To predict a number, set task: regression."
        )
    return notices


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


def _groups(parts: list[Part], split: Array) -> Array:
    names, codes = unique_values(concatenate_column(parts, "group"))
    first_rows = np.unique(codes, return_index=True)[1][codes]
    in_other_split = split != split[first_rows]
    if in_other_split.any():
        starts = np.cumsum([0, *(len(part.x) for part in parts)])

        def split_and_place(row: Any) -> str:
            part = np.searchsorted(starts, row, side="right") - 1
            return f"{SPLITS[split[row]]} ({parts[part].place(row - starts[part], 'group')})"

        row = in_other_split.argmax()
        raise InputError(
            f"data.group: the group {str(names[codes[row]])!r} is in {split_and_place(first_rows[row])} "
            f"and in {split_and_place(row)}. Move its rows to one split."
        )
    return codes

"""Samples as a source gives them, before they are dealt to clients."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import StrictInt, StrictStr

from rayfl.core.errors import InputError, suggest
from rayfl.data.images import are_pictures, pictures

Array = NDArray[Any]
ClassName = StrictInt | StrictStr
SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
SPLIT_WORDS = {"train": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "test": TEST}


@dataclass(frozen=True)
class Part:
    """The columns of one file, as they were read."""

    origin: str
    x: Array
    y: Array
    client: Array | None = None
    split: Array | None = None
    label_names: Sequence[str] = ()  # what the integers in `y` stand for, if the file says
    attribute: Array | None = None
    inputs: tuple[str, ...] = ()  # the columns that make up `x`, which a folder's other files must have too


@dataclass(frozen=True)
class Dataset:
    x: Array  # uint8 images as (samples, channels, height, width), float32 of any shape, or `Picture`s
    y: Array  # int64 indices into `classes`
    classes: tuple[str, ...]
    split: Array  # TRAIN, VAL or TEST; rows that the source does not mark are TRAIN
    client: Array | None = None  # natural client ids
    attribute: Array | None = None  # a property besides the label, which the `spurious` partition reads
    member: Array | None = None  # in a join: indices into `members`
    members: tuple[str, ...] = ()

    @classmethod
    def of(cls, train: Part, val: Part | None = None, test: Part | None = None) -> "Dataset":
        return cls.of_parts([(code, part) for code, part in enumerate((train, val, test)) if part])

    @classmethod
    def of_parts(cls, coded: Sequence[tuple[int, Part]]) -> "Dataset":
        """Check and join a source's files, each with its split."""
        parts = [part for _, part in coded]
        x = concatenate([(part.origin, _inputs(part)) for part in parts])
        split = np.concatenate([_split(part, code) for code, part in coded])
        y, classes = _encode(parts, split)
        client = None if parts[0].client is None else _joined(parts, "client")
        attribute = None if parts[0].attribute is None else _joined(parts, "attribute")
        return cls(x, y, classes, split, client, attribute)

    def take(self, rows: Array) -> "Dataset":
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
    """The inputs of several origins. Images of unlike shapes become `Picture`s, which decoding matches."""
    first_origin, first = inputs[0]
    for origin, x in inputs:
        if (x.shape[1:], x.dtype) == (first.shape[1:], first.dtype):
            continue
        if all(x.dtype in (np.uint8, object) for _, x in inputs):
            return np.concatenate([x if are_pictures(x) else pictures(x, origin) for origin, x in inputs])
        raise InputError(f"{origin} has {_describe(x)}, but {first_origin} has {_describe(first)}")
    return np.concatenate([x for _, x in inputs])


def _describe(x: Array) -> str:
    return "image files" if are_pictures(x) else f"{x.dtype} samples of shape {x.shape[1:]}"


def _inputs(part: Part) -> Array:
    x = part.x
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{part.origin} holds no samples")
    if are_pictures(x):
        return x
    if x.dtype.kind not in "biuf":
        raise InputError(f"{part.origin}: the inputs must be numbers, not {x.dtype}")
    if x.dtype == np.uint8 and x.ndim == 3:
        return x[:, None]
    if x.dtype == np.uint8 and x.ndim == 4:
        channels_last = x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3)
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if channels_last else x
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False).reshape(len(x), *(x.shape[1:] or (1,)))
    if not (finite := np.isfinite(x).reshape(len(x), -1).all(axis=1)).all():
        raise InputError(f"{part.origin}: row {finite.argmin()} of the inputs holds a NaN or an infinity")
    return x


def _column(part: Part, field: str) -> Array:
    """A column of one number or word for each sample."""
    values, what = getattr(part, field), "label" if field == "y" else field
    if values.shape not in ((len(part.x),), (len(part.x), 1)):
        raise InputError(
            f"{part.origin}: the {what}s must be one value for each of the {len(part.x)} samples, "
            f"but they have shape {values.shape}"
        )
    values = values.reshape(-1)
    if values.dtype.kind in "OS":
        values = np.array([_text(value) for value in values.tolist()])
    missing = np.strings.strip(values) == "" if values.dtype.kind == "U" else values != values
    if missing.any():
        raise InputError(f"{part.origin}: row {missing.argmax()} has no {what}")
    if values.dtype.kind != "f":
        return values
    if (whole := (values == values.round()) & (abs(values) < 2.0**63)).all():
        return values.astype(np.int64)
    if field == "y":
        row = whole.argmin()
        raise InputError(f"{part.origin}: row {row} has the label {values[row]}; labels are integers or text")
    return values


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None or value != value else str(value)


def _joined(parts: list[Part], field: str) -> Array:
    columns = [_column(part, field) for part in parts]
    kinds = ["text" if column.dtype.kind == "U" else "numbers" for column in columns]
    for part, kind in zip(parts, kinds, strict=True):
        if kind != kinds[0]:
            what = "label" if field == "y" else field
            raise InputError(f"{part.origin} has {kind} for {what}s, but {parts[0].origin} has {kinds[0]}")
    return np.concatenate(columns)


def _encode(parts: list[Part], split: Array) -> tuple[Array, tuple[str, ...]]:
    first = parts[0]
    y, names = _joined(parts, "y"), list(first.label_names)
    if names and y.dtype.kind in "iu":
        for part in parts:
            if part.label_names and list(part.label_names) != names:
                raise InputError(
                    f"{part.origin} names other classes than {first.origin}, or in another order"
                )
            if (unnamed := (part.y < 0) | (part.y >= len(names))).any():
                raise InputError(
                    f"{part.origin}: row {unnamed.argmax()} has the label {part.y[unnamed][0]}, "
                    f"but {len(names)} classes are named"
                )
        uses = Counter(names)
        return y.astype(np.int64), tuple(n if uses[n] == 1 else f"{n} ({k})" for k, n in enumerate(names))
    values, codes = np.unique(y, return_inverse=True)
    if len(values) < 2:
        raise InputError(f"{first.origin}: every sample has the label {values[0]}. Check data.label.")
    # Labels that only test rows have come last, so that they move no other class.
    order = np.argsort(np.bincount(codes[split != TEST], minlength=len(values)) == 0, kind="stable")
    return np.argsort(order)[codes], tuple(map(str, values[order]))


def _split(part: Part, code: int) -> Array:
    if part.split is None:
        return np.full(len(part.x), code, np.int8)
    words, rows, inverse = np.unique(
        _column(part, "split").astype(str), return_index=True, return_inverse=True
    )
    for word, row in zip(words, rows, strict=True):
        if word.strip().lower() not in SPLIT_WORDS:
            raise InputError(f"{part.origin}: row {row} has the split {str(word)!r}; use train, val or test")
    return np.array([SPLIT_WORDS[word.strip().lower()] for word in words], np.int8)[inverse]

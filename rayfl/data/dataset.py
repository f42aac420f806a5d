"""Samples as a source gives them, before they are dealt to clients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayfl.core.errors import InputError

Array = NDArray[Any]
SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
_SPLIT_WORDS = {"train": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "test": TEST}


@dataclass(frozen=True)
class Part:
    """The columns of one file, as they were read."""

    origin: str
    x: Array
    y: Array
    client: Array | None = None
    split: Array | None = None
    label_names: Sequence[str] = ()  # what the integers in `y` stand for, if the file says


@dataclass(frozen=True)
class Dataset:
    x: Array  # uint8 images as (samples, channels, height, width), or float32 of any shape
    y: Array  # int64 indices into `classes`
    classes: tuple[str, ...]
    split: Array  # TRAIN, VAL or TEST; rows that the source does not mark are TRAIN
    client: Array | None = None  # natural client ids

    @classmethod
    def of(cls, train: Part, val: Part | None = None, test: Part | None = None) -> "Dataset":
        """Check and join a source's files."""
        parts = {code: part for code, part in enumerate((train, val, test)) if part is not None}
        inputs = [_inputs(part) for part in parts.values()]
        for part, x in zip(parts.values(), inputs, strict=True):
            if (x.shape[1:], x.dtype) != (inputs[0].shape[1:], inputs[0].dtype):
                raise InputError(
                    f"{part.origin} has {x.dtype} samples of shape {x.shape[1:]}, but {train.origin} has "
                    f"{inputs[0].dtype} samples of shape {inputs[0].shape[1:]}"
                )
        y, classes = _encode([_labels(part) for part in parts.values()], train)
        clients = [
            _column(part, part.client, "clients") for part in parts.values() if part.client is not None
        ]
        return cls(
            x=np.concatenate(inputs),
            y=y,
            classes=classes,
            split=np.concatenate([_split(part, code) for code, part in parts.items()]),
            client=np.concatenate(clients) if clients else None,
        )


def _inputs(part: Part) -> Array:
    x = part.x
    if x.dtype.kind not in "biuf":
        raise InputError(f"{part.origin}: the inputs must be numbers, not {x.dtype}")
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{part.origin} holds no samples")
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


def _column(part: Part, values: Array, what: str) -> Array:
    if values.shape not in ((len(part.x),), (len(part.x), 1)):
        raise InputError(
            f"{part.origin}: the {what} must be one value for each of the {len(part.x)} samples, "
            f"but they have shape {values.shape}"
        )
    return values.reshape(-1).astype(str) if values.dtype.kind in "OS" else values.reshape(-1)


def _labels(part: Part) -> Array:
    y = _column(part, part.y, "labels")
    if y.dtype.kind != "f":
        return y
    if not (whole := np.isfinite(y) & (y == y.round())).all():
        row = whole.argmin()
        raise InputError(f"{part.origin}: row {row} has the label {y[row]}; labels are integers or text")
    return y.astype(np.int64)


def _encode(labels: list[Array], first: Part) -> tuple[Array, tuple[str, ...]]:
    y, names = np.concatenate(labels), first.label_names
    if names and y.dtype.kind in "iu":
        if len(unnamed := y[(y < 0) | (y >= len(names))]):
            raise InputError(
                f"{first.origin} names {len(names)} classes, but the data has label {unnamed[0]}"
            )
        return y.astype(np.int64), tuple(names)
    values, codes = np.unique(y, return_inverse=True)
    if len(values) < 2:
        raise InputError(f"{first.origin}: every sample has the label {values[0]}. Check data.label.")
    return codes.astype(np.int64), tuple(map(str, values))


def _split(part: Part, code: int) -> Array:
    if part.split is None:
        return np.full(len(part.x), code, np.int8)
    words, rows, inverse = np.unique(
        _column(part, part.split, "split marks").astype(str), return_index=True, return_inverse=True
    )
    for word, row in zip(words, rows, strict=True):
        if word.strip().lower() not in _SPLIT_WORDS:
            raise InputError(f"{part.origin}: row {row} has the split {str(word)!r}; use train, val or test")
    return np.array([_SPLIT_WORDS[word.strip().lower()] for word in words], np.int8)[inverse]

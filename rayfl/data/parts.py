"""The samples of one file of a source, and the checks on their columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayfl.core.errors import InputError
from rayfl.data.images import are_pictures
from rayfl.data.limits import NAME_CHARACTERS


@dataclass(frozen=True)
class Part:
    """The columns of one file, as they were read."""

    origin: str
    x: NDArray[Any]
    y: NDArray[Any]
    client: NDArray[Any] | None = None
    split: NDArray[Any] | None = None
    label_names: Sequence[str] = ()  # what the integers in `y` stand for, if the file says
    attribute: NDArray[Any] | None = None
    group: NDArray[Any] | None = None
    inputs: tuple[str, ...] = ()  # the columns that make up `x`, which a folder's other files must have too
    notes: tuple[str, ...] = ()  # notices about how the file was read
    locate: Callable[[int, str], str] | None = None  # (row, role) -> where that value is in the file

    def place(self, row: Any, role: str) -> str:
        """Where a row's value is, for a message. `role` is `input`, `label`, `client` and so on."""
        return self.locate(int(row), role) if self.locate else f"{self.origin}: row {row}"


def checked_inputs(part: Part) -> NDArray[Any]:
    x = part.x
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{part.origin} holds no samples")
    if are_pictures(x) or (part.inputs and x.dtype.names):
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
    finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
    if not finite.all():
        raise InputError(f"{part.place(finite.argmin(), 'input')} has a NaN or an infinity in its input")
    return x


def checked_column(part: Part, role: str) -> NDArray[Any]:
    """The number or word that each sample has as its label, client and so on."""
    values = part.y if role == "label" else getattr(part, role)
    if values.shape not in ((len(part.x),), (len(part.x), 1)):
        raise InputError(
            f"{part.origin}: the {role}s must be one value for each of the {len(part.x)} samples, "
            f"but they have shape {values.shape}"
        )
    values = values.reshape(-1)
    if values.dtype.kind in "OS":
        words = [_text(value) for value in values.tolist()]
        longest = max(words, key=len)
        if len(longest) > NAME_CHARACTERS:
            raise InputError(
                f"{part.place(words.index(longest), role)} has a {role} of {len(longest):,} characters; "
                f"the limit is {NAME_CHARACTERS}"
            )
        values = np.array(words)
    is_text = values.dtype.kind == "U"
    missing = np.strings.strip(values) == "" if is_text else values != values  # only NaN differs from itself
    if missing.any():
        raise InputError(
            f"{part.place(missing.argmax(), role)} has no {role}. Fill it in, or remove the row."
        )
    return values.astype(np.int64) if values.dtype.kind == "f" and _are_whole(values).all() else values


def _are_whole(values: NDArray[Any]) -> NDArray[np.bool]:
    return (values == values.round()) & (abs(values) < 2.0**63)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None or value != value else str(value)


def concatenate_column(parts: Sequence[Part], role: str) -> NDArray[Any]:
    columns = [checked_column(part, role) for part in parts]
    kinds = ["text" if values.dtype.kind == "U" else "numbers" for values in columns]
    for part, values, kind in zip(parts, columns, kinds, strict=True):
        if role == "label" and values.dtype.kind == "f":
            row = _are_whole(values).argmin()
            raise InputError(
                f"{part.place(row, role)} has the label {values[row]!s}, but classes are integers or text. "
                "To predict a number, set task: regression"
            )
        if kind != kinds[0]:
            raise InputError(f"{part.origin} has {kind} for {role}s, but {parts[0].origin} has {kinds[0]}")
    return np.concatenate(columns)


def numeric_labels(part: Part) -> NDArray[np.float32]:
    values = checked_column(part, "label")
    if part.label_names or values.dtype.kind not in "biuf":
        found = str(part.label_names[0] if part.label_names else values[0])
        raise InputError(
            f"{part.origin}: regression needs numbers as labels, but these are classes such as {found!r}. "
            "Check data.label and task."
        )
    with np.errstate(over="ignore"):
        numbers = values.astype(np.float32)
    finite = np.isfinite(numbers)
    if not finite.all():
        row = finite.argmin()
        raise InputError(f"{part.place(row, 'label')} has the label {values[row]}, which is too large")
    return numbers


def unique_values(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """As `np.unique` with the inverse, but integers written as text are in numeric order, and come first."""
    found, codes = np.unique(values, return_inverse=True)
    if found.dtype.kind != "U":
        return found, codes
    keys = [(0, int(word)) if re.fullmatch("-?[0-9]+", word) else (1, 0) for word in found.tolist()]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    return found[order], np.argsort(order)[codes]


column = checked_column  # its name in release 1
joined = concatenate_column  # its name in release 1
distinct = unique_values  # its name in release 1

"""The samples of one file of a source, and the checks on their columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayfl.core.errors import InputError
from rayfl.data.array_fields import array_fields, check_array_field, padded_labels
from rayfl.data.images import are_pictures
from rayfl.data.limits import NAME_CHARACTERS, require_memory
from rayfl.data.tokens import Unit
from rayfl.data.unread import UnreadArray, is_large
from rayfl.data.wording import is_integer, with_one_spelling

ONE_LABEL_ADVICE = (
    "Classification takes one class for a sample, so turn one-hot labels into classes with y.argmax(1). For "
    "several labels, set task: multilabel or regression. For one at each position, set task: next_token or "
    "segmentation."
)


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
    order: NDArray[Any] | None = None
    listed: frozenset[tuple[str, str]] = frozenset()  # see `Dataset.listed`
    label_columns: tuple[str, ...] = ()  # if there are several
    text_unit: Unit | None = None  # the tokens that suit its text, if the source knows

    def place(self, row: Any, role: str) -> str:
        """Where a row's value is, for a message. `role` is `input`, `label`, `client` and so on."""
        return self.locate(int(row), role) if self.locate else f"{self.origin}: row {row}"


def checked_inputs(part: Part) -> NDArray[Any]:
    x = part.x
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{part.origin} holds no samples")
    if are_pictures(x) or (x.dtype.kind == "T" and x.shape[1:] in ((1,), (2,))):
        return x
    if part.inputs and x.dtype.names:
        for name in array_fields(x):
            check_array_field(name, x[name], partial(part.place, role="input"))
        return x
    if x.dtype.kind not in "biuf":
        raise InputError(
            f"{part.origin}: the inputs must be numbers, not {x.dtype}. For text, set data.text."
        )
    if is_large(x):
        return UnreadArray.of(x).converted(partial(_as_inputs, part), "checked").stand_in()
    return _as_inputs(part, x, 0)


def _as_inputs(part: Part, x: NDArray[Any], first: int) -> NDArray[Any]:
    """`x` has the part's rows from `first` on."""
    if x.dtype == np.uint8 and x.ndim == 3:
        return x[:, None]
    if x.dtype == np.uint8 and x.ndim == 4:
        channels_last = x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3)
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if channels_last else x
    require_memory(4 * x.size, f"{part.origin}, as float32,")
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False).reshape(len(x), *(x.shape[1:] or (1,)))
    finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
    if not finite.all():
        place = part.place(first + finite.argmin(), "input")
        raise InputError(f"{place} has a NaN or an infinity in its input")
    return x


def checked_column(part: Part, role: str) -> NDArray[Any]:
    """The number or word that each sample has as its label, client and so on."""
    values = part.y if role == "label" else getattr(part, role)
    if values.shape not in ((len(part.x),), (len(part.x), 1)):
        are_several = role == "label" and values.ndim > 1 and len(values) == len(part.x)
        raise InputError(
            f"{part.origin}: the {role}s must be one value for each of the {len(part.x)} samples, "
            f"but they have shape {values.shape}{'. ' + ONE_LABEL_ADVICE if are_several else ''}"
        )
    values = values.reshape(-1)
    if role == "order" and values.dtype.kind == "M":
        values = np.where(np.isnat(values), "", np.datetime_as_string(values))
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
    for part, values in zip(parts, columns, strict=True):
        if role == "label" and values.dtype.kind == "f":
            row = _are_whole(values).argmin()
            raise InputError(
                f"{part.place(row, role)} has the label {values[row]!s}, but classes are integers or text. "
                "To predict a number, set task: regression"
            )
    return concatenate_values([part.origin for part in parts], columns, role)


def concatenate_values(origins: Sequence[str], columns: Sequence[NDArray[Any]], role: str) -> NDArray[Any]:
    """One column from several files. A CSV file's integers are text, and match another file's numbers."""
    texts = [values for values in columns if values.dtype.kind == "U"]
    if not texts:
        return np.concatenate(columns)
    if len(texts) < len(columns) and role == "label":
        numbers = {
            str(value) for values in columns if values.dtype.kind != "U" for value in np.unique(values)
        }
        if not all(word in numbers or is_integer(word) for values in texts for word in np.unique(values)):
            kinds = ["text" if values.dtype.kind == "U" else "numbers" for values in columns]
            other = next(place for place, kind in enumerate(kinds) if kind != kinds[0])
            raise InputError(
                f"{origins[other]} has {kinds[other]} for {role}s, but {origins[0]} has {kinds[0]}"
            )
    return np.concatenate(with_one_spelling([values.astype(str) for values in columns]))


def blank_values(values: NDArray[Any]) -> NDArray[np.bool]:
    """Which values of a column, as it was read, are empty."""
    if values.dtype.kind in "OSU":
        return np.array([not _text(value).strip() for value in values.reshape(-1).tolist()], bool)
    return (values != values).reshape(-1)  # only NaN differs from itself


def numeric_labels(part: Part) -> NDArray[np.float32]:
    """One for each sample, or an array of them, in which a NaN stands for a lacking one."""
    are_arrays = part.y.shape[:1] == (len(part.x),) and part.y.shape[1:] not in ((), (1,))
    values = part.y if are_arrays else checked_column(part, "label")
    if part.label_names or values.dtype.kind not in "biuf":
        found = str(part.label_names[0] if part.label_names else values.flat[0])
        raise InputError(
            f"{part.origin}: regression needs numbers as labels, but these are classes such as {found!r}. "
            "Check data.label and task."
        )
    with np.errstate(over="ignore"):
        numbers = values.astype(np.float32)
    if (is_huge := np.isinf(numbers)).any():
        row = np.argwhere(is_huge)[0, 0]
        raise InputError(f"{part.place(row, 'label')} has the label {values[is_huge][0]}, which is too large")
    return numbers


def concatenate_labels(labels: Sequence[tuple[str, NDArray[Any]]]) -> NDArray[Any]:
    """Those of several files, each with its origin. Lists of labels may differ in length."""
    first_origin, first = labels[0]
    for origin, y in labels:
        if y.shape[1:] == first.shape[1:]:
            continue
        if all(own.ndim == 2 and own.size for _, own in labels):
            return padded_labels(row for _, own in labels for row in own).astype(np.float32)
        raise InputError(
            f"{origin} has labels of shape {y.shape[1:]}, but {first_origin} has {first.shape[1:]}"
        )
    return np.concatenate([y for _, y in labels])


def unique_values(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """As `np.unique` with the inverse, but integers written as text are in numeric order, and come first."""
    found, codes = np.unique(values, return_inverse=True)
    if found.dtype.kind != "U":
        return found, codes
    keys = [(0, int(word)) if is_integer(word) else (1, 0) for word in found.tolist()]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    return found[order], np.argsort(order)[codes]


column = checked_column  # its name in release 1
joined = concatenate_column  # its name in release 1
distinct = unique_values  # its name in release 1

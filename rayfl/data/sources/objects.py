"""Samples from Python's objects: arrays, a PyTorch `Dataset`, a data frame, or a dict of those by split."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from PIL import Image
from torch.utils import data as torch_data

from rayfl.core.errors import InputError
from rayfl.data import limits
from rayfl.data.array_fields import array_field, padded_labels
from rayfl.data.dataset import SPLIT_WORDS, TRAIN, Array, Dataset
from rayfl.data.features import records
from rayfl.data.images import pictures, pixels_of
from rayfl.data.parts import ONE_LABEL_ADVICE, Part
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.several_inputs import (
    are_several,
    copied_sample,
    from_tensor,
    rows_by_input,
    sample_bytes,
)
from rayfl.data.sources.source import Columns, read_parts
from rayfl.data.unread import UnreadArray
from rayfl.data.wording import short_list

T = TypeVar("T")


def is_data(given: Any) -> bool:
    """Whether `given` holds samples, as opposed to the settings of a source."""
    if isinstance(given, Mapping):
        has_arrays = "x" in given or any(hasattr(value, "__array__") for value in given.values())
        return not isinstance(given.get("name"), str) and (has_arrays or _has_splits(given))
    if isinstance(given, list | tuple):
        if len(given) != 2:
            return False
        x, y = given
        return (_is_array(x) or (isinstance(x, Mapping | tuple) and are_several(x))) and _is_array(y)
    return isinstance(given, torch_data.Dataset) or _is_frame(given) or _is_hugging_face(given)


def _is_array(given: Any) -> bool:
    return isinstance(given, list) or hasattr(given, "__array__")


def _has_splits(given: Mapping[Any, Any]) -> bool:
    return any(str(key).lower() in SPLIT_WORDS and is_data(value) for key, value in given.items())


def _is_frame(given: Any) -> bool:
    return hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns")


def _is_hugging_face(given: Any) -> bool:
    return hasattr(given, "with_format") and hasattr(given, "num_rows") and hasattr(given, "features")


def read_object(content: Any, columns: Columns, origin: str) -> Dataset:
    if not (isinstance(content, Mapping) and _has_splits(content)):
        return read_parts([(TRAIN, partial(_part, content, origin=origin))], columns, origin)
    codes = {key: SPLIT_WORDS[str(key).lower()] for key in content if str(key).lower() in SPLIT_WORDS}
    readers = [
        (codes[key], partial(_part, content[key], origin=f"{origin}[{key!r}]"))
        for key in sorted(codes, key=codes.__getitem__)
    ]
    others = [repr(key) for key in content if key not in codes]
    notes = []
    if others:
        notes.append(f"{origin}: left out, as neither train, val nor test: {short_list(others)}.")
    return read_parts(readers, columns, origin, notes)


def _part(content: Any, columns: Columns, origin: str) -> Part:
    if _is_hugging_face(content):
        table = content.with_format("arrow")[:].replace_schema_metadata(
            content.features.arrow_schema.metadata
        )
        return Frame(table, origin, columns).resolved().part()
    if _is_frame(content):
        try:
            table = pa.table(content)
        except (pa.ArrowException, ValueError) as error:
            raise InputError(f"{origin} is no table with one type in each column: {error}") from error
        return Frame(table, origin, columns).resolved().part()
    if isinstance(content, torch_data.Dataset):
        content = _read_samples(content, columns, origin)
    elif isinstance(content, list | tuple) and len(content) == 2:
        content = {"x": content[0], "y": content[1]}
    if not isinstance(content, Mapping):
        raise InputError(
            f"{origin} must give (x, y), a dict of arrays, a Dataset or a data frame, "
            f"not {type(content).__name__}"
        )
    return named_arrays(content, columns, origin)


def _read_samples(dataset: Any, columns: Columns, origin: str) -> dict[str, list[Any]]:
    """Every sample is read once, so a random transform is applied once."""
    is_iterable = isinstance(dataset, torch_data.IterableDataset)
    if not is_iterable and not isinstance(dataset, Sized):
        raise InputError(f"{origin} has no __len__")
    length = len(dataset) if isinstance(dataset, Sized) else 0
    lists: dict[str, list[Any]] = {}
    size = 0
    items = dataset if is_iterable else map(dataset.__getitem__, range(length))
    for row, item in enumerate(items):
        item = _by_name(item, columns, f"{origin}: row {row}")
        if row == 0:
            named = _with_defaults(columns, list(map(str, item)))
            lists = {name: [] for _, name in named.named()}
        if lists.keys() - item.keys():
            named.require(list(map(str, item)), f"{origin}: row {row}")
        for name, values in lists.items():
            values.append(copied_sample(item[name]))
        if row == 0:
            size = sum(sample_bytes(values[0]) for values in lists.values())
        limits.require_memory(size * max(length, row + 1), origin)
    if not lists:
        raise InputError(f"{origin} holds no samples")
    return lists


def _by_name(item: Any, columns: Columns, place: str) -> Mapping[str, Any]:
    """In (x, y, z), a single number in the middle is more likely the label than an input."""
    if isinstance(item, Mapping):
        return item
    x = (columns.text or ("x",))[0]
    parts = item if isinstance(item, list | tuple) else (item,)
    if len(parts) == 2:
        return {x: parts[0], "y": parts[1]}
    if len(parts) == 1 and columns.has_optional_label:
        return {x: parts[0]}
    if len(parts) > 2 and all(getattr(part, "ndim", 0) for part in parts[:-1]):
        return {x: {f"{x}[{place}]": part for place, part in enumerate(parts[:-1])}, "y": parts[-1]}
    raise InputError(f"{place} must be (x, y), or a dict if it has further parts")


def _with_defaults(columns: Columns, present: Sequence[str]) -> Columns:
    if columns.is_one_of_many:
        columns = replace(columns, ignore=())
    if columns.categorical or columns.ignore:
        key = "categorical" if columns.categorical else "ignore"
        raise InputError(f"data.{key} applies to the columns of a table, but this source has arrays")
    label = None if columns.has_optional_label and "y" not in present else "y"
    inputs = () if columns.text else columns.input or ("x",)
    return replace(columns, input=inputs, label=columns.label or label).among(present)


def _array(values: Any, origin: str) -> Array:
    if isinstance(values, UnreadArray):
        return values.stand_in()
    if isinstance(values, list | tuple) and values:
        if all(isinstance(value, Image.Image) for value in values):
            return pictures(map(pixels_of, values), origin)
        if any(isinstance(value, str) for value in values):
            return np.fromiter(values, object)
        values = [from_tensor(value) for value in values]
        if hasattr(values[0], "shape"):
            shape = values[0].shape
            for row, value in enumerate(values):
                if np.shape(value) != shape:
                    raise ValueError(f"row {row} has shape {np.shape(value)}, but row 0 has {shape}")
    return np.asarray(from_tensor(values))


def named_arrays(arrays: Mapping[str, Any], columns: Columns, origin: str) -> Part:
    columns = _with_defaults(columns, list(map(str, arrays)))
    columns.require(list(map(str, arrays)), origin)

    def read(name: str, reader: Callable[[Any], T]) -> T:
        values = arrays[name]
        try:
            return reader(values)
        except (ValueError, TypeError, RuntimeError) as error:
            advice = f" {ONE_LABEL_ADVICE}" if name == columns.label and not columns.targets else ""
            raise InputError(f"{origin}: {name!r} is no array of one shape: {error}.{advice}") from error

    def array(name: str) -> Array:
        return read(name, partial(_array, origin=origin))

    if columns.text:
        inputs = {name: read(name, _texts) for name in columns.text}
    else:
        found = (read(name, partial(_inputs, name, origin=origin)) for name in columns.input)
        inputs = {title: rows for own in found for title, rows in own.items()}
    labels = [
        read(name, partial(_labels, origin=origin)) if columns.targets else array(name)
        for name in columns.labels
    ]
    for names, values in ((inputs, inputs.values()), (columns.labels, labels)):
        if len({len(own) if isinstance(own, list) or own.ndim else 0 for own in values}) > 1:
            raise InputError(f"{origin}: the arrays {list(names)} differ in length")
    first = next(iter(inputs.values()))
    if columns.text:
        x = np.stack(list(inputs.values()), axis=1)
    elif len(inputs) == 1 and not isinstance(first, list):
        x = first
    else:
        x = records({name: array_field(rows) for name, rows in inputs.items()})
    return Part(
        origin=origin,
        x=x,
        y=labels[0] if len(labels) == 1 else np.column_stack(labels or [np.zeros((len(x), 0))]),
        client=array(columns.client) if columns.client else None,
        split=array(columns.split) if columns.split else None,
        attribute=array(columns.attribute) if columns.attribute else None,
        group=array(columns.group) if columns.group else None,
        order=array(columns.order) if columns.order else None,
        inputs=columns.input if isinstance(first, list) or len(inputs) > 1 else (),
        label_columns=columns.labels if columns.further_labels else (),
    )


def _inputs(name: str, values: Any, origin: str) -> dict[str, Any]:
    """Each input as one array, or else as a list of the samples' arrays."""
    if isinstance(values, Mapping | tuple) and are_several(values):
        titles = (
            map(str, values) if isinstance(values, Mapping) else (f"{name}[{k}]" for k in range(len(values)))
        )
        parts = values.values() if isinstance(values, Mapping) else values
        found = (_inputs(title, part, origin) for title, part in zip(titles, parts, strict=True))
        return {title: rows for own in found for title, rows in own.items()}
    if isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1:
        values = list(values)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Mapping):
        return rows_by_input(name, values)
    try:
        return {name: _array(values, origin)}
    except ValueError:
        return rows_by_input(name, values)


def _labels(values: Any, origin: str) -> Array:
    try:
        return _array(values, origin)
    except ValueError:
        return padded_labels(map(from_tensor, values))


def _texts(values: Any) -> Array:
    texts = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError("data.text needs a string for each sample")
    return np.array(texts, np.dtypes.StringDType())

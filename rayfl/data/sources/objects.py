"""Samples from Python's objects: arrays, a PyTorch `Dataset`, a data frame, or a dict of those by split."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils import data as torch_data

from rayfl.core.errors import InputError
from rayfl.data import limits
from rayfl.data.dataset import SPLIT_WORDS, TRAIN, Array, Dataset
from rayfl.data.images import pictures, pixels_of
from rayfl.data.parts import ONE_LABEL_ADVICE, Part
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.source import Columns, read_parts
from rayfl.data.unread import UnreadArray
from rayfl.data.wording import short_list


def is_data(given: Any) -> bool:
    """Whether `given` holds samples, as opposed to the settings of a source."""
    if isinstance(given, Mapping):
        has_arrays = "x" in given or any(hasattr(value, "__array__") for value in given.values())
        return not isinstance(given.get("name"), str) and (has_arrays or _has_splits(given))
    if isinstance(given, list | tuple):
        return len(given) == 2 and all(isinstance(half, list) or hasattr(half, "__array__") for half in given)
    return isinstance(given, torch_data.Dataset) or _is_frame(given) or _is_hugging_face(given)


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
    columns = _with_defaults(columns)
    lists: dict[str, list[Any]] = {name: [] for _, name in columns.named()}
    sample_bytes = 0
    items = dataset if is_iterable else map(dataset.__getitem__, range(length))
    for row, item in enumerate(items):
        if isinstance(item, list | tuple) and len(item) == 2:
            item = {"x": item[0], "y": item[1]}
        if not isinstance(item, Mapping):
            raise InputError(f"{origin}: row {row} must be (x, y), or a dict if it has further parts")
        if row == 0:
            columns = columns.among(list(map(str, item)))
            lists = {name: [] for _, name in columns.named()}
        if lists.keys() - item.keys():
            columns.require(list(map(str, item)), f"{origin}: row {row}")
        for name, values in lists.items():
            value = _from_tensor(item[name])
            if row == 0 and name in columns.input:
                _refuse_several_inputs(value, origin)
            values.append(value.copy() if hasattr(value, "copy") else value)  # a dataset may reuse its buffer
        if row == 0:
            sample_bytes = sum(_size(values[0]) for values in lists.values())
        limits.require_memory(sample_bytes * max(length, row + 1), origin)
    return lists


def _refuse_several_inputs(value: Any, origin: str) -> None:
    """Parts of one shape are stacked, as the rows of one input."""
    is_ragged = isinstance(value, list | tuple) and len({getattr(part, "shape", ()) for part in value}) > 1
    if is_ragged or isinstance(value, Mapping):
        raise InputError(
            f"{origin}: the input of row 0 has {len(value)} parts, but a model gets one tensor. Join the "
            "parts with torch.cat, and take them apart again in the model's forward."
        )


def _size(value: Any) -> int:
    try:
        return np.asarray(value).nbytes
    except ValueError:  # parts of several shapes, which `named_arrays` refuses
        return 0


def _with_defaults(columns: Columns) -> Columns:
    if columns.is_one_of_many:
        columns = replace(columns, ignore=())
    if columns.categorical or columns.ignore:
        key = "categorical" if columns.categorical else "ignore"
        raise InputError(f"data.{key} applies to the columns of a table, but this source has arrays")
    return replace(columns, input=columns.input or ("x",), label=columns.label or "y")


def _from_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value


def _array(values: Any, origin: str) -> Array:
    if isinstance(values, UnreadArray):
        return values.stand_in()
    if isinstance(values, list | tuple) and values:
        if all(isinstance(value, Image.Image) for value in values):
            return pictures(map(pixels_of, values), origin)
        if any(isinstance(value, str) for value in values):
            return np.fromiter(values, object)
        values = [_from_tensor(value) for value in values]
        if hasattr(values[0], "shape"):
            shape = values[0].shape
            for row, value in enumerate(values):
                if np.shape(value) != shape:
                    raise ValueError(f"row {row} has shape {np.shape(value)}, but row 0 has {shape}")
    return np.asarray(_from_tensor(values))


def named_arrays(arrays: Mapping[str, Any], columns: Columns, origin: str) -> Part:
    columns = _with_defaults(columns).among(list(map(str, arrays)))
    columns.require(list(map(str, arrays)), origin)

    def array(name: str) -> Array:
        values = arrays[name]
        try:
            return _array(values, origin)
        except (ValueError, TypeError, RuntimeError) as error:
            advice = ONE_LABEL_ADVICE if name == columns.label else "A model gets one tensor of one shape."
            raise InputError(f"{origin}: {name!r} is no array of one shape: {error}. {advice}") from error

    x = [array(name) for name in columns.input]
    if len({part.shape[:1] for part in x}) > 1:
        raise InputError(f"{origin}: the arrays {list(columns.input)} differ in length")
    return Part(
        origin=origin,
        x=x[0] if len(x) == 1 else np.hstack([part.reshape(len(part), -1) for part in x]),
        y=array(columns.label or "y"),
        client=array(columns.client) if columns.client else None,
        split=array(columns.split) if columns.split else None,
        attribute=array(columns.attribute) if columns.attribute else None,
        group=array(columns.group) if columns.group else None,
        order=array(columns.order) if columns.order else None,
    )

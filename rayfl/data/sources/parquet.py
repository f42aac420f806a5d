"""Reads a Parquet file: numeric columns, or images in the layout of Hugging Face datasets."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayfl.core.errors import InputError, reading
from rayfl.data.dataset import Array
from rayfl.data.images import pictures
from rayfl.data.parts import Part
from rayfl.data.sources.source import Columns


def read_parquet(path: Path, columns: Columns) -> Part:
    with reading(path, "Parquet"):
        table = pq.ParquetFile(path).read()
    if not len(table):
        raise InputError(f"{path} holds no samples")
    label = columns.label or "label"
    replace(columns, label=label).require(table.column_names, str(path))
    taken = (label, columns.client, columns.split, columns.attribute, columns.group)
    # pandas stores a table's index as a column, which is no feature.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    inputs = columns.input or [name for name in table.column_names if name not in (*taken, *index)]
    if not inputs:
        raise InputError(f"{path} has no column left for the inputs")

    def values(name: str) -> Array:
        column = _complete(table, name, path)
        if pa.types.is_nested(column.type):
            raise InputError(f"{path}, column {name!r} holds {column.type}, not one number or word a row")
        return column.to_numpy(zero_copy_only=False)

    return Part(
        origin=str(path),
        x=_inputs({name: _complete(table, name, path) for name in inputs}, path),
        y=values(label),
        client=values(columns.client) if columns.client else None,
        split=values(columns.split) if columns.split else None,
        label_names=_label_names(table, label),
        attribute=values(columns.attribute) if columns.attribute else None,
        group=values(columns.group) if columns.group else None,
        inputs=tuple(inputs),
    )


def _complete(table: pa.Table, name: str, path: Path) -> pa.ChunkedArray:
    column = table[name]
    if column.null_count:
        row = column.is_null().to_numpy(zero_copy_only=False).argmax()
        raise InputError(f"{path}: row {row} of column {name!r} is empty")
    return column


def _inputs(columns: dict[str, pa.ChunkedArray], path: Path) -> Array:
    images = [name for name, column in columns.items() if _holds_images(column.type)]
    if images and len(columns) > 1:
        raise InputError(
            f"{path} has the image column {images[0]!r} among {list(columns)}. Set data.input: {images[0]}"
        )
    if images:
        return _pictures(columns[images[0]], f"{path}, column {images[0]!r}")
    arrays = [_numbers(column, f"{path}, column {name!r}") for name, column in columns.items()]
    return arrays[0] if len(arrays) == 1 else np.hstack([a.reshape(len(a), -1) for a in arrays])


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _numbers(column: pa.ChunkedArray, origin: str) -> Array:
    values, shape = column.combine_chunks(), [len(column)]
    if isinstance(values, pa.FixedShapeTensorArray):
        return values.to_numpy_ndarray()
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            raise InputError(f"{origin}: its lists must all have one length, but have {lengths[:5]}")
        values, shape = values.flatten(), [*shape, lengths[0]]
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    numbers = values.to_numpy(zero_copy_only=False)
    if numbers.dtype.kind not in "biuf":
        raise InputError(f"{origin} holds {column.type}, not numbers. List the numeric ones in data.input.")
    return numbers.reshape(shape)


def _pictures(column: pa.ChunkedArray, origin: str) -> Array:
    contents = (pc.struct_field(column, "bytes") if pa.types.is_struct(column.type) else column).to_pylist()
    if None in contents:
        raise InputError(f"{origin}: row {contents.index(None)} does not hold the bytes of an image")
    return pictures(contents, origin)


def _label_names(table: pa.Table, label: str) -> list[str]:
    try:
        return json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][label]["names"]
    except (TypeError, KeyError, ValueError):
        return []

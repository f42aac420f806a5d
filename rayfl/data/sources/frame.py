"""Turns a table's columns into samples. CSV, Parquet, Hugging Face and data frames all use it."""

import json
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayfl.core.errors import InputError, suggest
from rayfl.core.packing import TOKEN_NAMES
from rayfl.data import limits
from rayfl.data.array_fields import LISTS, array_field, padded_labels
from rayfl.data.dataset import Array
from rayfl.data.features import records
from rayfl.data.images import IMAGE_SUFFIXES, pictures
from rayfl.data.parts import ONE_LABEL_ADVICE, Part
from rayfl.data.sources.source import Columns, setting_of
from rayfl.data.sources.zipped import is_zipped, read_zipped
from rayfl.data.wording import matching_names, normalize_name, short_list

_ROLES = ("label", "client", "split", "attribute", "group", "order")
_LISTS = ("input", "categorical", "ignore", "text", "further_labels")


@dataclass(frozen=True)
class Frame:
    content: pa.Table
    origin: str
    columns: Columns
    folder: Path = Path()  # what the paths of images are relative to
    rows: Array | None = None  # each row's number in a spreadsheet; without them, rows count from 0
    notes: tuple[str, ...] = ()
    listed: frozenset[tuple[str, str]] = frozenset()  # see `Dataset.listed`

    def place(self, row: Any, name: str) -> str:
        return f"{self.origin}: row {row if self.rows is None else self.rows[row]}, column {name!r}"

    def resolved(self) -> "Frame":
        """The frame with `columns` spelt as the table spells them, and with every input listed."""
        present = self.content.column_names
        if not len(self.content):
            raise InputError(f"{self.origin} holds no samples")
        uses = Counter(present)

        def find(key: str, name: str) -> str:
            found = [name] if uses[name] == 1 else matching_names(name, present)
            if not found:
                hint = suggest(name, filter(None, present))
                if key == "label" and self.columns.is_held_out:
                    hint += " If this file has no labels, move it away: data.split then holds out rows."
                raise InputError(f"{self.origin} has no {name!r} for data.{setting_of(key)}. {hint}")
            if len(found) > 1:
                raise InputError(f"{self.origin} has the columns {found[0]!r} and {found[1]!r}. Rename one.")
            return found[0]

        given = replace(self.columns.among(present), label=self.columns.label or self._usual_label())
        names: dict[str, Any] = {key: find(key, name) for key, name in _role_columns(given).items()}
        taken = set(names.values())
        for key in _LISTS:
            names[key] = tuple(dict.fromkeys(find(key, name) for name in getattr(given, key)))
        listed = {(key, normalize_name(name)) for key in _LISTS for name in names[key]}
        notes = self.notes
        taken |= {*names["further_labels"], *names["text"]}
        if names["text"]:
            if others := [repr(name) for name in present if name and name not in taken]:
                notes += (f"The model gets only data.text, and not the columns {short_list(others)}.",)
        elif not names["input"]:
            others = [name for name in present if name not in taken and name not in names["ignore"]]
            index = (self.content.schema.pandas_metadata or {}).get("index_columns", [])
            names["input"] = tuple(find("input", name) for name in others if name and name not in index)
            if left_out := [repr(name) for name in others if not name or name in index]:
                notes += (
                    f"{self.origin}: columns left out as an index, or for lack of a name: "
                    f"{short_list(left_out)}.",
                )
        columns = replace(given, **names)
        if not (columns.input or columns.text):
            raise InputError(f"{self.origin} has no column left for the inputs")
        columns.require(uses, self.origin)
        if unused := set(columns.categorical) - {*columns.input, columns.label}:
            raise InputError(
                f"data.categorical lists {min(unused)!r}, which is neither an input nor the label"
            )
        return replace(self, columns=columns, notes=notes, listed=frozenset(listed))

    def _usual_label(self) -> str | None:
        if not self.columns.has_optional_label:
            return "label"
        lists = {field.name for field in self.content.schema if pa.types.is_nested(field.type)}
        return next((name for name in ("label", "labels") if name in lists), None)

    def part(self) -> Part:
        """The samples of a resolved frame."""
        columns = self.columns
        limits.require_memory(self.content.nbytes, self.origin)
        named = _role_columns(replace(columns, label=None))
        y = self._labels()
        roles: dict[str, Any] = {key: self._values(name, key) for key, name in named.items()}

        def locate(row: int, role: str) -> str:
            return self.place(
                row, (columns.input or columns.text)[0] if role == "input" else getattr(columns, role)
            )

        return Part(
            origin=self.origin,
            x=self._texts() if columns.text else self._inputs(),
            y=y,
            label_columns=columns.labels if columns.further_labels else (),
            label_names=self._class_names.get(columns.label, ()),
            inputs=columns.input,
            notes=self.notes,
            locate=locate,
            listed=self.listed,
            **roles,
        )

    def _column(self, name: str) -> pa.ChunkedArray:
        column = self.content[name]
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        names = self._class_names.get(name)
        if names and name != self.columns.label:
            words = dict(enumerate(names))
            return pa.chunked_array([[words.get(code) for code in column.to_pylist()]], pa.string())
        if name in self.columns.categorical and name not in self._class_names:
            if pa.types.is_nested(column.type) or _holds_images(column.type):
                raise InputError(f"{self.origin}, column {name!r} holds {column.type}, which is no category")
            if pa.types.is_floating(column.type):
                column = pc.if_else(pc.is_nan(column), None, column)
            return column.cast(pa.large_string())
        return column

    @cached_property
    def _class_names(self) -> dict[str | None, list[str]]:
        """The class names of each column that has Hugging Face's type ClassLabel."""
        try:
            features = json.loads(self.content.schema.metadata[b"huggingface"])["info"]["features"]
            return {name: kind["names"] for name, kind in features.items() if "names" in kind}
        except (TypeError, KeyError, ValueError, AttributeError):
            return {}

    def _values(self, name: str, role: str) -> Array:
        column = self._column(name)
        if pa.types.is_nested(column.type):
            advice = f". {ONE_LABEL_ADVICE}" if role == "label" else ""
            raise InputError(
                f"{self.origin}, column {name!r} holds {column.type}, not one {role} a row{advice}"
            )
        if role == "label" and pa.types.is_decimal(column.type):
            column = column.cast(pa.float64())
        return column.to_numpy(zero_copy_only=False)

    def _labels(self) -> Array:
        names = self.columns.labels
        if not names:
            return np.zeros((len(self.content), 0))
        if len(names) > 1:
            return np.stack([self._one_of_several_labels(name) for name in names], axis=1)
        column = self._column(names[0])
        if not (self.columns.targets and _holds_lists(column.type)):
            return self._values(names[0], "label")
        numbers = self._numbers(names[0], column)
        try:
            return padded_labels(numbers) if isinstance(numbers, list) else numbers
        except ValueError as error:
            raise InputError(f"{self.origin}, column {names[0]!r}: {error}") from None

    def _one_of_several_labels(self, name: str) -> Array:
        column = self._column(name)
        if pa.types.is_boolean(column.type) or pa.types.is_decimal(column.type):
            column = column.cast(pa.float64())
        values = column.to_numpy(zero_copy_only=False)
        if values.dtype.kind not in "iuf":
            raise InputError(
                f"{self.origin}, column {name!r} holds {column.type}, but a list in data.label needs numbers"
            )
        if (is_empty := np.isnan(values)).any():
            raise InputError(
                f"{self.place(is_empty.argmax(), name)} has no label. Fill it in, or remove the row."
            )
        return values

    def _texts(self) -> Array:
        texts = np.empty((len(self.content), len(self.columns.text)), np.dtypes.StringDType())
        for place, name in enumerate(self.columns.text):
            column = self._column(name)
            if not _is_text(column.type):
                raise InputError(
                    f"{self.origin}, column {name!r} holds {column.type}, but data.text needs text"
                )
            texts[:, place] = column.fill_null("").to_numpy(zero_copy_only=False)
        return texts

    def _inputs(self) -> Array:
        columns = {name: self._column(name) for name in self.columns.input}
        image_columns = [name for name, column in columns.items() if self._is_image_column(name, column)]
        if image_columns:
            name = image_columns[0]
            if len(columns) > 1:
                raise InputError(
                    f"{self.origin} has the image column {name!r} among {short_list(map(repr, columns))}. "
                    f"Set data.input: {name}"
                )
            return self._pictures(name, columns[name])
        fields: dict[str, Array] = {}
        for name, column in columns.items():
            if _is_text(column.type) or pa.types.is_null(column.type):
                fields[name] = column.cast(pa.large_string()).fill_null("").to_numpy(zero_copy_only=False)
                continue
            numbers = self._numbers(name, column)
            if isinstance(numbers, list):
                fields[name] = array_field(numbers, LISTS)
                continue
            # Another file's ids may be padded to another length.
            are_ids = numbers.ndim == 2 and numbers.dtype.kind in "iu" and TOKEN_NAMES.fullmatch(name)
            if numbers.ndim > 1 and len(columns) == 1 and not are_ids:
                return numbers
            huge = (abs(numbers.reshape(len(numbers), -1)) > np.finfo(np.float32).max).any(axis=1)
            if huge.any():
                raise InputError(f"{self.place(huge.argmax(), name)} has a number too large for float32")
            fields[name] = array_field(numbers, LISTS) if numbers.ndim > 1 else numbers.astype(np.float64)
        if not 0 < len(fields) <= limits.COLUMNS:
            raise InputError(f"{self.origin} has {len(fields):,} input columns; give 1 to {limits.COLUMNS:,}")
        return records(fields)

    def _is_image_column(self, name: str, column: pa.ChunkedArray) -> bool:
        return _holds_images(column.type) or (name not in self.columns.categorical and _names_images(column))

    def _numbers(self, name: str, column: pa.ChunkedArray) -> Array | list[Array]:
        """One array, or one for each row if the rows' lists differ in length."""
        values = column.combine_chunks()
        if isinstance(values, pa.FixedShapeTensorArray) and not values.null_count:
            return values.to_numpy_ndarray()
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        shape, ends = [], None
        while hasattr(values, "value_lengths"):  # each level of nested lists is one more axis
            lengths = values.value_lengths().fill_null(-1).to_numpy()
            if ends is None:
                if values.null_count:
                    raise InputError(
                        f"{self.place(lengths.argmin(), name)} has no list. Fill it in, or remove the row."
                    )
                ends, is_ragged = lengths.cumsum(), bool(np.ptp(lengths))
            elif (differs := lengths != lengths[:1]).any():
                row = np.searchsorted(ends, differs.argmax() * ends[-1] // len(differs), "right")
                raise InputError(
                    f"{self.place(row, name)} has a list of {max(lengths[differs][0], 0)} values, but the "
                    f"first has {max(lengths[0], 0)}. Only the outermost lists may differ in length."
                )
            else:
                shape.append(lengths.max(initial=0))
            values = values.flatten()
        if pa.types.is_decimal(values.type) or pa.types.is_boolean(values.type):
            values = values.cast(pa.float64())
        numbers = values.to_numpy(zero_copy_only=False)
        if numbers.dtype.kind not in "iuf":
            advice = "List it in data.ignore or data.categorical."
            if ends is not None:
                advice = "Turn lists of words into lists of ids, or list the column in data.ignore."
            raise InputError(
                f"{self.origin}, column {name!r} holds {column.type}, not numbers or text. {advice}"
            )
        if ends is None:
            return numbers
        numbers = numbers.reshape(ends[-1], *shape)
        return np.split(numbers, ends[:-1]) if is_ragged else numbers.reshape(len(ends), ends[0], *shape)

    def _pictures(self, name: str, column: pa.ChunkedArray) -> Array:
        contents = []
        for row, cell in enumerate(column.to_pylist()):
            content = (cell["bytes"] or cell.get("path")) if isinstance(cell, dict) else cell
            if not content:
                raise InputError(f"{self.place(row, name)} holds no image")
            if isinstance(content, str) and not is_zipped(content):
                content = self.folder / content.replace("\\", "/")
                if not os.path.isfile(content):  # noqa: PTH113 (Path raises for a name that is too long)
                    raise InputError(
                        f"{self.place(row, name)} names the image {content}, which does not exist"
                    )
            contents.append(content)
        origin = f"{self.origin}, column {name!r}"
        return pictures(read_zipped(contents, origin), origin)


def _role_columns(columns: Columns) -> dict[str, str]:
    """The name of the column for each role that has one."""
    return {role: getattr(columns, role) for role in _ROLES if getattr(columns, role)}


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _holds_lists(kind: pa.DataType) -> bool:
    return hasattr(getattr(kind, "storage_type", kind), "value_field")


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _names_images(column: pa.ChunkedArray) -> bool:
    """Whether the column's first filled cell is the name of an image file."""
    if not _is_text(column.type):
        return False
    first_filled = next((cell for cell in column[:100].to_pylist() if cell), "")
    return first_filled.lower().endswith(IMAGE_SUFFIXES)

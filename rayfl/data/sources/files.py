"""The user's own data: an NPZ or Parquet file, a folder of them, or a function."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from rayfl.core.errors import InputError, failures_as_run_errors, reading, suggest
from rayfl.core.user_code import load_object
from rayfl.data.dataset import SPLIT_WORDS, SPLITS, TRAIN, Array, Dataset
from rayfl.data.parts import Part
from rayfl.data.sources.folders import has_client_folders, read_images
from rayfl.data.sources.parquet import read_parquet
from rayfl.data.sources.source import Columns, Source


def _named_arrays(arrays: Mapping[str, Any], columns: Columns, origin: str) -> Part:
    inputs, label = columns.input or ("x",), columns.label or "y"
    replace(columns, input=inputs, label=label).require(list(arrays), origin)

    def array(name: str) -> Array:
        values = arrays[name]
        try:
            return np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{origin}: {name!r} is no array of one shape: {error}") from error

    x = [array(name) for name in inputs]
    if len({part.shape[:1] for part in x}) > 1:
        raise InputError(f"{origin}: the arrays {list(inputs)} differ in length")
    return Part(
        origin=origin,
        x=x[0] if len(x) == 1 else np.hstack([part.reshape(len(part), -1) for part in x]),
        y=array(label),
        client=array(columns.client) if columns.client else None,
        split=array(columns.split) if columns.split else None,
        attribute=array(columns.attribute) if columns.attribute else None,
        group=array(columns.group) if columns.group else None,
    )


def read_npz(path: Path, columns: Columns) -> Part:
    # NpzFile, unlike np.load, does not answer a damaged file with advice to unpickle it.
    with reading(path, "NPZ"), path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        return _named_arrays(arrays, columns, str(path))


_READERS: dict[str, Callable[[Path, Columns], Part]] = {".npz": read_npz, ".parquet": read_parquet}
# train.parquet, or a shard as Hugging Face names it: train-00000-of-00002.parquet
_SPLIT_FILE = re.compile(rf"(?P<split>{'|'.join(SPLIT_WORDS)})(-\d+-of-(?P<shards>\d+)(-\w+)?)?")


def split_files(folder: Path) -> dict[int, list[Path]]:
    """A folder's `train.*`, `val.*` and `test.*` files, by split."""
    found: dict[int, list[Path]] = {}
    expected = {}
    with reading(folder, "a folder"):
        paths = sorted(folder.iterdir())
    for path in paths:
        if path.suffix.lower() in _READERS and (match := _SPLIT_FILE.fullmatch(path.stem.lower())):
            split = SPLIT_WORDS[match["split"]]
            found.setdefault(split, []).append(path)
            expected[split] = int(match["shards"] or 1)
    for split, files in found.items():
        if len(files) > expected[split]:
            raise InputError(f"{folder} has both {files[0].name} and {files[-1].name}; keep one")
        if len(files) < expected[split]:
            raise InputError(f"{folder} has {len(files)} of the {expected[split]} {SPLITS[split]} files")
    return dict(sorted(found.items()))


def read_folder(folder: Path, columns: Columns) -> Dataset:
    files = split_files(folder)
    if columns.split and len(files) > 1:
        raise InputError(f"data.split names a column, but {folder} is already split into files")
    parts = []
    for split, paths in files.items():
        for path in paths:
            part = _READERS[path.suffix.lower()](path, columns)
            columns = replace(columns, input=columns.input or part.inputs)
            parts.append((split, part))
    return Dataset.of_parts(parts, columns.targets)


class FileSource(Source):
    """A file, a folder with `train.*` and `test.*` files, or a folder of images."""

    has_columns = True

    @property
    def has_clients(self) -> bool:
        path = Path(self.name)
        return path.is_dir() and TRAIN not in split_files(path) and has_client_folders(path)

    def load(self, columns: Columns, seed: int) -> Dataset:
        path = Path(self.name)
        if path.is_dir():
            if TRAIN in split_files(path):
                return read_folder(path, columns)
            if key := columns.first_named():
                raise InputError(f"data.{key} names a column, but {path} has no train.parquet or train.npz")
            return read_images(path)
        if not path.exists():
            beside = [other.name for other in path.parent.glob("*") if other.suffix.lower() in _READERS]
            hint = suggest(path.name, beside) if beside else "Paths in an experiment file are relative to it."
            raise InputError(f"data.source: there is no file or folder {path}. {hint}")
        if path.suffix.lower() not in _READERS:
            raise InputError(f"data.source: {path} is of an unknown type; rayfl reads {', '.join(_READERS)}")
        return Dataset.of_parts([(TRAIN, _READERS[path.suffix.lower()](path, columns))], columns.targets)


class FunctionSource(Source):
    """A function that returns `(x, y)`, or a dict of arrays named as in an NPZ file."""

    has_columns = True

    def load(self, columns: Columns, seed: int) -> Dataset:
        with failures_as_run_errors():
            arrays = load_object(self.name)()
        if isinstance(arrays, tuple) and len(arrays) == 2:
            arrays = {"x": arrays[0], "y": arrays[1]}
        if not isinstance(arrays, Mapping):
            raise InputError(
                f"{self.name} must return (x, y) or a dict of arrays, not {type(arrays).__name__}"
            )
        return Dataset.of_parts([(TRAIN, _named_arrays(arrays, columns, self.name))], columns.targets)

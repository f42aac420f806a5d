"""NumPy's archives. Large inputs are read from them a block at a time."""

import math
from collections import ChainMap
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from rayfl.core.errors import reading
from rayfl.data import limits
from rayfl.data.cache import file_identity
from rayfl.data.dataset import Array
from rayfl.data.parts import Part
from rayfl.data.sources.objects import named_arrays
from rayfl.data.sources.pickled_arrays import read_pickled_arrays
from rayfl.data.sources.source import Columns
from rayfl.data.unread import Blocks, Stream, UnreadArray, block_rows

LEAST_STREAMED_BYTES = 2**20  # small, since a folder may have a file for each client


def read_npz(path: Path, columns: Columns) -> Part:
    # NpzFile, unlike np.load, does not answer a damaged file with advice to unpickle it.
    with reading(path, "NPZ"), path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        assert arrays.zip
        if (pickled := _pickled_dict(arrays.zip, path)) is not None:
            return named_arrays(pickled, columns, str(path))
        inputs = {f"{name}.npy": name for name in columns.input or ("x",)}
        streamed, size = {}, 0
        for member in arrays.zip.infolist():
            if member.filename not in inputs:
                size += member.file_size
                continue
            with arrays.zip.open(member) as content:
                shape, is_by_columns, kind = _read_header(content)
                is_whole = member.file_size - content.tell() == math.prod(shape) * kind.itemsize
            can_stream = is_whole and len(inputs) == 1 and kind.kind in "biuf" and not is_by_columns
            if can_stream and shape and member.file_size >= LEAST_STREAMED_BYTES:
                streamed[inputs[member.filename]] = _unread(path, member, shape, kind)
            else:  # all but 8-bit images become float32
                are_images = kind == np.uint8 and len(shape) in (3, 4)
                size += math.prod(shape) * (1 if are_images else max(kind.itemsize, 4))
        limits.require_memory(size, path)
        return named_arrays(ChainMap[str, Any](streamed, arrays), columns, str(path))  # type: ignore[arg-type]


def _pickled_dict(archive: ZipFile, path: Path) -> dict[str, Array] | None:
    """PFLlib saves a client's `x` and `y` as one dict, under the name `data`."""
    if archive.namelist() != ["data.npy"]:
        return None
    with archive.open("data.npy") as content:
        shape, _, kind = _read_header(content)
        if shape or not kind.hasobject:
            return None
        limits.require_memory(2 * archive.getinfo("data.npy").file_size, path)
        return read_pickled_arrays(content)


def _read_header(content: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(content) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(content)


def _unread(path: Path, member: ZipInfo, shape: tuple[int, ...], kind: np.dtype[Any]) -> UnreadArray:
    length, sample_shape = shape[0], shape[1:]
    identity, step = f"{file_identity(path)} {member.filename} {member.CRC}", block_rows(sample_shape, kind)

    def blocks() -> Blocks:
        with reading(path, "NPZ"), ZipFile(path) as archive, archive.open(member) as content:
            _read_header(content)
            for first in range(0, length, step):
                own = min(step, length - first), *sample_shape
                yield np.frombuffer(content.read(math.prod(own) * kind.itemsize), kind).reshape(own)

    return UnreadArray(sample_shape, kind, (Stream(length, blocks, lambda: identity),))

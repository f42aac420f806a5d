"""Clients' states on disk: records, appended to numbered files that never change once they are sealed.

A record is the length of a JSON header, the header (each tensor's name, type and shape), and then the
tensors' bytes. A round may spill hundreds of small states, and safetensors takes six times as long for each.
"""

import io
import json
import os
import zlib
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from rayfl.core.flat_layout import Entries
from rayfl.core.tensors import Tensors, bytes_of
from rayfl.storage.files import FORMAT, DamagedFileError, writing
from rayfl.storage.uncached import UncachedWriter

_MARK = f"rayfl client states, format {FORMAT}\n".encode()

Record = list[bytes | memoryview]  # its parts


class Place(NamedTuple):
    segment: int
    offset: int
    length: int
    checksum: int


def record_parts(entries: Entries, contents: Iterable[memoryview]) -> Record:
    return [_header(entries), *contents]


@lru_cache(16)
def _header(entries: Entries) -> bytes:
    header = json.dumps([(name, str(dtype).partition(".")[2], shape) for name, dtype, shape in entries])
    return len(header).to_bytes(4, "little") + header.encode()


def encode(tensors: Tensors) -> bytes:
    entries = tuple((name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items())
    contents = (bytes_of(tensor.detach().contiguous()).numpy().data for tensor in tensors.values())
    return b"".join(record_parts(entries, contents))


def decode(record: bytes) -> Tensors:
    file, tensors = io.BytesIO(record), {}
    for name, dtype, shape in json.loads(file.read(int.from_bytes(file.read(4), "little"))):
        tensors[name] = tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        file.readinto(bytes_of(tensor).numpy().data)
    return tensors


class Segments:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: int | None = None
        self.unsealed_bytes = 0

    def path(self, segment: int) -> Path:
        return self._folder / f"{segment:08d}.states"

    def append(self, records: Iterable[Record], will_be_read: bool = True) -> list[Place]:
        """Records that will not be read are kept out of the system's cache."""
        with writing(self._folder):
            if self._open is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                number = max(self._existing(), default=0) + 1
                self.path(number).write_bytes(_MARK)
                self._open = number
            places = []
            with self.path(self._open).open("ab") as file:
                end, writer = file.tell(), file if will_be_read else UncachedWriter(file)
                for record in records:
                    start, checksum = end, 0
                    for part in record:
                        end, checksum = end + writer.write(part), zlib.crc32(part, checksum)
                    places.append(Place(self._open, start, end - start, checksum))
                    self.unsealed_bytes += end - start
                writer.flush()
        return places

    def read(self, place: Place) -> bytes:
        path = self.path(place.segment)
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                record = file.read(place.length)
        except OSError as error:
            raise DamagedFileError(f"{path} is damaged ({error.strerror})") from error
        if zlib.crc32(record) != place.checksum:
            raise DamagedFileError(f"{path} is damaged (a checksum is wrong)")
        return record

    def is_sparse(self, segment: int, live_bytes: float) -> bool:
        """Whether the file is sealed, and more than half of it is outdated."""
        return segment != self._open and 2 * live_bytes < self.path(segment).stat().st_size - len(_MARK)

    def seal(self) -> None:
        """Make all that was appended durable. Later records go to a new file."""
        if self._open is not None:
            with writing(self._folder), self.path(self._open).open("r+b") as file:
                os.fsync(file.fileno())
        self._open, self.unsealed_bytes = None, 0

    def keep_only(self, segments: Collection[int]) -> None:
        for number in set(self._existing()).difference(segments):
            self.path(number).unlink()

    def _existing(self) -> list[int]:
        return [int(path.stem) for path in self._folder.glob("*.states") if path.stem.isdecimal()]

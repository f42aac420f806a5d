"""Decoded samples on disk. They are mapped into memory, so they may be larger than it.

An entry is a folder, named by a hash of all that its samples follow from. It holds `samples.npy`,
`notices.json`, and the hashes that have been taken of the samples. It appears whole or not at all.
"""

import hashlib
import json
import math
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from filelock import FileLock, Timeout
from numpy.lib import format as npy
from numpy.typing import NDArray
from rich.filesize import decimal

from rayfl.core.errors import InputError, RunError
from rayfl.core.heartbeat import beat
from rayfl.core.machine import free_disk, user_cache
from rayfl.core.notices import announce
from rayfl.data import limits

FORMAT = 1
SAMPLES_FILE = "samples.npy"
_DAY = 24 * 3600
_KEPT_SECONDS, _PROTECTED_SECONDS = 30 * _DAY, _DAY  # since an entry was last opened
_SPARE_DISK = 2**30


class SamplesLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class PendingSamples(NamedTuple):
    """Samples that are yet to be made. Each of `runs` is a row's number, and the rows from there on."""

    layout: SamplesLayout
    runs: Iterable[tuple[int, NDArray[Any]]]
    notices: list[str]  # complete once `runs` has ended

    def in_memory(self, what: str, advice: str) -> NDArray[Any]:
        limits.require_memory(self.layout.nbytes, what, advice)
        x = np.empty(*self.layout)
        for first, rows in self.runs:
            x[first : first + len(rows)] = rows
        return x


class MappedArray(np.ndarray[Any, Any]):
    """An entry's samples, which are read-only. A pickle of them holds only the entry's path."""

    entry: Path | None = None  # a view or a copy has none
    mapping: mmap.mmap

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        return (open_entry, (self.entry,)) if self.entry else np.asarray(self).__reduce_ex__(protocol)


def cache_folder() -> Path:
    return user_cache() / f"decoded-{FORMAT}"


def entry_of(x: NDArray[Any]) -> Path | None:
    return x.entry if isinstance(x, MappedArray) else None


def find(key: str) -> tuple[NDArray[Any], list[str]] | None:
    """The samples and their notices. A damaged entry counts as absent."""
    entry = cache_folder() / key
    with suppress(OSError, ValueError):
        return _mapped(entry), notices_of(entry)
    return None


def notices_of(entry: Path) -> list[str]:
    return list(json.loads((entry / "notices.json").read_bytes()))


def open_entry(entry: Path) -> MappedArray:
    if (x := find_copy(entry)) is None:
        raise RunError(
            f"the decoded samples in {entry} are gone. Give the command again to decode them anew."
        )
    return x


def find_copy(entry: Path) -> MappedArray | None:
    """`entry` may be another machine's path. This one's copy of it has the same name."""
    for place in (cache_folder() / entry.name, entry):
        with suppress(OSError, ValueError):
            return _mapped(place)
    return None


def store(key: str, samples: PendingSamples, what: str, advice: str) -> tuple[NDArray[Any], list[str]]:
    """Where the cache cannot take the samples, they stay in memory."""
    began, size, folder = time.perf_counter(), samples.layout.nbytes, cache_folder()
    try:
        make_room(size)
    except OSError as error:
        advice = f"Nor can {folder} hold them: {error.strerror}. {advice} Or set XDG_CACHE_HOME."
        return samples.in_memory(what, advice), samples.notices
    try:
        with locked(key):
            if known := find(key):  # another process was quicker
                return known
            write_entry(key, samples)
    except OSError as error:
        raise InputError(
            f"{what} cannot be written to {folder}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
        ) from error
    seconds = time.perf_counter() - began
    announce(f"Decoded {what} in {seconds:.1f} s. Later runs find them in {folder} ({decimal(size)}).")
    return open_entry(folder / key), samples.notices


def file_identity(path: Path) -> str:
    """A copy may keep a file's time of modification, but not that of its last change."""
    status = path.stat()
    return repr((str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@contextmanager
def locked(key: str) -> Iterator[None]:
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # the samples may be confidential
    lock = FileLock(cache_folder() / f"{key}.lock")
    while not lock.is_locked:
        beat()
        with suppress(Timeout):
            lock.acquire(timeout=1)
    try:
        yield
    finally:
        lock.release()


def write_entry(key: str, samples: PendingSamples) -> None:
    """The caller holds the key's lock. Writing through a mapping would answer a full disk with a crash."""
    entry, scratch = cache_folder() / key, cache_folder() / f"{key}.partial"
    shape, dtype = samples.layout
    try:
        scratch.mkdir(exist_ok=True)
        with (scratch / SAMPLES_FILE).open("wb") as file:
            npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
            start, row_bytes = file.tell(), samples.layout.nbytes // shape[0]
            for first, rows in samples.runs:
                file.seek(start + first * row_bytes)
                file.write(np.ascontiguousarray(rows, dtype).data)
            file.flush()
            os.fsync(file.fileno())
        (scratch / "notices.json").write_text(json.dumps(samples.notices), encoding="utf-8")
        shutil.rmtree(entry, ignore_errors=True)
        scratch.replace(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remembered_hash(x: NDArray[Any], question: Iterable[Any], answer: Callable[[], str]) -> str:
    """A SHA-256 hash that reads much of `x`. The buffers of `question` are all else that it depends on."""
    if not (entry := entry_of(x)):
        return answer()
    name = hashlib.sha256()
    for buffer in question:
        name.update(buffer)
    path = entry / f"{name.hexdigest()}.sha256"
    with suppress(OSError, ValueError):
        if len(known := bytes.fromhex(path.read_text(encoding="ascii"))) == name.digest_size:
            return known.hex()
    found = answer()
    with suppress(OSError):
        path.write_text(found, encoding="ascii")
    return found


def prefetch(x: NDArray[Any], rows: NDArray[Any]) -> None:
    """If `x` is too large to stay in memory, ask the disk for all these rows at once."""
    if isinstance(x, MappedArray) and x.entry and _is_paged(x.nbytes):
        start, row_bytes = len(x.mapping) - x.nbytes, x.strides[0]
        for first in (start + rows * row_bytes).tolist():
            x.mapping.madvise(
                mmap.MADV_WILLNEED, first - first % mmap.PAGESIZE, row_bytes + first % mmap.PAGESIZE
            )


def _is_paged(size: int) -> bool:
    return size > limits.MEMORY_BYTES and hasattr(mmap, "MADV_WILLNEED")


def _mapped(entry: Path) -> MappedArray:
    with (entry / SAMPLES_FILE).open("rb") as file:
        npy.read_magic(file)
        shape, _, dtype = npy.read_array_header_1_0(file)
        start, mapping = file.tell(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    x = np.frombuffer(mapping, dtype, offset=start).reshape(shape).view(MappedArray)
    x.entry, x.mapping = entry, mapping
    with suppress(OSError):
        os.utime(entry)
    return x


def make_room(size: int) -> None:
    """Remove the entries that have long been unused, and then the oldest until `size` bytes fit."""
    folder = cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "writable").touch()
    ages = {}
    for entry in folder.iterdir():
        with suppress(FileNotFoundError):
            ages[entry] = time.time() - entry.stat().st_mtime if entry.is_dir() else 0
    for entry in sorted(ages, key=ages.__getitem__, reverse=True):
        is_short = free_disk(folder) < size + _SPARE_DISK
        if ages[entry] > (_PROTECTED_SECONDS if is_short else _KEPT_SECONDS):
            shutil.rmtree(entry, ignore_errors=True)
    if free_disk(folder) < size + _SPARE_DISK:
        raise OSError(0, f"its disk has only {decimal(free_disk(folder))} free")

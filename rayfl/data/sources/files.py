"""The user's own files: one table or archive, a folder of them, or a folder of images."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from numpy.lib.npyio import NpzFile

from rayfl.core.errors import InputError, reading, suggest
from rayfl.data import limits
from rayfl.data.dataset import SPLIT_WORDS, SPLITS, TRAIN, Dataset
from rayfl.data.parts import Part
from rayfl.data.sources.delimited import read_csv
from rayfl.data.sources.folders import has_client_folders, read_images, visible_entries
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.hugging_face import is_saved_dataset, read_hugging_face
from rayfl.data.sources.leaf import leaf_files, read_leaf
from rayfl.data.sources.numerals import Decimal
from rayfl.data.sources.objects import named_arrays
from rayfl.data.sources.source import Columns, Source, read_parts
from rayfl.data.wording import short_list


def read_npz(path: Path, columns: Columns) -> Part:
    # NpzFile, unlike np.load, does not answer a damaged file with advice to unpickle it.
    with reading(path, "NPZ"), path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        assert arrays.zip
        limits.require_memory(sum(member.file_size for member in arrays.zip.infolist()), path)
        return named_arrays(arrays, columns, str(path))


def read_parquet(path: Path, columns: Columns) -> Part:
    with reading(path, "Parquet"), pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(k) for group in groups for k in range(group.num_columns)]
        # Repeated values take almost no space in the file, so each value counts as at least 4 bytes.
        limits.require_memory(sum(max(c.total_uncompressed_size, 4 * c.num_values) for c in chunks), path)
        table = file.read()
    return Frame(table, str(path), columns, path.parent).resolved().part()


_READERS: dict[str, Callable[[Path, Columns], Part]] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
    ".npz": read_npz,
    ".json": read_leaf,
}
# train.parquet, or a shard as Hugging Face names it: train-00000-of-00002.parquet
_SPLIT_FILE = re.compile(rf"(?P<split>{'|'.join(SPLIT_WORDS)})(-\d+-of-(?P<shards>\d+)(-\w+)?)?")
Files = Mapping[int, list[Path]]  # by split


def split_files(folder: Path) -> Files:
    """A folder's `train.*`, `val.*` and `test.*` files."""
    found: dict[int, list[Path]] = {}
    expected = {}
    for path in visible_entries(folder):
        match = _SPLIT_FILE.fullmatch(path.stem.lower())
        if match and path.suffix.lower() in _READERS:
            split = SPLIT_WORDS[match["split"]]
            found.setdefault(split, []).append(path)
            expected[split] = int(match["shards"] or 1)
    for split, files in found.items():
        if len(files) > expected[split]:
            raise InputError(f"{folder} has both {files[0].name} and {files[-1].name}; keep one")
        if len(files) < expected[split]:
            raise InputError(f"{folder} has {len(files)} of the {expected[split]} {SPLITS[split]} files")
    return dict(sorted(found.items()))


def read_files(home: Path, files: Files, columns: Columns, decimal: Decimal | None = None) -> Dataset:
    """`home` is the single file, or the folder that holds `files`."""
    readers = []
    for split, paths in files.items():
        for path in paths:
            read = _READERS[path.suffix.lower()]
            if read is read_csv:
                read = partial(read_csv, decimal=decimal)
            readers.append((split, partial(read, path)))
    notes = []
    if home.is_dir():
        used = set(_all_paths(files))
        unread = [
            path.name
            for path in visible_entries(home)
            if path not in used and path.suffix.lower() in _READERS
        ]
        if unread:
            notes.append(f"{home}: these files are not read: {short_list(unread)}.")
    return read_parts(readers, columns, str(home), notes)


def _all_paths(files: Files) -> list[Path]:
    return [path for paths in files.values() for path in paths]


class FileSource(Source):
    """A file, or a folder of `train.*` and `test.*` files, LEAF's files, a saved dataset, or images."""

    has_columns = True

    decimal: Decimal | None = None  # of a CSV file; by default, what its numbers show

    def _files(self) -> Files:
        path = Path(self.name)
        if not path.is_dir():
            return {TRAIN: [path]}
        if is_saved_dataset(path):
            return {}
        files = split_files(path)
        return files if TRAIN in files else leaf_files(path)

    @property
    def has_clients(self) -> bool:
        if files := self._files():
            return files[TRAIN][0].suffix.lower() == ".json"
        return not is_saved_dataset(Path(self.name)) and has_client_folders(Path(self.name))

    def load(self, columns: Columns, seed: int) -> Dataset:
        path = Path(self.name)
        files = self._files()
        if not path.exists():
            beside = [other.name for other in path.parent.glob("*") if other.suffix.lower() in _READERS]
            hint = suggest(path.name, beside) if beside else "Paths in an experiment file are relative to it."
            raise InputError(f"data.source: there is no file or folder {path}. {hint}")
        if not path.is_dir() and path.suffix.lower() not in _READERS:
            raise InputError(f"data.source: {path} is of an unknown type; rayfl reads {', '.join(_READERS)}")
        has_csv = any(_READERS[file.suffix.lower()] is read_csv for file in _all_paths(files))
        if self.decimal and not has_csv:
            raise InputError(f"data.source.decimal applies to CSV and TSV files, and {path} has none")
        if files:
            return read_files(path, files, columns, self.decimal)
        if is_saved_dataset(path):
            return read_hugging_face(self.name, columns)
        if key := columns.first_named():
            raise InputError(
                f"data.{key} names a column, but {path} has no train.csv, train.parquet or train.npz. "
                "To read one table, name its file."
            )
        return read_images(path)

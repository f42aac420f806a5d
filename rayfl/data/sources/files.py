"""The user's own files: one table or archive, a folder of them, or a folder of images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow.parquet as pq
from pydantic import BeforeValidator

from rayfl.core.errors import InputError, reading, suggest
from rayfl.core.notices import Caution
from rayfl.data import limits
from rayfl.data.dataset import TRAIN, Dataset
from rayfl.data.parts import Part
from rayfl.data.sources.delimited import read_csv
from rayfl.data.sources.folders import has_client_folders, image_files, read_images, visible_entries
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.hugging_face import is_saved_dataset, read_hugging_face
from rayfl.data.sources.layouts import (
    OTHER_SPREADSHEETS,
    SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    ClientFile,
    Files,
    client_files,
    names_a_split,
    split_files,
    split_files_of_any_type,
    suffix_of,
)
from rayfl.data.sources.leaf import leaf_files, looks_like_leaf, read_leaf
from rayfl.data.sources.npz import read_npz
from rayfl.data.sources.numerals import Decimal
from rayfl.data.sources.source import ColumnName, Columns, Source, read_parts
from rayfl.data.sources.workbook import read_workbook
from rayfl.data.wording import short_list


def read_parquet(path: Path, columns: Columns) -> Part:
    with reading(path, "Parquet"), pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(k) for group in groups for k in range(group.num_columns)]
        # Repeated values take almost no space in the file, so each value counts as at least 4 bytes.
        limits.require_memory(sum(max(c.total_uncompressed_size, 4 * c.num_values) for c in chunks), path)
        table = file.read()
    return Frame(table, str(path), columns, path.parent).resolved().part()


def read_files(home: Path, files: Files, columns: Columns, decimal: Decimal | None = None) -> Dataset:
    """`home` is the single file, or the folder that holds `files`."""
    return FileSource(name=str(home), decimal=decimal).read(_without_clients(files), columns)


def _without_clients(files: Files) -> list[ClientFile]:
    return [ClientFile(split, None, path) for split, paths in files.items() for path in paths]


def _tables_in(folder: Path) -> list[ClientFile]:
    by_split = split_files_of_any_type(folder)
    return _without_clients(by_split) if TRAIN in by_split else client_files(folder)


def _has_image_classes(folder: Path) -> bool:
    """A single folder of images, such as plots/, is not a set of classes."""
    folders = (levels for levels, _ in image_files(folder))
    first = next(folders, None)
    return any(levels != first for levels in folders)


def _header_option(given: Any) -> Any:
    """A row's number, as pandas takes it, would otherwise pass for true or false."""
    if isinstance(given, bool | list | tuple | None):
        return given
    raise InputError(f"expected true, false or a list of the columns' names, not {given!r}")


class FileSource(Source):
    """A file, or a folder: of `train.*` and `test.*`, clients' files, LEAF's, a saved dataset, or images."""

    has_columns = True

    decimal: Decimal | None = None  # of a text table; by default, what its numbers show
    # The names that a table lacks, or whether it has any.
    header: Annotated[bool | tuple[ColumnName, ...] | None, BeforeValidator(_header_option)] = None
    sheet: ColumnName | None = None  # of a workbook; by default, the one that has the label

    def _files(self) -> list[ClientFile]:
        path = Path(self.name)
        if not path.is_dir():
            return [ClientFile(TRAIN, None, path)]
        if is_saved_dataset(path):
            return []
        if TRAIN not in split_files(path):
            leaf = _without_clients(leaf_files(path))
            if any(looks_like_leaf(file.path) for file in leaf):
                return leaf
            if any(path.glob("train/*.npz")):  # PFLlib keeps what it has downloaded beside them
                return [file for file in _tables_in(path) if suffix_of(file.path) == ".npz"]
            if _has_image_classes(path):  # tables and lists beside folders of images only describe them
                return leaf
            return _tables_in(path) or leaf
        return _tables_in(path)

    @property
    def has_clients(self) -> bool:
        if files := self._files():
            return files[0].client is not None or suffix_of(files[0].path) == ".json"
        return not is_saved_dataset(Path(self.name)) and has_client_folders(Path(self.name))

    def load(self, columns: Columns, seed: int) -> Dataset:
        path = Path(self.name)
        files = self._files()
        if not path.exists():
            beside = [other.name for other in path.parent.glob("*") if suffix_of(other) in SUFFIXES]
            hint = suggest(path.name, beside) if beside else "Paths in an experiment file are relative to it."
            if "*" in self.name:
                hint = "Patterns are not expanded. For a file for each client, name their folder."
            raise InputError(f"data.source: there is no file or folder {path}. {hint}")
        if not path.is_dir() and suffix_of(path) not in SUFFIXES:
            raise _unknown_type(path)
        if files or is_saved_dataset(path) or next(image_files(path), None):
            self._refuse_unused_options({suffix_of(file.path) for file in files})
        if files:
            return self.read(files, columns)
        if is_saved_dataset(path):
            return read_hugging_face(self.name, columns)
        spreadsheets = [other for other in visible_entries(path) if suffix_of(other) in OTHER_SPREADSHEETS]
        if spreadsheets and not next(image_files(path), None):
            raise _unknown_type(spreadsheets[0])
        tables = [other for other in visible_entries(path) if suffix_of(other) in SUFFIXES]
        if len(tables) == 1 and not next(image_files(path), None):
            raise InputError(
                f"data.source: {path} has no train.csv, train.parquet or train.npz, and no table for each of "
                f"several clients. To read {tables[0].name}, name that file."
            )
        if key := columns.first_named():
            raise InputError(
                f"data.{key} names a column, but {path} has no train.csv, train.parquet or train.npz, and no "
                "table for each of several clients. To read one table, name its file."
            )
        return read_images(path)

    def _refuse_unused_options(self, suffixes: set[str]) -> None:
        tables = ("CSV files and workbooks", (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES))
        options = {"decimal": tables, "header": tables, "sheet": ("workbooks", WORKBOOK_SUFFIXES)}
        for option, (kinds, own) in options.items():
            if getattr(self, option) is not None and suffixes.isdisjoint(own):
                raise InputError(f"data.source.{option} applies to {kinds}, and {self.name} has none")

    def read(self, files: Sequence[ClientFile], columns: Columns) -> Dataset:
        home = Path(self.name)
        notes = _unread_file_notices(home, files) if home.is_dir() else []
        clients = list(dict.fromkeys(file.client for file in files if file.client is not None))
        if clients and not columns.client:
            notes.append(f"{home}: the files' names give {len(clients):,} clients: {short_list(clients)}.")
        readers = [(file.split, partial(self._read_file, file)) for file in files]
        return read_parts(readers, columns, self.name, notes, are_peers=bool(clients))

    def _read_file(self, file: ClientFile, columns: Columns) -> Part:
        part = self._reader(suffix_of(file.path))(file.path, columns)
        if file.client is None or columns.client:
            return part
        return replace(part, client=np.full(part.x.shape[:1], file.client))

    def _reader(self, suffix: str) -> Callable[[Path, Columns], Part]:
        if suffix in TEXT_SUFFIXES:
            return partial(read_csv, decimal=self.decimal, header=self.header)
        if suffix in WORKBOOK_SUFFIXES:
            return partial(read_workbook, decimal=self.decimal, header=self.header, sheet=self.sheet)
        return {".parquet": read_parquet, ".npz": read_npz, ".json": read_leaf}[suffix]


def _unknown_type(path: Path) -> InputError:
    if suffix_of(path) in OTHER_SPREADSHEETS:
        return InputError(
            f"data.source: rayfl does not read {path}. Open it, and save it as .xlsx or as CSV."
        )
    if suffix_of(path) in (".zip", ".bz2", ".xz", ".7z", ".zst", ".tar", ".tar.gz", ".tgz"):
        return InputError(f"data.source: rayfl does not read {path}. Unpack it first.")
    known = ", ".join(suffix for suffix in SUFFIXES if not suffix.endswith(".gz"))
    return InputError(f"data.source: {path} is of an unknown type; rayfl reads {known} and .csv.gz")


def _unread_file_notices(home: Path, files: Sequence[ClientFile]) -> list[str]:
    used = {file.path for file in files}
    unread = [
        path
        for path in visible_entries(home)
        if path not in used and suffix_of(path) in (*SUFFIXES, *OTHER_SPREADSHEETS) and path.name[:2] != "~$"
    ]
    if not unread:
        return []
    notice = f"{home}: these files are not read: {short_list(path.name for path in unread)}."
    is_suspect = any(names_a_split(path) or suffix_of(path) in OTHER_SPREADSHEETS for path in unread)
    return [Caution(notice) if is_suspect else notice]

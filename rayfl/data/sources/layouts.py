"""Finds the data files of a folder, and what their names say about their split and their client."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rayfl.core.errors import InputError
from rayfl.data.dataset import SPLIT_WORDS, SPLITS, TRAIN
from rayfl.data.parts import unique_values
from rayfl.data.sources.folders import visible_entries

# Where a folder has a split in two forms, one of these is read, and the other is passed over.
MAIN_SUFFIXES = (".csv", ".tsv", ".parquet", ".npz", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# Such a file may be a note or a list of names. It counts only where the training data has its suffix too.
_LOOSE_SUFFIXES = (".txt", ".dat", ".data", ".tab")
TEXT_SUFFIXES = tuple(end + packed for packed in ("", ".gz") for end in (".csv", ".tsv", *_LOOSE_SUFFIXES))
SUFFIXES = tuple(dict.fromkeys((*MAIN_SUFFIXES, *WORKBOOK_SUFFIXES, *TEXT_SUFFIXES)))
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")

_SPLIT = "|".join(SPLIT_WORDS)
# train.parquet, or a shard as Hugging Face names it: train-00000-of-00002.parquet
_SPLIT_FILE = re.compile(rf"(?P<split>{_SPLIT})(-\d+-of-(?P<shards>\d+)(-\w+)?)?")
_SPLIT_WORDS = SPLIT_WORDS | {"training": TRAIN, "testing": SPLIT_WORDS["test"]}
_SPLIT_IN_NAME = re.compile(rf"(?i)(?:^|[-_. /])({'|'.join(_SPLIT_WORDS)})(?:[-_. /]|$)")
_OTHER_SPLIT_IN_NAME = re.compile(r"(?i)(^|[-_. ])(dev|eval|hold[-_]?out)([-_. ]|$)")
# Excel keeps ~$a.xlsx beside an open a.xlsx.
_NOT_DATA = re.compile(
    r"(?i)~\$|(readme|licen[cs]e|notes?|(data[-_ ]?)?dictionary|codebook|metadata|sample_submission)\b"
)
Files = Mapping[int, list[Path]]  # by split


class ClientFile(NamedTuple):
    split: int
    client: str | None  # None for a val or test file that belongs to no client
    path: Path


def suffix_of(path: Path) -> str:
    """In lower case, and with `.csv.gz` as one suffix."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() + suffix if suffix == ".gz" else suffix


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def names_a_split(path: Path) -> bool:
    return bool(_SPLIT_IN_NAME.search(stem_of(path)) or _OTHER_SPLIT_IN_NAME.search(stem_of(path)))


def split_files(folder: Path, suffixes: tuple[str, ...] = MAIN_SUFFIXES) -> Files:
    """A folder's `train.*`, `val.*` and `test.*` files."""
    found: dict[int, list[Path]] = {}
    expected = {}
    for path in visible_entries(folder):
        match = _SPLIT_FILE.fullmatch(stem_of(path).lower())
        if match and suffix_of(path) in suffixes:
            split = SPLIT_WORDS[match["split"]]
            found.setdefault(split, []).append(path)
            expected[split] = int(match["shards"] or 1)
    for split, files in found.items():
        if len(files) > expected[split]:
            raise InputError(f"{folder} has both {files[0].name} and {files[-1].name}; keep one")
        if len(files) < expected[split]:
            raise InputError(f"{folder} has {len(files)} of the {expected[split]} {SPLITS[split]} files")
    return dict(sorted(found.items()))


def split_files_of_any_type(folder: Path) -> Files:
    """As `split_files`. A split that has no file of a main type may have one of another."""
    found = dict(split_files(folder))
    others = [suffix for suffix in SUFFIXES if suffix not in (*MAIN_SUFFIXES, *_LOOSE_SUFFIXES)]
    for suffix in (*others, *_LOOSE_SUFFIXES):
        own = split_files(folder, (suffix,))
        if suffix in others or (TRAIN in own and TRAIN not in found):
            found = {**own, **found}
    return dict(sorted(found.items()))


def client_files(folder: Path) -> list[ClientFile]:
    """The files of a folder that has some for each client, by split and client; or none.

    A path such as north.csv, north_test.csv, test/north.csv or north/test.csv names a client and a split.
    If there are no such files, each subfolder is a client, as in north/visits.csv. Files with only one name
    beside their splits, such as visits_train.csv and visits_test.csv, have no client.
    """
    entries = visible_entries(folder)
    inner = [path for own in filter(entries.get, entries) for path in visible_entries(own)]
    named = [
        path for path in inner if {path.parent.name.lower(), stem_of(path).lower()} & _SPLIT_WORDS.keys()
    ]
    tables = _tables([*entries, *named])
    keys = [_split_and_client(path.relative_to(folder)) for path in tables]
    if all(split != TRAIN for split, _ in keys):
        own = _tables([path for path in inner if path not in tables])
        keys += [(_split_and_client(Path(path.name))[0], printable(path.parent.name)) for path in own]
        tables += own
    found: dict[tuple[int, str | None], Path] = {}
    for key, path in zip(keys, tables, strict=True):
        if key in found:
            first, second = (one.relative_to(folder) for one in (found[key], path))
            raise InputError(f"{folder} has both {first} and {second}; keep one")
        found[key] = path
    trained = [client for split, client in found if split == TRAIN]
    if len(trained) == 1 < len(found) and all(client == trained[0] for _, client in found):
        return sorted(ClientFile(split, None, path) for (split, _), path in found.items())
    if len(trained) < 2 or None in trained:
        return []
    clients, _ = unique_values(np.array([client or "" for _, client in found]))
    places = {client: place for place, client in enumerate(clients.tolist())}
    files = [ClientFile(split, client, path) for (split, client), path in found.items()]
    return sorted(files, key=lambda file: (file.split, places[file.client or ""]))


def _tables(paths: list[Path]) -> list[Path]:
    paths = [path for path in paths if suffix_of(path) in SUFFIXES and suffix_of(path) != ".json"]
    paths = [path for path in paths if not _NOT_DATA.match(path.name) and path.is_file()]
    return [path for path in paths if suffix_of(path) not in _LOOSE_SUFFIXES] or paths


def printable(name: str) -> str:
    """Bytes that are not UTF-8 are escaped, since the name must be written to the result tables."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _split_and_client(path: Path) -> tuple[int, str | None]:
    name = printable(path.with_name(stem_of(path)).as_posix())
    match = _SPLIT_IN_NAME.search(name)
    if match is None:
        return TRAIN, name
    rest = [part for part in (name[: match.start()], name[match.end() :]) if part]
    return _SPLIT_WORDS[match[1].lower()], "_".join(rest) or None

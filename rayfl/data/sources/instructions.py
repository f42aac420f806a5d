"""Instructions and their answers, from JSON and JSON Lines. The classes of such a source are its tasks."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from rayfl.core.errors import InputError, reading, suggest
from rayfl.core.text import decode_text
from rayfl.data import limits
from rayfl.data.dataset import SPLIT_WORDS, TRAIN, Dataset
from rayfl.data.parts import Part, unique_values
from rayfl.data.sources.frame import Frame
from rayfl.data.sources.source import Columns, Source, read_parts

_SUFFIXES = (".json", ".jsonl")
_SPLIT_WORDS = SPLIT_WORDS | {"training": TRAIN, "dev": SPLIT_WORDS["val"]}
_SPACE = re.compile(r"\s*")
_BETWEEN_RECORDS = re.compile(r"\s*,?\s*")
Record = dict[str, Any]


def text_dataset(
    texts: Sequence[Sequence[str]], tasks: Sequence[str], split: Sequence[int], clients: Sequence[str]
) -> Dataset:
    """`texts` has an instruction, an input and an answer for each sample."""
    names, y = unique_values(np.array(tasks))
    x = np.array(texts, np.dtypes.StringDType())
    return Dataset(x, y.astype(np.int64), tuple(map(str, names)), np.array(split, np.int8), np.array(clients))


def holds_instructions(path: Path) -> bool:
    """Tells instructions from LEAF's JSON, which is never an array and has no key `instruction`."""
    if path.is_dir():
        files = _files(path)
        return bool(files) and holds_instructions(files[0])
    if path.suffix.lower() != ".json" or not path.is_file():
        return path.suffix.lower() == ".jsonl"
    with reading(path, "JSON"), path.open("rb") as file:
        start = file.read(4096)
    # `start` may end inside a character, so it is not decoded. Both signs are ASCII in any encoding.
    ascii_bytes = re.sub(rb"[\0\x80-\xff]", b"", start).lstrip()
    return ascii_bytes.startswith(b"[") or bool(re.search(rb'(?i)"instruction"\s*:', ascii_bytes))


class InstructionFiles(Source):
    """A file, or a folder in which, or one level below which, each file's name says its split.

    With `data.text`, the records are the rows of a table.
    """

    has_columns = True
    usual_task: ClassVar[str] = "generation"

    @property
    def has_clients(self) -> bool:
        return True

    def has_clients_under(self, text: tuple[str, ...]) -> bool:
        return not text

    def accept(self, columns: Columns) -> None:
        if columns.text:
            super().accept(columns)
        elif unused := [key for key, _ in columns.named() if key not in ("label", "client", "split")]:
            raise InputError(f"{unused[0]} does not apply to instructions, whose fields have fixed names")

    def load(self, columns: Columns, seed: int) -> Dataset:
        home = Path(self.name)
        if not home.exists():
            raise InputError(
                f"data.source: there is no file {home}. Paths in an experiment are relative to it."
            )
        files = {path: _split_of(path, home) for path in _files(home)} if home.is_dir() else {home: TRAIN}
        if TRAIN not in files.values():
            raise InputError(f"data.source: {home} has no JSON file with `train` or `training` in its name")
        limits.require_memory(sum(path.stat().st_size for path in files), home)
        found = []
        notes = []
        for path, split in files.items():
            with reading(path, "text"):
                text, encoding_notes = decode_text(path.read_bytes(), path)
            notes += encoding_notes
            found += [(place, record, split) for place, record in _records(text, path)]
        if not found:
            raise InputError(f"data.source: {home} holds no records")
        if columns.text:
            splits_found = sorted({split for _, _, split in found})
            readers = [
                (code, partial(_as_table, [(p, r) for p, r, split in found if split == code], self.name))
                for code in splits_found
            ]
            return read_parts(readers, columns, self.name, notes)

        def first_of(*fields: str | None) -> str | None:
            """The first of these fields that any record has."""
            return next((name for name in fields if any(name in record for _, record, _ in found)), None)

        task = columns.label or first_of("category", "task")
        client = columns.client or first_of("client", task)
        texts, tasks, splits, clients = [], [], [], []
        for place, record, split in found:
            texts.append([_field(record, name, place) for name in ("instruction", "input", "output")])
            tasks.append(_field(record, task, place) if task else "all")
            clients.append(_field(record, client, place) if client else "all")
            splits.append(_split_field(record, columns.split, place) if columns.split else split)
        if client is None:
            notes.append(
                f"{home} has no field client, category or task: without data.partition it is one client."
            )
        elif client != "client" and not columns.client and list(files.values()).count(TRAIN) > 1:
            notes.append(
                f"The clients are the values of {client}, not the files. A field `client` would decide."
            )
        return replace(text_dataset(texts, tasks, splits, clients), notes=tuple(notes))


def _as_table(records: Sequence[tuple[str, Record]], origin: str, columns: Columns) -> Part:
    """Of the fields that `columns` names. Each record comes with its place."""
    present = {name for _, record in records for name in record}
    if not (columns.label or columns.has_optional_label):
        columns = replace(columns, label="label")
    columns = columns.among(present)
    columns.require(present, origin)
    fields = {}
    for _, name in columns.named():
        if columns.targets and name in columns.labels:
            values = [record.get(name) for _, record in records]
        else:
            cells = (_field(record, name, place, name in columns.text) for place, record in records)
            values = [unicodedata.normalize("NFC", cell).strip() for cell in cells]  # as in a CSV file
        try:
            fields[name] = pa.array(values)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"{origin}: the labels {name!r} must all be numbers: {error}") from error
    part = Frame(pa.table(fields), origin, columns).resolved().part()
    return replace(part, locate=lambda row, _: records[row][0])


def _files(folder: Path) -> list[Path]:
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    visible = (path for path in paths if not any(p.startswith(".") for p in path.relative_to(folder).parts))
    return sorted(path for path in visible if path.suffix.lower() in _SUFFIXES and path.is_file())


def _split_of(path: Path, home: Path) -> int:
    """The split that the file's name says, or else the name of its subfolder."""
    for name in (path.stem, path.relative_to(home).parent.name):
        words = re.findall("[a-z]+", name.lower())
        splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        if len(splits) == 1:
            return splits.pop()
    raise InputError(
        f"{path}: its name must have just one of the words train, val and test. Or move it away."
    )


def _records(text: str, path: Path) -> Iterator[tuple[str, Record]]:
    """Each record with its file and line. `text` is a JSON array, or objects one after another."""
    # A JSON Lines library would refuse arrays, and records that span several lines.
    decoder = json.JSONDecoder()
    text = re.sub("\r\n?", "\n", text).rstrip()
    position = _skip(_SPACE, text, 0)
    end = len(text)
    if text.startswith("[", position):
        if not text.endswith("]"):
            last_line = text.count("\n") + 1
            raise InputError(f"{path}, line {last_line}: the array never ends. Is it cut short?")
        position = _skip(_SPACE, text, position + 1)
        end -= 1
    line = 1
    counted_until = 0
    while position < end:
        line += text.count("\n", counted_until, position)
        counted_until = position
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {line}: not valid JSON ({error.msg}, in line {error.lineno})"
            ) from error
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line}: a record must be an object, not {type(record).__name__}")
        # A field is found under its exact name, or else whatever its case and surrounding spaces.
        normalized = {key.strip().lower(): value for key, value in record.items()}
        yield f"{path}, line {line}", normalized | record
        position = _skip(_BETWEEN_RECORDS, text, position)


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _split_field(record: Record, name: str, place: str) -> int:
    word = _field(record, name, place).lower()
    if word not in _SPLIT_WORDS:
        raise InputError(f"{place} has the split {word!r}; use train, val or test")
    return _SPLIT_WORDS[word]


def _field(record: Record, name: str, place: str, may_be_empty: bool = False) -> str:
    value = record.get(name)
    if isinstance(value, dict | list):
        raise InputError(f"{place}: {name} must be text, not a {type(value).__name__}")
    if value is None:
        value = ""
    text = value if isinstance(value, str) else json.dumps(value)
    if not (text.strip() or name == "input" or (may_be_empty and name in record)):
        hint = "" if name in record else f" {suggest(name, record)}"
        if hint and name == "instruction":
            hint += " Without data.text, JSON records are instructions. Save a table as CSV or Parquet."
        raise InputError(f"{place}: the record has no {name}.{hint}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {name} holds half of a surrogate pair") from error
    return text

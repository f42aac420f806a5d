"""Reads LEAF's JSON (Caldas et al., 2018), in which each user is a client."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rayfl.core.errors import InputError, reading
from rayfl.core.text import decode_text
from rayfl.data import limits
from rayfl.data.dataset import SPLIT_WORDS, TRAIN, Array
from rayfl.data.images import IMAGE_SUFFIXES, pictures
from rayfl.data.parts import Part
from rayfl.data.sources.cells import is_number
from rayfl.data.sources.folders import visible_entries
from rayfl.data.sources.source import Columns
from rayfl.data.tokens import Unit
from rayfl.data.wording import short_list, short_repr

_FEMNIST = (1, 28, 28)
_TWEET_FIELDS = 5  # in Sent140: the id, the date, the query, the user and the text


def leaf_files(folder: Path) -> dict[int, list[Path]]:
    """By split, the JSON files in `train/`, `test/` and so on, or else in `all_data/` or in the folder."""

    def files(home: Path) -> list[Path]:
        if not home.is_dir():
            return []
        is_folder = visible_entries(home)
        if any(is_folder.values()):  # a JSON file beside folders of images is not LEAF's
            return []
        return [path for path in is_folder if path.suffix.lower() == ".json"]

    for home in filter(Path.is_dir, (folder, folder / "data")):
        found: dict[int, list[Path]] = {}
        for path in visible_entries(home):
            if path.name.lower() in SPLIT_WORDS and (own := files(path)):
                found.setdefault(SPLIT_WORDS[path.name.lower()], []).extend(own)
        if TRAIN in found:
            return dict(sorted(found.items()))
        if unsplit := files(home / "all_data") or files(home):
            return {TRAIN: unsplit}
    return {}


def looks_like_leaf(path: Path) -> bool:
    """Whether the file starts with one of LEAF's keys. They are ASCII in any encoding."""
    with reading(path, "JSON"), path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"")
    return any(key in start for key in (b'"users"', b'"user_data"', b'"num_samples"', b'"hierarchies"'))


def read_leaf(path: Path, columns: Columns) -> Part:
    if key := columns.first_named():
        raise InputError(
            f"data.{key} names a column, but {path} is LEAF's JSON, which has only users, x and y"
        )
    users, notes = _read_users(path)
    empty = [user for user, data in users.items() if not data["y"]]
    if empty:
        notes.append(f"{path}: these users have no samples: {short_list(empty)}.")
    if len(empty) == len(users):
        return Part(str(path), np.zeros(0), np.zeros(0), np.zeros(0), notes=tuple(notes))
    sizes = [len(data["y"]) for data in users.values()]
    client = np.repeat(np.array(list(users), object), sizes)
    starts = np.repeat(np.cumsum(sizes) - sizes, sizes)

    def locate(row: int, role: str = "") -> str:
        return f"{path}: user {client[row]!r}, sample {row - starts[row]}"

    x = _inputs([sample for data in users.values() for sample in data["x"]], path, locate)
    if x.shape[1:] == (np.prod(_FEMNIST),):
        x = x.reshape(-1, *_FEMNIST)
        notes.append("LEAF's samples of 784 numbers are read as 28x28 images.")
    y = [label for data in users.values() for label in data["y"]]
    for row, label in enumerate(y):
        if label is None or isinstance(label, list | dict):
            raise InputError(
                f"{locate(row)} has {short_repr(json.dumps(label))} as its y, not a number or a word"
            )
    y = [unicodedata.normalize("NFC", label) if isinstance(label, str) else label for label in y]
    unit: Unit | None = None
    if x.dtype.kind == "T" and all(isinstance(label, str) and len(label) == 1 for label in y):
        # In the plays, y is the character that follows x. Sent140's labels are digits.
        unit = None if all(label.isdigit() for label in y) else "characters"
    if x.dtype.kind == "T" and columns.has_optional_label:
        x = np.strings.add(x, np.array(y, x.dtype)[:, None]) if unit else x
        return Part(str(path), x, np.zeros((len(x), 0)), client, notes=tuple(notes), text_unit=unit)
    if unit:
        y = [f"U+{ord(label):04X}" if label.isspace() else label for label in y]
    labels = np.array(y, object if any(isinstance(label, str) for label in y) else None)
    return Part(str(path), x, labels, client, notes=tuple(notes), locate=locate, text_unit=unit)


def _read_users(path: Path) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Each user's `x` and `y`, in the order of the file's `users`, and the notices about its encoding."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{path} has the key {twice!r} twice in one object, so one would be lost")
        return mapping

    with reading(path, "JSON"):
        text, notes = decode_text(limits.read_text_file(path, "Spread its users over several files."), path)
        document = json.loads(text, object_pairs_hook=without_repeats)
    users = document.get("user_data") if isinstance(document, dict) else None
    if not isinstance(users, dict):
        raise InputError(f"{path} is not LEAF's JSON, whose `user_data` gives each user's `x` and `y`")
    users = without_repeats([(_id(user), data) for user, data in users.items()])
    for user, data in users.items():
        if not (isinstance(data, dict) and all(isinstance(data.get(key), list) for key in ("x", "y"))):
            raise InputError(f"{path}: user {user!r} must have a list `x` and a list `y`")
        if len(data["x"]) != len(data["y"]):
            raise InputError(
                f"{path}: user {user!r} has {len(data['x'])} of `x`, but {len(data['y'])} of `y`"
            )
    names = document.get("users", list(users))
    counts = document.get("num_samples")
    if not isinstance(names, list) or (
        counts is not None and not (isinstance(counts, list) and len(counts) == len(names))
    ):
        raise InputError(f"{path}: `users` and `num_samples` must be lists of one length")
    if unmatched := set(map(_id, names)) ^ users.keys():
        raise InputError(f"{path}: user {min(unmatched)!r} is in only one of `users` and `user_data`")
    for name, count in zip(map(_id, names), counts or [], strict=False):
        held = len(users[name]["y"])
        if count not in (held, str(held)):
            raise InputError(f"{path}: user {name!r} has {held} samples, but `num_samples` says {count!r}")
    return {user: users[user] for user in map(_id, names)}, notes


def _id(user: object) -> str:
    return unicodedata.normalize("NFC", str(user))


def _inputs(samples: list[Any], path: Path, locate: Callable[[int], str]) -> Array:
    if all(isinstance(sample, str) and sample.lower().endswith(IMAGE_SUFFIXES) for sample in samples):
        celeba = path.parent.parent / "raw" / "img_align_celeba"
        return pictures((celeba if celeba.is_dir() else path.parent) / name for name in samples)
    texts = [one[-1] if isinstance(one, list) and len(one) == _TWEET_FIELDS else one for one in samples]
    if all(isinstance(text, str) for text in texts) and not all(map(is_number, texts)):
        # JSON can hold half of a surrogate pair, which NumPy's strings cannot.
        return np.array([[text.encode(errors="replace").decode()] for text in texts], np.dtypes.StringDType())
    rows = []
    for row, sample in enumerate(samples):
        try:
            rows.append(np.array(sample, np.float64))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"{locate(row)} has an x that is neither an array of numbers, nor text, nor an image's name "
                f"({str(error)[:80]})"
            ) from None
        if rows[-1].shape != rows[0].shape:
            raise InputError(f"{locate(row)} has shape {rows[-1].shape}, but the first has {rows[0].shape}")
    return np.stack(rows)

"""A folder of images. The innermost subfolder gives the class; outer ones may give the split and client."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rayfl.core.errors import InputError, reading
from rayfl.data.dataset import SPLIT_WORDS, Dataset
from rayfl.data.images import IMAGE_SUFFIXES, pictures
from rayfl.data.parts import Part
from rayfl.data.wording import short_list

_LAYOUTS = "CLASS/, SPLIT/CLASS/, CLIENT/CLASS/, CLIENT/SPLIT/CLASS/ or SPLIT/CLIENT/CLASS/"
_DEEPEST = 4  # one level more than any layout, so that too deep a layout is reported and looping links end
_HIDDEN = re.compile(r"(?i)\.|(__MACOSX|@eaDir|Thumbs\.db|desktop\.ini)$")

Levels = tuple[str, ...]  # the names of the subfolders that lead to an image


def visible_entries(folder: Path) -> dict[Path, bool]:
    """A folder's entries in order, without hidden and system files, and whether each is a folder."""
    with reading(folder, "a folder"):
        found = sorted((entry.name, entry.is_dir()) for entry in os.scandir(folder))
    return {folder / name: is_folder for name, is_folder in found if not _HIDDEN.match(name)}


def _walk(folder: Path, levels: Levels = ()) -> Iterator[tuple[Levels, Path]]:
    """Each file with its levels. Empty folders, and files that are not images in a subfolder, have none."""
    held = visible_entries(folder)
    if levels and not held:
        yield (), folder
    for path, is_folder in held.items():
        if is_folder and len(levels) < _DEEPEST:
            # Bytes that are not UTF-8 are escaped, since the name must be written to the result tables.
            name = os.fsencode(path.name).decode(errors="backslashreplace")
            yield from _walk(path, (*levels, name))
        elif not is_folder and path.name.lower().endswith(IMAGE_SUFFIXES):
            yield levels, path
        else:
            yield (), path


def image_files(folder: Path) -> Iterator[tuple[Levels, Path]]:
    return ((levels, path) for levels, path in _walk(folder) if levels)


def _roles(levels: Levels) -> Levels:
    # The last is always the class, so that a class may be called "train".
    return (*("split" if name.lower() in SPLIT_WORDS else "client" for name in levels[:-1]), "class")


def has_client_folders(folder: Path) -> bool:
    first = next(image_files(folder), None)
    if first is None:
        return False
    levels, _ = first
    return "client" in _roles(levels)


def read_images(folder: Path) -> Dataset:
    found = list(_walk(folder))
    files = [(levels, path) for levels, path in found if levels]
    if not files:
        raise InputError(
            f"{folder} has no train.csv, train.parquet or train.npz, and no images in {_LAYOUTS}"
        )
    examples = dict(reversed(files))  # the first image of each subfolder
    first_levels, first = files[0]
    roles = _roles(first_levels)
    if len(set(roles)) < len(roles) or all(levels[-1].lower() in SPLIT_WORDS for levels in examples):
        raise InputError(f"{first} is not in a known layout. Under {folder}, images go in {_LAYOUTS}")
    for levels, path in examples.items():
        if _roles(levels) != roles:
            own = "/".join(_roles(levels)).upper()
            usual = "/".join(roles).upper()
            raise InputError(f"{path} lies in {own}/, but {first} lies in {usual}/. Move one of them.")
    columns = dict(zip(roles, np.array([levels for levels, _ in files]).T, strict=True))
    x = pictures(path for _, path in files)
    skipped = [repr(str(path.relative_to(folder))) for levels, path in found if not levels]
    notes: tuple[str, ...] = ()
    if skipped:
        notes = (f"{folder}: passed over, as no images of a class: {short_list(skipped)}.",)
    return Dataset.of(
        Part(str(folder), x, columns["class"], columns.get("client"), columns.get("split"), notes=notes)
    )


entries = visible_entries  # its name in release 1

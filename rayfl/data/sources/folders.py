"""A folder of images, whose subfolders give the class, and above it perhaps the split and the client."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rayfl.core.errors import InputError, reading
from rayfl.data.dataset import SPLIT_WORDS, Dataset
from rayfl.data.images import IMAGE_SUFFIXES, pictures
from rayfl.data.parts import Part
from rayfl.data.wording import listed

_LAYOUTS = "CLASS/, SPLIT/CLASS/, CLIENT/CLASS/, CLIENT/SPLIT/CLASS/ or SPLIT/CLIENT/CLASS/"
_DEEPEST = 4  # one more than any layout, to report it; links that loop end here too
_HIDDEN = re.compile(r"(?i)\.|(__MACOSX|@eaDir|Thumbs\.db|desktop\.ini)$")

Levels = tuple[str, ...]


def entries(folder: Path) -> dict[Path, bool]:
    """What a folder holds, in order, and whether each is a folder. What systems hide there is passed over."""
    with reading(folder, "a folder"):
        found = sorted((entry.name, entry.is_dir()) for entry in os.scandir(folder))
    return {folder / name: is_folder for name, is_folder in found if not _HIDDEN.match(name)}


def _leaves(folder: Path, levels: Levels = ()) -> Iterator[tuple[Levels, Path]]:
    """Every image in a subfolder, with the names of those; and with no names, whatever else there is."""
    held = entries(folder)
    if levels and not held:
        yield (), folder
    for path, is_folder in held.items():
        if is_folder and len(levels) < _DEEPEST:
            # A name that is not UTF-8 could be written to no table.
            yield from _leaves(path, (*levels, os.fsencode(path.name).decode(errors="backslashreplace")))
        else:
            yield levels if not is_folder and path.name.lower().endswith(IMAGE_SUFFIXES) else (), path


def image_files(folder: Path) -> Iterator[tuple[Levels, Path]]:
    return ((levels, path) for levels, path in _leaves(folder) if levels)


def _roles(levels: Levels) -> Levels:
    # The last is always the class, so that a class may be called "train".
    return (*("split" if name.lower() in SPLIT_WORDS else "client" for name in levels[:-1]), "class")


def has_client_folders(folder: Path) -> bool:
    return "client" in _roles(next(image_files(folder), ((), folder))[0])


def read_images(folder: Path) -> Dataset:
    leaves = list(_leaves(folder))
    files = [(levels, path) for levels, path in leaves if levels]
    if not files:
        raise InputError(
            f"{folder} has no train.csv, train.parquet or train.npz, and no images in {_LAYOUTS}"
        )
    examples = dict(reversed(files))
    roles, first = _roles(files[0][0]), files[0][1]
    if len(set(roles)) < len(roles) or all(levels[-1].lower() in SPLIT_WORDS for levels in examples):
        raise InputError(f"{first} is not in a known layout. Under {folder}, images go in {_LAYOUTS}")
    for levels, path in examples.items():
        if _roles(levels) != roles:
            own, usual = ("/".join(names).upper() for names in (_roles(levels), roles))
            raise InputError(f"{path} lies in {own}/, but {first} lies in {usual}/. Move one of them.")
    columns = dict(zip(roles, np.array([levels for levels, _ in files]).T, strict=True))
    x = pictures(path for _, path in files)
    strays = [repr(str(path.relative_to(folder))) for levels, path in leaves if not levels]
    notes = (f"{folder}: passed over, as no images of a class: {listed(strays)}.",) * bool(strays)
    return Dataset.of(
        Part(str(folder), x, columns["class"], columns.get("client"), columns.get("split"), notes=notes)
    )

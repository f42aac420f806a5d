"""A folder of images, whose subfolders give the class, and above it perhaps the split and the client."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rayfl.core.errors import InputError, reading
from rayfl.data.dataset import SPLIT_WORDS, Dataset
from rayfl.data.images import pictures
from rayfl.data.parts import Part

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
)
_LAYOUTS = "CLASS/, SPLIT/CLASS/, CLIENT/CLASS/, CLIENT/SPLIT/CLASS/ or SPLIT/CLIENT/CLASS/"
_DEEPEST = 4  # one more than any layout, to report it; links that loop end here too

Levels = tuple[str, ...]


def image_files(folder: Path, levels: Levels = ()) -> Iterator[tuple[Levels, Path]]:
    """The images in subfolders, in order, each with the names of those. Hidden files are passed over."""
    with reading(folder, "a folder"):
        entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(folder))
    for name, is_folder in entries:
        if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
            continue
        if is_folder and len(levels) < _DEEPEST:
            yield from image_files(folder / name, (*levels, name))
        elif levels and not is_folder and name.lower().endswith(_SUFFIXES):
            yield levels, folder / name


def _roles(levels: Levels) -> Levels:
    # The last is always the class, so that a class may be called "train".
    return (*("split" if name.lower() in SPLIT_WORDS else "client" for name in levels[:-1]), "class")


def has_client_folders(folder: Path) -> bool:
    return "client" in _roles(next(image_files(folder), ((), folder))[0])


def read_images(folder: Path) -> Dataset:
    files = list(image_files(folder))
    if not files:
        raise InputError(f"{folder} has no train.parquet or train.npz, and no images in {_LAYOUTS}")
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
    return Dataset.of(Part(str(folder), x, columns["class"], columns.get("client"), columns.get("split")))

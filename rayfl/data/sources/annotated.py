"""Image sets with many binary annotations. One is the label, and another is a spurious attribute."""

import csv
import io
import re
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import model_validator

from rayfl.core.errors import InputError, reading, suggest
from rayfl.core.text import decode_text
from rayfl.data.dataset import SPLITS, Array, Dataset
from rayfl.data.images import pictures
from rayfl.data.parts import Part
from rayfl.data.sources.published import Published, find_file, read_words


class Annotated(Published):
    size = (64, 64)

    label: str
    attribute: str

    @model_validator(mode="after")
    def _two_annotations(self) -> Self:
        if self.label == self.attribute:
            raise InputError(f"label and attribute are both {self.label!r}; choose another attribute")
        return self

    def columns(self, header: list[str], choices: list[str], path: Path) -> tuple[int, int]:
        """The positions of the label and the attribute."""
        for key, name in (("label", self.label), ("attribute", self.attribute)):
            if name not in choices:
                raise InputError(
                    f"data.source.{key}: {path} has no binary {name!r}. {suggest(name, choices)}"
                )
        return header.index(self.label), header.index(self.attribute)


def _coded(words: list[str], codes: dict[str, int], origin: str) -> Array:
    for row, word in enumerate(words):
        if word not in codes:
            raise InputError(f"{origin}: row {row} has {word!r}, not one of {', '.join(map(repr, codes))}")
    return np.array([codes[word] for word in words], np.int64)


class CelebA(Annotated):
    """202,599 aligned faces with 40 binary annotations, in their published splits (Liu et al., 2015)."""

    files = "list_attr_celeba.txt, list_eval_partition.txt and the unpacked img_align_celeba.zip"

    label: str = "Blond_Hair"
    attribute: str = "Male"

    def read(self, folder: Path) -> Dataset | None:
        path = find_file([folder, folder / "celeba"], "list_attr_celeba.txt")
        if path is None:
            return None
        split_file = path.with_name("list_eval_partition.txt")
        images = path.with_name("img_align_celeba")
        if not (split_file.is_file() and images.is_dir()):
            return None
        with reading(path, "a count, a line of names and a line for each image"):
            (count,), names, *lines = read_words(path)
            if sum(len(line) == 1 + len(names) for line in lines) != int(count):
                raise ValueError(f"it should have {count} lines of {1 + len(names)} words")
            y, attribute = (
                _coded([line[column] for line in lines], {"-1": 0, "1": 1}, str(path))
                for column in self.columns(["", *names], names, path)
            )
        splits = dict(read_words(split_file, width=2))
        if unsplit := [line[0] for line in lines if line[0] not in splits]:
            raise InputError(f"{split_file} has no line for {unsplit[0]}")
        split = _coded([splits[line[0]] for line in lines], {"0": 0, "1": 1, "2": 2}, str(split_file))
        x = pictures(images / line[0] for line in lines)
        classes = (f"not {self.label}", self.label)
        split_names = np.array(SPLITS)[split]
        return Dataset.of(Part(str(path), x, y, split=split_names, label_names=classes, attribute=attribute))


# The words of a column as 0 or 1, or as -1 for a row to leave out.
_FINDING = {"": 0, "0.0": 0, "0": 0, "1.0": 1, "1": 1, "-1.0": -1, "-1": -1}
_OTHER_COLUMNS = {
    "Sex": {"Female": 0, "Male": 1, "Unknown": -1},
    "AP/PA": {"AP": 0, "PA": 1, "LL": -1, "RL": -1, "": -1},
}
_VIEW = "Frontal/Lateral"
_IMAGE = re.compile(r"train/patient(\d+)/study\d+/[^/]+$")
# By the last digit of a patient's number, so that no one is in two splits.
_SPLIT_OF_DIGIT = np.array(["test", "test", "val", *["train"] * 7])


class CheXpert(Annotated):
    """The frontal chest X-rays of CheXpert's train.csv, split by patient (Irvin et al., 2019).

    A finding that a report does not mention is absent. Rows that are uncertain in the label or in the
    attribute are left out.
    """

    files = "train.csv and the folder train"

    label: str = "Pleural Effusion"
    attribute: str = "Sex"

    def read(self, folder: Path) -> Dataset | None:
        places = [folder, folder / "CheXpert-v1.0-small", folder / "CheXpert-v1.0"]
        path = find_file(places, "train.csv")
        if path is None:
            return None
        with reading(path, "CheXpert's table"):
            text, _ = decode_text(path.read_bytes(), path)
            cells = [[cell.strip() for cell in line] for line in csv.reader(io.StringIO(text, newline=""))]
        lines = [line for line in cells if any(line)]
        header = lines.pop(0) if lines else []
        if not {"Path", _VIEW} <= set(header):
            raise InputError(f"{path} must start with the comma-separated names Path, {_VIEW} and others")
        images = []
        for row, line in enumerate(lines):
            if len(line) != len(header):
                raise InputError(f"{path}: row {row} has {len(line)} cells, not {len(header)}")
            image = _IMAGE.search(line[header.index("Path")])
            if image is None:
                raise InputError(f"{path}: the Path of row {row} is not in train/patientN/studyN/")
            images.append(image)

        def coded(column: int, codes: dict[str, int]) -> Array:
            return _coded([line[column] for line in lines], codes, f"{path}, column {header[column]!r}")

        choices = [name for name in header if name not in ("Path", "Age", _VIEW)]
        y, attribute = (
            coded(column, _OTHER_COLUMNS.get(header[column], _FINDING))
            for column in self.columns(header, choices, path)
        )
        frontal = coded(header.index(_VIEW), {"Lateral": 0, "Frontal": 1})
        kept = np.flatnonzero((frontal == 1) & (y >= 0) & (attribute >= 0))
        x = pictures(path.parent / images[row][0] for row in kept)
        split = _SPLIT_OF_DIGIT[[int(images[row][1]) % 10 for row in kept]]
        classes = list(_OTHER_COLUMNS.get(self.label, (f"not {self.label}", self.label)))[:2]
        return Dataset.of(
            Part(str(path), x, y[kept], split=split, label_names=classes, attribute=attribute[kept])
        )

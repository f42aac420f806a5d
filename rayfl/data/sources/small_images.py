"""More of the papers' image sets, each from the files that its authors publish."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from rayfl.core.errors import InputError, reading
from rayfl.data.dataset import SPLITS, Dataset
from rayfl.data.images import pictures
from rayfl.data.parts import Part
from rayfl.data.sources.folders import image_files
from rayfl.data.sources.npz import read_npz
from rayfl.data.sources.published import DIGITS, Downloadable, Published, find_file, read_words
from rayfl.data.sources.source import Columns


class Svhn(Downloadable):
    """99,289 colour images of house-number digits, of 32x32 pixels (Netzer et al., 2011)."""

    torchvision_name = "SVHN"
    files = "train_32x32.mat and test_32x32.mat"

    def read(self, folder: Path) -> Dataset | None:
        from scipy.io import loadmat  # a slow import, which most runs never need

        paths = {split: folder / f"{split}_32x32.mat" for split in ("train", "test")}
        if not all(map(Path.is_file, paths.values())):
            return None
        parts = {}
        for split, path in paths.items():
            with reading(path, "SVHN's MATLAB file"):
                arrays = loadmat(path, variable_names=("X", "y"))
                x = arrays["X"].transpose(3, 2, 0, 1)
                y = np.where(arrays["y"] == 10, 0, arrays["y"])  # SVHN labels the digit 0 as 10
            parts[split] = Part(str(path), np.ascontiguousarray(x), y.astype(np.int64), label_names=DIGITS)
        return Dataset.of(**parts)

    def open(self, folder: Path, train: bool, download: bool) -> Any:
        from torchvision.datasets import SVHN

        return SVHN(folder, "train" if train else "test", download=download)


class Usps(Downloadable):
    """9,298 handwritten digits of 16x16 pixels (Hull, 1994)."""

    torchvision_name = "USPS"
    files = "LIBSVM's usps.bz2 and usps.t.bz2"

    def read(self, folder: Path) -> Dataset | None:
        from sklearn.datasets import load_svmlight_file  # a slow import, which most runs never need

        parts = {}
        for split, name in (("train", "usps"), ("test", "usps.t")):
            path = find_file([folder], f"{name}.bz2", name)
            if path is None:
                return None
            with reading(path, "USPS in LIBSVM's format"):
                x, y = load_svmlight_file(str(path), n_features=256, zero_based=False)
                if not (abs(x.data) <= 1).all():
                    raise ValueError("its pixels do not lie between -1 and 1")
            pixels = ((x.toarray() + 1) * 127.5).round().astype(np.uint8).reshape(-1, 16, 16)
            parts[split] = Part(str(path), pixels, y - 1, label_names=DIGITS)
        return Dataset.of(**parts)


class TinyImageNet(Published):
    """110,000 colour images of 64x64 pixels, in 200 classes. Its labelled `val` images are the test set."""

    files = "the unpacked tiny-imagenet-200.zip"

    def read(self, folder: Path) -> Dataset | None:
        places = [folder, folder / "tiny-imagenet-200"]
        annotations = find_file(places, "val/val_annotations.txt")
        if annotations is None:
            return None
        home = annotations.parents[1]
        files = list(image_files(home / "train"))
        lines = read_words(annotations, width=6)
        classes = np.array([levels[0] for levels, _ in files])
        if unknown := sorted({line[1] for line in lines} - set(classes)):
            raise InputError(f"{annotations} has the class {unknown[0]!r}, but {home / 'train'} has no such")
        tested = pictures(home / "val" / "images" / line[0] for line in lines)
        return Dataset.of(
            Part(str(home / "train"), pictures(path for _, path in files), classes),
            test=Part(str(annotations), tested, np.array([line[1] for line in lines])),
        )


class MedMnist(Published):
    """One of the 2-D, single-label sets of MedMNIST v2, of 28x28 pixels (Yang et al., 2023)."""

    set: Literal[
        "pathmnist",
        "octmnist",
        "tissuemnist",
        "bloodmnist",
        "breastmnist",
        "dermamnist",
        "organamnist",
        "organcmnist",
        "organsmnist",
        "pneumoniamnist",
        "retinamnist",
    ] = "pathmnist"

    @property
    def title(self) -> str:
        return self.set

    def wanted(self) -> str:
        return f"{self.set}.npz"

    def read(self, folder: Path) -> Dataset | None:
        path = find_file([folder], self.wanted())
        if path is None:
            return None
        parts = [read_npz(path, Columns((f"{split}_images",), f"{split}_labels")) for split in SPLITS]
        return Dataset.of(*parts)

"""Published image sets: from a folder, from the cache, or through torchvision's download."""

import gzip
import os
import socket
from abc import abstractmethod
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rayfl.core.errors import InputError, reading
from rayfl.core.machine import user_cache
from rayfl.core.text import decode_text
from rayfl.data.dataset import TRAIN, Array, Dataset
from rayfl.data.parts import Part
from rayfl.data.sources.files import read_files
from rayfl.data.sources.layouts import split_files
from rayfl.data.sources.source import Columns, Source

DIGITS = tuple("0123456789")
_DOWNLOAD_TIMEOUT_SECONDS = 30


def cache_folder() -> Path:
    if own := os.environ.get("RAYFL_DATA"):
        return Path(own)
    return user_cache()


def find_file(folders: Sequence[Path], *names: str) -> Path | None:
    """The first file that has one of these names in one of these folders."""
    paths = (folder / name for folder in folders for name in names)
    return next((path for path in paths if path.is_file()), None)


def read_words(path: Path, width: int | None = None) -> list[list[str]]:
    """The words of each line that is not blank. With `width`, each line must have that many words."""
    with reading(path, "text"):
        text, _ = decode_text(path.read_bytes(), path)
    lines = [line.split() for line in text.splitlines()]
    for number, words in enumerate(lines, 1):
        if words and width and len(words) != width:
            raise InputError(f"{path}: line {number} has {len(words)} words, not {width}")
    if not any(lines):
        raise InputError(f"{path} is empty")
    return [words for words in lines if words]


class Published(Source):
    """A dataset whose files the user supplies."""

    files: ClassVar[str]

    root: Path | None = None

    @property
    def home(self) -> Path:
        return self.root or cache_folder() / self.name

    def load(self, columns: Columns, seed: int) -> Dataset:
        if dataset := self.read(self.home):
            return dataset
        raise self.absent()

    @abstractmethod
    def read(self, folder: Path) -> Dataset | None:
        """The dataset, or None if its files are not in `folder`."""

    def wanted(self) -> str:
        """The files that the user must supply, for a message."""
        return self.files

    def absent(self, problem: str = "") -> InputError:
        """The error for files that are missing. `problem` says why they were not downloaded."""
        reason = f", and {problem}" if problem else ""
        return InputError(
            f"data.source: {self.name} is not in {self.home}{reason}. "
            f"Put {self.wanted()} there, or name the folder: {{name: {self.name}, root: FOLDER}}."
        )


class Downloadable(Published):
    """A dataset that torchvision can fetch. A folder of `train.*` and `test.*` files also serves."""

    torchvision_name: ClassVar[str]
    system_folders: ClassVar[tuple[str, ...]] = ()
    parquet_columns: ClassVar[Columns] = Columns()

    download: bool = True

    def load(self, columns: Columns, seed: int) -> Dataset:
        folders = [self.home]
        if not self.root:
            folders += map(Path, self.system_folders)
        for folder in folders:
            files = split_files(folder) if folder.is_dir() else {}
            if TRAIN in files:
                return read_files(folder, files, self.parquet_columns)
            if dataset := self.read(folder):
                return dataset
        if not self.download:
            raise self.absent("download is off")
        if problem := self._download():
            raise self.absent(problem)
        if dataset := self.read(self.home):
            return dataset
        raise self.absent("its download left no such files")

    def open(self, folder: Path, train: bool, download: bool) -> Any:
        import torchvision  # a slow import, which most runs never need

        return getattr(torchvision.datasets, self.torchvision_name)(folder, train=train, download=download)

    def _download(self) -> str | None:
        """Downloads the files. Returns what went wrong, or None."""
        timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
        try:
            for train in (True, False):
                self.open(self.home, train=train, download=True)
        except (OSError, RuntimeError, EOFError, HTTPException) as error:
            return f"its download failed ({' '.join(str(error).split())[:200]})"
        finally:
            socket.setdefaulttimeout(timeout)
        return None


def _read_idx(path: Path) -> Array:
    with reading(path, "an IDX file"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:3] != b"\0\0\x08":
            raise ValueError("its header is wrong")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


class Mnist(Downloadable):
    """70,000 handwritten digits of 28x28 pixels (LeCun et al., 1998)."""

    torchvision_name = "MNIST"
    files = "the four files {train,t10k}-{images-idx3,labels-idx1}-ubyte.gz"
    label_names: ClassVar[tuple[str, ...]] = DIGITS

    def read(self, folder: Path) -> Dataset | None:
        places = (folder, folder / "raw", folder / self.torchvision_name / "raw")
        parts = {}
        for split, prefix in (("train", "train"), ("test", "t10k")):
            paths = []
            for stem in (f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"):
                path = find_file(places, stem, f"{stem}.gz")
                if path is None:
                    return None
                paths.append(path)
            images, labels = map(_read_idx, paths)
            parts[split] = Part(str(paths[0]), images, labels, label_names=self.label_names)
        return Dataset.of(**parts)


class FashionMnist(Mnist):
    """70,000 images of clothing, of 28x28 pixels (Xiao et al., 2017)."""

    torchvision_name = "FashionMNIST"
    files = f"{Mnist.files} (Debian's package dataset-fashion-mnist also serves)"
    system_folders = ("/usr/share/datasets/fashion-mnist",)
    label_names = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


class Cifar10(Downloadable):
    """60,000 colour images of 32x32 pixels, in 10 classes (Krizhevsky, 2009)."""

    torchvision_name = "CIFAR10"
    files = "cifar-10-python.tar.gz, or train.parquet and test.parquet,"
    unpacked: ClassVar[str] = "cifar-10-batches-py"
    archive: ClassVar[str] = "cifar-10-python.tar.gz"

    def read(self, folder: Path) -> Dataset | None:
        # These files are pickles. torchvision opens them only if they have the published checksums.
        if not (folder / self.unpacked).is_dir():
            if not (folder / self.archive).is_file():
                return None
            from torchvision import datasets

            with reading(folder / self.archive, "the published archive"):
                checksum = getattr(datasets, self.torchvision_name).tgz_md5
                if not datasets.utils.check_integrity(folder / self.archive, checksum):
                    raise ValueError("its checksum is wrong")
                datasets.utils.extract_archive(folder / self.archive)
        parts = {}
        for split in ("train", "test"):
            with reading(folder / self.unpacked, "the published archive's files"):
                data = self.open(folder, train=split == "train", download=False)
            parts[split] = Part(str(folder), data.data, np.array(data.targets), label_names=data.classes)
        return Dataset.of(**parts)


class Cifar100(Cifar10):
    """60,000 colour images of 32x32 pixels, in 100 classes (Krizhevsky, 2009)."""

    torchvision_name = "CIFAR100"
    files = "cifar-100-python.tar.gz, or train.parquet and test.parquet,"
    unpacked = "cifar-100-python"
    archive = "cifar-100-python.tar.gz"
    parquet_columns = Columns(input=("img",), label="fine_label")


find = find_file  # its name in release 1

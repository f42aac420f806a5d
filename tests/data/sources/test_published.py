import gzip
import socket
from urllib.error import URLError

import numpy as np
import pytest

from rayfl.data.sources.published import Downloadable
from tests.data.support import encoded, labels, marks, parquet, refused, whole, write


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
    )


def write_mnist(folder, suffix=""):
    pack = gzip.compress if suffix else bytes
    for prefix, y in (("train", np.array([3, 0, 9])), ("t10k", np.array([9]))):
        write(folder / f"{prefix}-images-idx3-ubyte{suffix}", pack(idx(y[:, None, None] + np.eye(28))))
        write(folder / f"{prefix}-labels-idx1-ubyte{suffix}", pack(idx(y)))


@pytest.mark.parametrize(("place", "suffix"), [(".", ""), (".", ".gz"), ("raw", ""), ("MNIST/raw", ".gz")])
def test_idx_files(tmp_path, place, suffix):
    write_mnist(tmp_path / place, suffix)
    federation = whole({"name": "mnist", "root": tmp_path, "download": False})
    assert federation.x.shape == (4, 1, 28, 28)
    assert (marks(federation, "train"), labels(federation, "train")) == ([4, 1, 10], ["3", "0", "9"])
    assert labels(federation, "test") == ["9"]


def test_the_cache_is_the_default_place(tmp_path):
    write_mnist(tmp_path / "cache" / "fashion_mnist")
    assert labels(whole({"name": "fashion_mnist", "download": False}), "train") == ["dress", "top", "boot"]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-5], lambda b: b"<html>" + b])
def test_a_damaged_idx_file_is_named(tmp_path, suffix, damage):
    write_mnist(tmp_path, suffix)
    file = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    write(file, damage(file.read_bytes()))
    refused(
        "t10k-images.* cannot be read as an IDX file", {"name": "mnist", "root": tmp_path, "download": False}
    )


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100"])
def test_without_a_network_the_message_says_what_to_put_where(monkeypatch, name):
    def fail(*arguments, **options):
        raise URLError("no route")

    monkeypatch.setattr(Downloadable, "open", fail)
    refused(rf"not in .*cache.{name}, and its download failed .*no route.*Put .*\.gz.*root: FOLDER", name)
    refused("download is off", {"name": name, "download": False})
    assert socket.getdefaulttimeout() is None


def test_a_download_is_read_and_not_repeated(monkeypatch):
    downloads = []

    def download(self, folder, **options):
        downloads.append(folder)
        write_mnist(folder / "MNIST" / "raw")

    monkeypatch.setattr(Downloadable, "open", download)
    downloaded = whole("mnist").digest()
    downloads.clear()
    assert (whole("mnist").digest(), downloads) == (downloaded, [])
    refused("its download left no such files", "cifar10")


def test_cifar_from_parquet_files(tmp_path):
    for split in ("train", "test"):
        parquet(tmp_path / f"{split}.parquet", img=[encoded(1)] * 2, fine_label=[5, 7], coarse_label=[0, 0])
    assert whole({"name": "cifar100", "root": tmp_path, "download": False}).classes == ("5", "7")


@pytest.mark.parametrize("file", ["cifar-10-python.tar.gz", "cifar-10-batches-py/data_batch_1"])
def test_cifar_files_other_than_the_published_ones_are_not_unpickled(tmp_path, monkeypatch, file):
    write(tmp_path / file, b"other bytes")
    monkeypatch.setattr("pickle.load", lambda *arguments, **options: pytest.fail("it was unpickled"))
    refused(
        "cannot be read as the published archive", {"name": "cifar10", "root": tmp_path, "download": False}
    )

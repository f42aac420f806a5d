import bz2

import numpy as np
import pytest
import torchvision
from scipy.io import savemat

from rayfl.core.randomness import generator
from tests.data.support import build, encoded, labels, marks, npz, refused, rows, whole, write


def write_svhn(folder, split):
    folder.mkdir(parents=True, exist_ok=True)
    x = generator(split).integers(256, size=(32, 32, 3, 3), dtype=np.uint8)
    savemat(folder / f"{split}_32x32.mat", {"X": x, "y": np.array([[10], [1], [9]], np.uint8)})


def write_usps(folder):
    for name in ("usps.bz2", "usps.t.bz2"):
        lines = (
            f"{label} "
            + " ".join(f"{k + 1}:{v:.6f}" for k, v in enumerate(generator(name, label).uniform(-1, 1, 256)))
            for label in (1, 10, 4)
        )
        write(folder / name, bz2.compress(" \n".join(lines).encode()))


def test_svhn_is_read_as_torchvision_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda self: True)
    for split in ("train", "test"):
        write_svhn(tmp_path, split)
    federation = whole({"name": "svhn", "root": tmp_path, "download": False})
    for split in ("train", "test"):
        assert (
            federation.x[rows(federation, split)] == torchvision.datasets.SVHN(tmp_path, split).data
        ).all()
        assert labels(federation, split) == ["0", "1", "9"]


def test_both_files_of_svhn_are_downloaded(monkeypatch):
    monkeypatch.setattr(
        torchvision.datasets, "SVHN", lambda folder, split, download: write_svhn(folder, split)
    )
    assert len(whole("svhn").x) == 6


def test_usps_is_read_as_torchvision_reads_it(tmp_path):
    write_usps(tmp_path)
    federation = whole({"name": "usps", "root": tmp_path, "download": False})
    for split in ("train", "test"):
        theirs = torchvision.datasets.USPS(tmp_path, split == "train")
        assert abs(federation.x[rows(federation, split), 0] - theirs.data.astype(int)).max() <= 1
        assert federation.y[rows(federation, split)].tolist() == theirs.targets == [0, 9, 3]


@pytest.mark.parametrize(("name", "file"), [("svhn", "test_32x32.mat"), ("usps", "usps.t.bz2")])
def test_a_cut_off_or_missing_file_is_named(tmp_path, name, file):
    write_usps(tmp_path)
    for split in ("train", "test"):
        write_svhn(tmp_path, split)
    source = {"name": name, "root": tmp_path, "download": False}
    write(tmp_path / file, (tmp_path / file).read_bytes()[:300])
    refused(f"{file} cannot be read as", source)
    (tmp_path / file).unlink()
    refused(f"download is off. Put .*{file}", source)


def test_tiny_imagenet_is_tested_on_its_val_images(tmp_path):
    home, source = tmp_path / "tiny-imagenet-200", {"name": "tiny_imagenet", "root": tmp_path}
    refused(r"is not in .*\. Put the unpacked tiny-imagenet-200.zip", source)
    for wnid, colour in (("n02", 20), ("n01", (10, 0, 0))):
        write(home / f"train/{wnid}/images/{wnid}_0.JPEG", encoded(colour))
        write(home / f"train/{wnid}/{wnid}_boxes.txt", f"{wnid}_0.JPEG\t0\t0\t3\t3\n")
    for number, place in enumerate(["val/images/val_0", "val/images/val_1", "test/images/test_0"]):
        write(home / f"{place}.JPEG", encoded(number))
    write(
        home / "val/val_annotations.txt", "val_1.JPEG\tn01\t0\t0\t3\t3\r\nval_0.JPEG\tn02\t0\t0\t3\t3\r\n\r\n"
    )
    federation = whole(source)
    assert federation.x.shape == (4, 3, 4, 4)
    assert (marks(federation, "train"), marks(federation, "test")) == ([10, 20], [1, 0])
    assert labels(federation, "train") == labels(federation, "test") == ["n01", "n02"]
    write(home / "val/val_annotations.txt", "val_1.JPEG\tn03\t0\t0\t3\t3")
    refused("has the class 'n03'", source)
    write(home / "val/val_annotations.txt", "\nval_1.JPEG")
    refused(r"val_annotations\.txt: line 2 has 1 words, not 6", source)


def test_medmnist_sets_keep_their_splits_and_join_by_their_names(tmp_path):
    for name, shape in (("pathmnist", (28, 28, 3)), ("octmnist", (28, 28))):
        arrays = {}
        for level, split in enumerate(("train", "val", "test")):
            arrays[f"{split}_images"] = np.full((2, *shape), level + np.arange(shape[-1]), np.uint8)
            arrays[f"{split}_labels"] = np.array([[1], [0]], np.uint8)
        npz(tmp_path / f"{name}.npz", **arrays)
    path, retina, eye = (
        {"name": "medmnist", "set": f"{s}mnist", "root": tmp_path} for s in ("path", "retina", "oct")
    )
    federation = build({"name": "join", "members": [path, eye], "labels": "stacked"})
    assert (federation.names.tolist(), federation.x.shape) == (["pathmnist", "octmnist"], (12, 3, 28, 28))
    assert [marks(federation, split, 1) for split in ("train", "val", "test")] == [[0, 0], [1, 1], [2, 2]]
    assert labels(federation, "test", 1) == ["octmnist/1", "octmnist/0"]
    refused("Put retinamnist.npz there", retina)
    refused("should be 'pathmnist'", path | {"set": "chestmnist"})

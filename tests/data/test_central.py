"""`Federation.central` is the source's whole test set, and changes nothing that clients hold."""

import numpy as np
import pytest

from rayfl.core.randomness import generator
from rayfl.data.dataset import SPLITS
from tests.data.support import build, cautions, csv_file, marks, npz, numbered, rows, visits, write

FEW = {"name": "dirichlet_mix", "clients": 3, "samples": 20, "alpha": 0.1}


def numbers(folder, test=60):
    numbered(folder / "train.npz", np.arange(200) % 4)
    numbered(folder / "test.npz", np.arange(test) % 4, start=1000)
    return folder


def images(folder):
    x = generator(0).integers(256, size=(260, 6, 6), dtype=np.uint8)
    npz(folder / "train.npz", x=x[:200], y=np.arange(200) % 4)
    npz(folder / "test.npz", x=x[200:], y=np.arange(60) % 4)
    return x[200:]


@pytest.mark.parametrize("partition", [FEW, {"clients": 3}], ids=["a part is dealt", "all is dealt"])
def test_it_is_the_whole_test_set_and_no_row_is_held_twice(tmp_path, partition):
    federation = build(numbers(tmp_path), partition=partition)
    x, y = federation.samples(federation.central)
    assert (x[:, 0].tolist(), y.tolist()) == (list(range(1000, 1060)), [0, 1, 2, 3] * 15)
    assert len(federation.x) == len(rows(federation, "train")) + len(rows(federation, "val")) + 60
    assert federation.central_digest() == build(tmp_path, partition={"clients": 7}).central_digest()
    assert federation.central_digest() != build(numbers(tmp_path / "b", 59)).central_digest()


def test_it_follows_the_subsample_and_is_empty_without_a_test_set(tmp_path):
    assert len(build(numbers(tmp_path), subsample={"test": 25}).central) == 25
    federation = build(tmp_path / "train.npz")
    assert len(federation.central) == 0
    assert federation.central_digest() != federation.digest()


@pytest.mark.parametrize(
    ("shift", "digest"),
    [([], "191a900ff59702b1"), (["corruptions", "label_flip", "spurious"], "9878934f38e485b1")],
)
def test_the_digest_is_that_of_release_1(tmp_path, shift, digest):
    images(tmp_path)
    assert build(tmp_path, partition=FEW, shift=shift).digest()[:16] == digest


def test_no_clients_shift_reaches_it(tmp_path):
    tested = images(tmp_path)
    federation = build(tmp_path, shift=[{"name": "domains", "styles": "inverted"}, "label_flip"])
    assert (federation.x[federation.central, 0] == tested).all()
    assert federation.y[federation.central].tolist() == [0, 1, 2, 3] * 15
    tinted = build(tmp_path, partition=FEW, shift="spurious")
    assert (tinted.x[tinted.central] == tested[:, None].repeat(3, axis=1)).all()
    assert tinted.y[tinted.central].tolist() == [0, 0, 1, 1] * 15


def test_held_out_files_need_no_client_column_and_then_change_no_client(tmp_path):
    lines = [f"{k},{'ab'[k % 2]},{'pq'[k // 20]},{('no', 'yes')[k % 3 == 0]}" for k in range(40)]
    write(tmp_path / "train.csv", "\n".join(["size,kind,site,label", *lines[::-1][::2], *lines[::2]]))
    alone = build(tmp_path, client="site")
    write(tmp_path / "test.csv", "label,kind,size\nyes,a,900\nno,c,\n")
    write(tmp_path / "val.csv", "label,kind,size\nyes,a,500\n")
    federation = build(tmp_path, client="site")
    assert (federation.digest(), federation.encoding) == (alone.digest(), alone.encoding)
    assert [len(marks(federation, split)) for split in SPLITS] == [28, 4, 8]
    assert federation.y[federation.central].tolist() == [1, 0]
    assert federation.x[federation.central, 1:].tolist() == [[1, 0], [0, 0]]
    notices = " ".join(federation.notices())
    assert "test.csv names no clients for its 2 test rows, so they are the central test set" in notices
    assert "val.csv names no clients for its 1 val rows, so they are not used" in notices


def test_test_rows_whose_client_is_empty_are_the_central_set(tmp_path):
    columns = visits(site=["a", "b"] * 30 + [""] * 30, part=["train"] * 60 + ["test"] * 30)
    federation = build(
        csv_file(tmp_path / "a.csv", columns), client="site", split={"column": "part", "test": 0.2}
    )
    assert (federation.names.tolist(), len(federation.central)) == (["a", "b"], 30)
    assert federation.splits["test"].sizes().tolist() == [6, 6]


def test_a_test_set_of_a_client_that_never_trains_is_central_and_suspect(tmp_path):
    csv_file(tmp_path / "train.csv", visits())
    csv_file(tmp_path / "test.csv", visits(30, seed=1, site=["server"] * 30))
    federation = build(tmp_path, client="site")
    assert federation.central.tolist() == rows(federation, "test", 3).tolist() == list(range(90, 120))
    assert "(server) have no train data" in cautions(federation)


def test_arrays_need_no_clients_for_their_test_set(tmp_path):
    numbered(tmp_path / "train.npz", np.arange(20) % 2, who=np.arange(20) // 10 + 5)
    numbered(tmp_path / "test.npz", [0, 1, 1], start=100)
    federation = build(tmp_path, client="who")
    assert federation.names.tolist() == ["5", "6"]
    assert federation.x[federation.central, 0].tolist() == [100, 101, 102]
    assert max(marks(federation, "test")) < 100

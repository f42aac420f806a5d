import json

import numpy as np
import pytest

from tests.data.support import build, encoded, npz, numbered, parquet, refused, rows, whole, write


def targets(federation, split, client=None):
    return federation.y[rows(federation, split, client)]


@pytest.mark.parametrize("y", [[0.5, -1500.25, 3], [[7], [7], [7]]])
def test_targets_are_the_numbers_as_given(tmp_path, y):
    federation = whole(numbered(tmp_path / "a.npz", y), targets=True)
    assert (federation.y.dtype, federation.y.shape, federation.classes) == (np.float32, (3,), ())
    assert federation.samples(np.arange(3))[1].tolist() == np.ravel(y).tolist()


def test_fractions_are_no_classes(tmp_path):
    refused("row 1 has the label 0.5.*task: regression", numbered(tmp_path / "a.npz", [1, 0.5]))


def test_label_skew_and_an_own_test_set_follow_the_deciles(tmp_path):
    numbered(tmp_path / "train.npz", np.linspace(0, 1, 1000))
    numbered(tmp_path / "test.npz", np.linspace(0, 1, 500))
    partition = {"name": "dirichlet_mix", "clients": 5, "alpha": 0.05, "samples": 80}
    federation = build(tmp_path, targets=True, partition=partition)
    trained, tested = ([targets(federation, s, c).mean() for c in range(5)] for s in ("train", "test"))
    assert np.ptp(trained) > 0.3
    assert tested == pytest.approx(trained, abs=0.05)


def test_members_of_a_join_keep_their_targets(tmp_path):
    members = [numbered(tmp_path / "a.npz", [0.5, 1.5]), numbered(tmp_path / "b.npz", [9.5])]
    federation = build({"name": "join", "members": members}, targets=True)
    assert [targets(federation, "train", client).tolist() for client in (0, 1)] == [[0.5, 1.5], [9.5]]
    refused("a regression has none", {"name": "join", "members": members, "labels": "stacked"}, targets=True)


@pytest.mark.parametrize(
    "data",
    [
        {"partition": "classes"},
        {"partition": "spurious"},
        {"shift": "label_flip"},
        {"shift": "spurious"},
        {"subsample": {"classes": [0, 1]}},
        {"subsample": {"train": 2, "per_class": True}},
    ],
)
def test_what_needs_classes_is_refused(tmp_path, data):
    file = npz(tmp_path / "a.npz", x=np.zeros((20, 4, 4), np.uint8), y=np.arange(20) % 2)
    refused(f"data.{next(iter(data))}.* needs classes", file, targets=True, **data)
    assert build(file, targets=True, shift="domains").y.sum() == 10


def test_classes_are_no_targets(tmp_path):
    names = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    for name in ("cat", "dog"):
        write(tmp_path / "images" / name / "a.png", encoded(0))
    for source in (
        numbered(tmp_path / "a.npz", ["cat", "dog"]),
        parquet(tmp_path / "a.parquet", names, x=[1, 2], label=[0, 1]),
        tmp_path / "images",
    ):
        refused("regression needs numbers.* classes such as 'cat'", source, targets=True)
    refused("synthetic has classes", "synthetic", targets=True)
    refused("row 1 has the label inf", numbered(tmp_path / "a.npz", [0, np.inf]), targets=True)

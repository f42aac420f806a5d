import numpy as np
import pytest

from tests.data.support import build, counts, labels, marks, numbered, refused, whole


@pytest.fixture
def folder(tmp_path):
    numbered(tmp_path / "train.npz", np.repeat(["a", "b", "c"], [100, 60, 40]))
    numbered(tmp_path / "test.npz", np.repeat(["a", "b", "c"], 20), start=1000)
    return tmp_path


@pytest.mark.parametrize(
    ("subsample", "sizes"),
    [(50, (50, 60)), (0.25, (50, 60)), (1.0, (200, 60)), (1e2, (100, 60)), ({"test": 0.5}, (200, 30))],
)
def test_a_count_or_a_share(folder, subsample, sizes):
    federation = whole(folder, subsample=subsample)
    assert tuple(len(set(marks(federation, split))) for split in ("train", "test")) == sizes
    assert len(federation.x) == sum(sizes)


def test_for_each_class(folder):
    federation = whole(folder, subsample={"train": 30, "test": 5, "per_class": True})
    assert [counts(federation, split).tolist() for split in ("train", "test")] == [[[30] * 3], [[5] * 3]]
    federation = whole(folder, subsample={"train": 0.1, "per_class": True})
    assert counts(federation, "train").tolist() == [[10, 6, 4]]


def test_the_choice_is_seeded_and_a_larger_one_holds_a_smaller(folder):
    def kept(count, seed=0):
        return set(marks(whole(folder, subsample=count, seed=seed), "train"))

    assert kept(20) < kept(50) != kept(50, seed=1)


def test_named_classes_are_kept_in_that_order(folder):
    federation = whole(folder, subsample={"classes": ["c", 0]})
    assert federation.classes == ("c", "a")
    assert labels(federation, "train") == ["a"] * 100 + ["c"] * 40


def test_a_natural_client_that_loses_its_rows_to_chance_is_reported(tmp_path):
    file = numbered(tmp_path / "a.npz", [0, 1, 2, 0], who=list("aabc"))
    federation = build(file, client="who", subsample={"classes": [0, 1]})
    assert federation.names.tolist() == ["a", "c"]  # b has none of the chosen classes
    assert " of 3 clients (" in build(file, client="who", subsample=1).notices()[0]


@pytest.mark.parametrize(
    ("subsample", "message"),
    [
        (201, "train is 201, but the source has only 200"),
        ({"train": 50, "per_class": True}, "class 'c' has only 40"),
        ({"val": 5}, "no val rows of its own"),
        ({"classes": ["a"]}, "at least two"),
        ({"classes": ["a", "d"]}, "do not include 'd'"),
        ({"per_class": True}, "per_class needs"),
        (0, "expected a count"),
        (2.5, "expected a count"),
        (True, "expected a number"),
    ],
)
def test_bad_amounts_are_refused(folder, subsample, message):
    refused(message, folder, subsample=subsample)

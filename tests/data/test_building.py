import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfl.core.randomness import generator
from rayfl.data.dataset import SPLITS, TRAIN
from rayfl.data.splits import hold_out
from tests.data.support import build, counts, labels, marks, npz, numbered, refused, rows, whole

PARTITIONS = [
    {"name": "iid", "clients": 5, "samples": 50},
    {"name": "dirichlet", "clients": 5, "alpha": 0.2},
    {"name": "dirichlet_mix", "clients": 5, "alpha": 0.2, "samples": 50},
    {"name": "classes", "clients": 4},
    {"name": "classes", "assign": [[1], [2, 3]]},
    {"name": "size_skew", "clients": 5},
]


def with_own_test_set(folder, test_labels=None):
    numbered(folder / "train.npz", 1 + np.arange(800) % 4)
    numbered(folder / "test.npz", 1 + np.arange(400) % 4 if test_labels is None else test_labels, start=1000)
    return folder


def test_every_row_is_in_one_split_of_one_client(tmp_path):
    federation = build(numbered(tmp_path / "a.npz", np.arange(1000) % 4))
    assert [federation.splits[split].sizes().tolist() for split in SPLITS] == [
        [70] * 10,
        [10] * 10,
        [20] * 10,
    ]
    assert sorted(mark for split in SPLITS for mark in marks(federation, split)) == list(range(1000))
    assert (federation.x[:, 0] % 4 == federation.y).all()
    assert (federation.held_out, federation.notices()) == (["val", "test"], [])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.floats(0, 0.49), st.floats(0, 0.5))
def test_holding_out_leaves_each_client_a_row_to_train_on(owner, val, test):
    owner = np.array(owner)
    assert set(owner[hold_out(owner, val, test, generator(0)) == TRAIN]) == set(owner)


def test_the_data_seed_alone_decides():
    source = {"name": "synthetic", "samples": 200}
    assert build(source).digest() == build(source).digest() != build(source, seed=1).digest()


@pytest.mark.parametrize("partition", PARTITIONS, ids=lambda partition: partition["name"])
def test_an_own_test_set_mirrors_each_client_and_is_never_trained_on(tmp_path, partition):
    federation = build(with_own_test_set(tmp_path), partition=partition)
    tested = marks(federation, "test")
    assert max(marks(federation, "train") + marks(federation, "val")) < 1000 <= min(tested)
    assert len(set(tested)) == len(tested)
    expected = (counts(federation, "train") + counts(federation, "val")) / 2
    assert abs(counts(federation, "test") - expected).max() < 1


@pytest.mark.parametrize("partition", PARTITIONS, ids=lambda partition: partition["name"])
@pytest.mark.parametrize("lowest", [1, 0], ids=["known labels", "a label of its own"])
def test_test_labels_change_no_training_or_validation_row(tmp_path, partition, lowest):
    data = {"partition": partition, "subsample": {"train": 150, "test": 30, "per_class": True}}
    honest = build(with_own_test_set(tmp_path / "a"), **data)
    scrambled = build(with_own_test_set(tmp_path / "b", generator(0).integers(lowest, 5, 400)), **data)
    assert marks(honest, "test") != marks(scrambled, "test")
    for split in ("train", "val"):
        assert honest.splits[split].offsets.tolist() == scrambled.splits[split].offsets.tolist()
        assert marks(honest, split) == marks(scrambled, split)
        assert honest.y[rows(honest, split)].tolist() == scrambled.y[rows(scrambled, split)].tolist()


def test_test_labels_among_other_rows_change_no_shifted_training_image(tmp_path):
    x, y = generator(0).integers(256, size=(300, 6, 6), dtype=np.uint8), np.arange(300) // 3 % 4
    part = np.array(SPLITS * 100)
    data = {"split": "part", "partition": PARTITIONS[3] | {"classes_per_client": 1}}
    data |= {"shift": ["corruptions", "label_flip", "spurious"], "subsample": {"classes": [0, 1, 2, 3]}}
    honest = build(npz(tmp_path / "a.npz", x=x, y=y, part=part), **data)
    y[2::3] = generator(1).permutation(y[2::3])
    scrambled = build(npz(tmp_path / "b.npz", x=x, y=y, part=part), **data)
    for split in ("train", "val"):
        assert (rows(honest, split) == rows(scrambled, split)).all()
        assert (honest.x[rows(honest, split)] == scrambled.x[rows(honest, split)]).all()
        assert labels(honest, split) == labels(scrambled, split)


def test_an_own_validation_set_is_used_in_place_of_a_share(tmp_path):
    numbered(tmp_path / "train.npz", np.arange(100) % 2)
    numbered(tmp_path / "validation.npz", np.arange(30) % 2, start=100)
    federation = build(tmp_path, partition={"clients": 2})
    assert sorted(marks(federation, "val")) == list(range(100, 130))
    assert (len(rows(federation, "train")), len(rows(federation, "test"))) == (80, 20)


def test_natural_clients_keep_their_ids_and_marked_splits(tmp_path):
    who = ["007", "007", "7", "Zoë", "Zoë", "7"]
    part = ["train", " Test", "TRAIN", "valid", "test", "test"]
    federation = build(
        numbered(tmp_path / "a.npz", [0, 1, 1, 0, 0, 1], who=who, part=part), client="who", split="part"
    )
    assert federation.names.tolist() == ["007", "7", "Zoë"]
    assert [[marks(federation, split, client) for client in range(3)] for split in SPLITS] == [
        [[0], [2], []],
        [[], [], [3]],
        [[1], [5], [4]],
    ]
    assert federation.notices() == [
        "'007' and '7' are kept apart as clients. If they are one, spell them alike.",
        "1 of 3 clients (Zoë) have no train data: they are never sampled.",
        "2 of 3 clients (007, 7) have no val data: val scores leave them out.",
    ]


@pytest.mark.parametrize("kind", [int, float])
def test_numeric_ids_are_in_numeric_order_and_match_across_files(tmp_path, kind):
    numbered(tmp_path / "train.npz", [0, 1] * 2, who=np.array([10, 2, 2, 10], kind))
    numbered(tmp_path / "test.npz", [0, 1], start=10, who=[2, 10])
    federation = build(tmp_path, client="who")
    assert federation.names.tolist() == ["2", "10"]
    assert [marks(federation, "test", client) for client in (0, 1)] == [[10], [11]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"client": "y", "partition": "iid"}, "client and partition both"),
        ({"client": "gaps"}, "row 1 has no client"),
        ({"client": "blank"}, "row 2 has no client"),
        ({"label": "blank"}, "row 2 has no label"),
        ({"input": ["x", "y"]}, "'y', which is the label"),
        ({"input": ["x", "y"], "label": "y"}, "'y', which is the label"),
        ({"split": "odd"}, "row 1 has the split 'dev'"),
        ({"split": "tests"}, "no row .* is marked train"),
        ({"split": {"val": 0.5, "test": 0.5}}, "leave nothing to train on"),
        ({"split": 0.2}, "data.split: should be keys and values"),
        ({"partition": {"clients": 4}}, "need 4 samples, but there are 3"),
        ({"partition": {"clients": 1}, "augment": "flip"}, "data.augment needs images"),
        ({"partition": {"clients": 1}, "resize": 8}, "data.resize needs images"),
        ({"partition": {"clients": 1}, "shift": "domains"}, "domains needs 8-bit images"),
        ({"partition": {"clients": 1}, "normalize": {"mean": 0.1}}, "applies to 8-bit images"),
        ({"resize": 0}, "data.resize"),
        ({"resize": True}, "data.resize"),
        ({"partiton": "iid"}, "Did you mean 'partition'"),
    ],
)
def test_bad_settings_are_refused(tmp_path, data, message):
    columns = {"gaps": [1, np.nan, 2], "blank": ["a", "b", " "], "odd": ["train", "dev", "test"]}
    refused(message, numbered(tmp_path / "a.npz", [0, 1, 0], tests=["test"] * 3, **columns), **data)


def test_a_built_in_source_has_no_columns():
    refused("label names a column of a file, but the source digits has none", "digits", label="y")


def test_null_is_the_default_and_no_item(tmp_path):
    file = npz(tmp_path / "a.npz", x=np.zeros((20, 4, 4), np.uint8), y=np.arange(20) % 2)
    empty = dict.fromkeys(["seed", "partition", "subsample", "resize", "split", "normalize"])
    federation = build(file, augment=[None], shift=[None], **empty)
    assert (federation.digest(), federation.augmentations) == (build(file).digest(), ())
    assert build(file, augment=[None, "crop"]).draws == 2


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [
        ({}, [-1, -0.6, 1]),
        ({"mean": 0, "std": 1}, [0, 0.2, 1]),
        ({"mean": [0.5, 0.1, 0], "std": 0.25}, [-2, 0.4, 4]),
    ],
)
def test_images_are_normalized_by_channel(tmp_path, normalize, expected):
    file = npz(tmp_path / "a.npz", x=np.full((2, 5, 6, 3), [0, 51, 255], np.uint8), y=[0, 1])
    x, y = whole(file, normalize=normalize).samples(np.array([1]))
    assert (x.shape, y.tolist()) == ((1, 3, 5, 6), [1])
    assert x[0, :, 0, 0].tolist() == pytest.approx(expected, abs=1e-6)
    refused("each of the 3 channels", file, partition={"clients": 1}, normalize={"mean": [0, 0]})


def test_other_samples_are_used_as_they_are_and_handed_out_as_copies(tmp_path):
    federation = whole(numbered(tmp_path / "a.npz", [0, 1, 0]))
    federation.samples(np.arange(3))[0].zero_()
    assert federation.samples(np.array([2, 1]))[0].tolist() == [[2], [1]]

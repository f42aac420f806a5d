import numpy as np
import pytest

from rayfl.config.reading import read_experiment
from rayfl.data.building import build_federation
from rayfl.data.dataset import SPLITS
from tests.data.support import build, counts, encoded, labels, marks, npz, numbered, parquet, refused, write


@pytest.fixture
def members(tmp_path):
    """Colour images of 6 pixels with a test set, and grey ones of 4 without. A pixel tells the label."""
    for split, size in (("train", 60), ("test", 30)):
        y = np.arange(size) % 3
        parquet(
            tmp_path / "photos" / f"{split}.parquet", img=[encoded((k, 0, 9), (6, 6)) for k in y], label=y
        )
    y = 1 + np.arange(100) % 4
    npz(tmp_path / "grey.npz", x=np.tile(y[:, None, None], (1, 4, 4)).astype(np.uint8), y=y)
    return [tmp_path / "photos", tmp_path / "grey.npz"]


def join(members, **options):
    return {"name": "join", "members": members, **options}


def test_shared_labels_are_matched_by_name_and_each_member_is_a_client(members):
    federation = build(join(members), resize=5)
    assert (federation.names.tolist(), federation.classes) == (["photos", "grey"], tuple("01234"))
    assert (federation.x[:, 0, 0, 0] == federation.y).all()
    assert federation.x.shape == (190, 3, 5, 5)
    assert (federation.x[federation.train.of(1)].std(axis=1) == 0).all()
    # The member with no test set of its own holds one out.
    assert [federation.splits[split].sizes().tolist() for split in SPLITS] == [[54, 70], [6, 10], [30, 20]]


def test_stacked_labels_stay_apart(members):
    federation = build(join(members, labels="stacked"), resize=5)
    assert federation.classes == ("photos/0", "photos/1", "photos/2", "grey/1", "grey/2", "grey/3", "grey/4")
    assert labels(federation, "test", 1) == [f"grey/{mark}" for mark in marks(federation, "test", 1)]


def test_a_partition_deals_the_pooled_members(members):
    federation = build(join(members, labels="stacked"), resize=5, partition={"clients": 3})
    for split in ("train", "test"):
        assert counts(federation, split)[:, :3].any(axis=1).all()
        assert counts(federation, split)[:, 3:].any(axis=1).all()
    assert counts(federation, "test")[:, :3].sum() == 30


def test_each_member_has_its_own_subsample_and_id(members):
    photos = {"source": members[0], "id": 7, "subsample": {"train": 4, "test": 2, "per_class": True}}
    federation = build(join([photos, {"source": members[1], "subsample": 0.5}]), resize=5, split={"val": 0})
    assert federation.names.tolist() == ["7", "grey"]
    assert [counts(federation, split)[0, :3].tolist() for split in ("train", "test")] == [[4] * 3, [2] * 3]
    assert federation.train.sizes()[1] == 40


def test_members_name_their_own_columns_and_draw_their_own_numbers(tmp_path):
    file = npz(tmp_path / "a.npz", f=np.ones((2, 32)), kind=[0, 1], part=["train", "test"])
    toy = {"name": "synthetic", "samples": 20}
    own = {"source": file, "input": "f", "label": "kind", "split": "part"}
    federation = build(join([toy, {"source": toy, "id": "again"}, own]))
    assert labels(federation, "test", 2) == ["1"]
    assert len(np.unique(federation.x[:40], axis=0)) == 40


def test_the_paths_of_members_are_relative_to_the_experiment_file(members, tmp_path):
    file = write(
        tmp_path / "experiment.yaml",
        "data: {resize: 5, source: {name: join, members: [grey.npz, {name: photos},\n"
        "  {source: photos, id: b}, {source: {name: cifar10, root: photos, download: false}},\n"
        "  {name: mnist, root: photos, download: false}]}}",
    )
    names = build_federation(read_experiment(file).data).names
    assert names.tolist() == ["grey", "photos", "b", "cifar10", "mnist"]


def test_members_that_do_not_fit_are_refused(members, tmp_path):
    refused("at least two members", join(members[:1]))
    refused("two members are called 'photos'", join([members[0]] * 2))
    refused(r"members\.1.*source digits has none", join([members[0], {"source": "digits", "label": "y"}]))
    refused(
        r"members\.0\.subsample\.train is 99", join([{"source": members[0], "subsample": 99}, members[1]])
    )
    refused("flat has float32 samples", join([members[0], numbered(tmp_path / "flat.npz", [0, 1])]))
    refused("set labels: stacked", join([members[0], numbered(tmp_path / "words.npz", ["a", "b"])]))

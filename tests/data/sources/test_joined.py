import numpy as np
import pytest

from rayfl.config.defaults import with_kept_defaults
from rayfl.config.reading import read_experiment
from rayfl.core.randomness import generator
from rayfl.data.building import build_federation
from rayfl.data.dataset import SPLITS
from tests.data.support import (
    build,
    cautions,
    contents,
    counts,
    csv_file,
    encoded,
    labels,
    marks,
    npz,
    numbered,
    of_site,
    parquet,
    refused,
    write,
)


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


@pytest.fixture
def uneven(tmp_path):
    """The first member lacks the first class."""
    return [numbered(tmp_path / "north.npz", [1, 2] * 5), numbered(tmp_path / "south.npz", [0, 1, 2] * 3)]


def test_the_order_of_members_does_not_number_the_classes(uneven):
    for members in (uneven, uneven[::-1]):
        federation = build(join(members))
        assert (federation.classes, cautions(federation)) == (("0", "1", "2"), "")


def test_a_folder_of_release_1_keeps_its_order_of_classes_with_a_caution(uneven):
    settings, _ = with_kept_defaults(read_experiment({"data": {"source": join(uneven)}}).data, {})
    federation = build_federation(settings)
    assert federation.classes == ("1", "2", "0")
    assert "stand for the classes 1, 2, 0, and not 0, 1, 2" in cautions(federation)


def test_members_take_the_keys_of_the_data_section_unless_they_have_their_own(tmp_path):
    north = csv_file(tmp_path / "north.csv", {"id": [7, 9], "x": [1, 2], "outcome": ["u", "v"]})
    south = csv_file(tmp_path / "south.csv", {"x": [3, 4], "result": ["v", "u"]})
    source = join([north, {"source": south, "label": "result"}])
    federation = build(source, label="outcome", ignore="id")
    assert (marks(federation, "train"), labels(federation, "train")) == ([1, 2, 3, 4], list("uvvu"))
    refused(
        "The join has no 'di' for data.ignore",
        join([north, {"source": north, "id": "b"}]),
        label="outcome",
        ignore="di",
    )


def random_sites(random):
    """A table in which each site has only some of the classes and categories, and the keys to read it."""
    classes = [[0, 1, 2, 10], [-1, 1, 5, 30], ["yes", "no", "Maybe", "é"]][random.integers(3)]
    sites = [["a", "b", "c", "d"], ["2", "9", "10", "11"]][random.integers(2)][: random.integers(2, 5)]
    columns = {"site": [], "label": [], "smoker": [], "dose": []}
    for site in sites:
        size = random.integers(4, 30)
        own = random.choice(classes, random.integers(2, 5), replace=False)
        columns["site"] += [site] * size
        columns["label"] += np.resize(own, size).tolist()
        columns["smoker"] += random.choice(random.choice(["never", "daily", "once", ""], 2), size).tolist()
        is_empty = random.random(size) < random.choice([0, 0.2, 1])
        columns["dose"] += np.where(is_empty, "", random.normal(size=size).astype(str)).tolist()
    rows = len(columns["site"])
    columns |= {"age": random.integers(20, 90, rows).tolist(), "who": random.integers(25, size=rows).tolist()}
    choices = [
        {"ignore": "who"},
        {"group": "who"},
        {"categorical": "who", "split": {"stratify": True}},
        {"split": {"order": "who"}},
        {"input": ["age", "smoker"], "subsample": 0.8},
    ]
    return columns, sites, choices[random.integers(len(choices))]


@pytest.mark.parametrize("seed", range(40))
def test_a_join_and_a_folder_equal_the_single_file(tmp_path, seed):
    random = generator(seed)
    columns, sites, keys = random_sites(random)
    files = []
    for site in sites:
        own = of_site(columns, site)
        if files:
            own = {name: own[name] for name in random.permutation(list(own))}
        files.append(csv_file(tmp_path / "sites" / f"{site}.csv", own))
    single = build(csv_file(tmp_path / "all.csv", columns), client="site", **keys)
    for source in (join(files), tmp_path / "sites"):
        federation = build(source, **keys)
        assert (contents(federation), federation.encoding) == (contents(single), single.encoding)
    assert build(join(files[::-1]), **keys).classes == single.classes

import json

import pytest

from tests.data.support import build, encoded, labels, marks, refused, write


def leaf(path, encoding="utf-8", **users):
    document = {"users": list(users), "num_samples": [len(y) for _, y in users.values()]}
    document["user_data"] = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    return write(path, json.dumps(document, ensure_ascii=False).encode(encoding))


def test_each_user_is_a_client_unless_a_partition_pools_them(tmp_path):
    users = {"007": ([[1, 0], [2, 0]], [0, 1]), "7": ([[3, 0]], [1]), "Zoë": ([], [])}
    file = leaf(tmp_path / "all.JSON", "utf-16", **users)
    federation = build(file)
    assert federation.names.tolist() == ["007", "7"]
    assert [marks(federation, "train", client) for client in (0, 1)] == [[1, 2], [3]]
    assert federation.notices()[0] == f"{file}: these users have no samples: Zoë."
    assert build(tmp_path, partition={"clients": 3}).train.sizes().tolist() == [1, 1, 1]
    assert build(file, targets=True).y.tolist() == [0, 1, 1]
    refused("data.label names a column, but .* is LEAF's JSON", file, label="y")


def test_leafs_own_folders(tmp_path):
    leaf(tmp_path / "data/train/all_data_0_train_9.json", u=([[0.5] * 784], ["a"]))
    leaf(tmp_path / "data/train/all_data_1_train_9.json", v=([[1] * 784], ["b"]))
    leaf(tmp_path / "data/test/all_data_0_test_9.json", v=([[0] * 784], ["a"]), w=([[0] * 784], ["b"]))
    federation = build(tmp_path)
    assert (federation.x.shape, labels(federation, "test", 1)) == ((4, 1, 28, 28), ["a"])
    assert federation.notices()[1:] == [
        "1 of 3 clients (w) have no train data: they are never sampled.",
        "1 of 3 clients (u) have no test data: test scores leave them out.",
    ]


@pytest.mark.parametrize("shard", ["train/0", "train/2", "test/0"])
def test_a_shard_without_users_changes_nothing(tmp_path, shard):
    leaf(tmp_path / "train/1.json", u=([[1, 2], [3, 4]], [0, 1]))
    leaf(tmp_path / "test/1.json", u=([[5, 6]], [1]))
    before = build(tmp_path)
    empty = leaf(tmp_path / f"{shard}.json")
    federation = build(tmp_path)
    assert federation.digest() == before.digest()
    assert f"{empty} holds no samples." in federation.notices()


def test_users_gives_the_order_and_accents_may_be_composed_or_not(tmp_path):
    data = {"u": {"x": [1], "y": [0]}, "Zoë": {"x": [2], "y": [1]}}
    federation = build(
        write(tmp_path / "a.json", json.dumps({"users": ["Zoe\u0308", "u"], "user_data": data}))
    )
    assert (federation.names.tolist(), federation.x.tolist()) == (["Zoë", "u"], [[2], [1]])


def test_names_of_images(tmp_path):
    for level in (1, 2):
        write(tmp_path / f"raw/img_align_celeba/{level}.jpg", encoded(level))
    leaf(tmp_path / "all_data/all_data.json", u=(["2.jpg", "1.jpg"], [0, 1]))
    assert marks(build(tmp_path), "train") == [2, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{}", "is not LEAF's JSON"),
        ('{"user_data": {"u": ', "cannot be read as JSON.*line 1 column 21"),
        ('{"user_data": {"u": {}, "u": {}}}', "the key 'u' twice"),
        ('{"user_data": {"u": {"x": []}}}', "user 'u' must have a list `x` and a list `y`"),
        ('{"user_data": {"u": {"x": [1], "y": []}}}', "user 'u' has 1 of `x`, but 0 of `y`"),
        ('{"user_data": {}}', "holds no samples"),
        ('{"users": ["v"], "user_data": {}}', "user 'v' is in only one of"),
        ('{"num_samples": [2], "user_data": {"u": {"x": [1], "y": [1]}}}', "has 1 samples, but .* says 2"),
        ('{"user_data": {"u": {"x": [[1], [1, 2]], "y": [0, 1]}}}', r"user 'u', sample 1 has shape \(2,\)"),
        ('{"user_data": {"u": {"x": [[["to"], ["be"]]], "y": [0]}}}', "sample 0 has an x that is neither"),
        ('{"user_data": {"u": {"x": [1, null], "y": [0, 1]}}}', "user 'u', sample 1 has a NaN"),
        ('{"user_data": {"u": {"x": [1, 2], "y": [0, null]}}}', "sample 1 has 'null' as its y"),
    ],
    ids=lambda value: "",
)
def test_bad_files_are_refused(tmp_path, content, message):
    refused(rf"a\.json.*{message}", write(tmp_path / "a.json", content))

from itertools import product

import pytest

from tests.data.support import build, encoded, labels, marks, refused, whole, write


def folder(root, *paths):
    """The nth image has the grey level n."""
    for level, path in enumerate(paths):
        write(root / path, encoded(level))
    return root


def test_by_class_among_stray_files(tmp_path):
    folder(tmp_path, "train/b.PNG", "café 01/a.JPeG", "train/a.png", "preview.png", ".cache/x/a.png")
    for stray in ("train/Thumbs.db", "train/._a.png", "__MACOSX/train/a.png", "notes/README.md"):
        write(tmp_path / stray, "stray")
    (tmp_path / "empty.png").mkdir()
    federation = whole(tmp_path)
    assert (marks(federation, "train"), labels(federation, "train")) == (
        [1, 2, 0],
        ["café 01", "train", "train"],
    )
    assert federation.notices() == [
        f"{tmp_path}: passed over, as no images of a class: 'empty.png', 'notes/README.md', 'preview.png'."
    ]


def test_by_split_and_class(tmp_path):
    federation = whole(folder(tmp_path, "Train/a/1.png", "Train/b/1.png", "valid/b/1.png", "TEST/b/1.png"))
    assert [marks(federation, split) for split in ("train", "val", "test")] == [[0, 1], [2], [3]]
    assert labels(federation, "test") == ["b"]


def test_by_client_and_class_unless_a_partition_pools_them(tmp_path):
    folder(tmp_path, "sketch/a/1.png", "sketch/b/1.png", "photo/b/1.png")
    federation = build(tmp_path)
    assert federation.names.tolist() == ["photo", "sketch"]
    assert [marks(federation, "train", client) for client in (0, 1)] == [[2], [0, 1]]
    assert build(tmp_path, partition={"clients": 3}).train.sizes().tolist() == [1, 1, 1]


@pytest.mark.parametrize("layout", ["{client}/{split}/{kind}/1.png", "{split}/{client}/{kind}/1.png"])
def test_by_client_split_and_class(tmp_path, layout):
    paths = (layout.format(client=c, split=s, kind=k) for c, s, k in product("uv", ["train", "test"], "ab"))
    federation = build(folder(tmp_path, *paths))
    held = [marks(federation, split, client) for client in (0, 1) for split in ("train", "test")]
    assert held == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_mixed_sizes_and_modes_and_linked_folders(tmp_path):
    write(tmp_path / "set/a/1.jpg", encoded(100, (9, 7), form="JPEG"))
    write(tmp_path / "elsewhere/1.png", encoded((1, 2, 3, 255), mode="RGBA"))
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    assert whole(tmp_path / "set", resize=2).x[:, :, 0, 0].tolist() == [[100, 100, 100], [1, 2, 3]]
    assert whole(tmp_path / "set").x.shape == (2, 3, 4, 4)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["1.png", "2.png"], "no images in CLASS/"),
        (["a/1.png", "a/2.png"], "every sample has the label a"),
        (["train/1.png", "test/1.png"], "not in a known layout"),
        (["x/y/a/1.png", "x/y/b/1.png"], "not in a known layout"),
        (["a/1.png", "b/old/1.png"], r"old/1\.png lies in CLIENT/CLASS/, but .* lies in CLASS/"),
        (["train/a/1.png", "train/b/1.png", "testing/a/1.png"], "lies in SPLIT/CLASS/, but .*testing"),
        (["test/a/1.png", "test/b/1.png"], "no row .* is marked train"),
    ],
)
def test_other_layouts_are_refused(tmp_path, paths, message):
    refused(message, folder(tmp_path, *paths))


def test_columns_and_looping_links_are_refused(tmp_path):
    folder(tmp_path, "a/1.png", "b/1.png")
    refused("data.label names a column, but .* has no train.csv", tmp_path, label="kind")
    (tmp_path / "b/again").symlink_to(tmp_path)
    refused("again.* lies in", tmp_path)

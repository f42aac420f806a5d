import numpy as np
import pytest

from rayfl.core.errors import RunError
from tests.data.support import build, labels, marks, npz, numbered, parquet, refused, whole, write


@pytest.mark.parametrize(
    ("shape", "kind", "expected"),
    [
        ((), int, (1,)),
        ((5,), np.uint8, (5,)),
        ((5, 6), float, (5, 6)),
        ((5, 6), np.uint8, (1, 5, 6)),
        ((5, 6, 3), np.uint8, (3, 5, 6)),
        ((3, 5, 4), np.uint8, (3, 5, 4)),
        ((5,), bool, (5,)),
    ],
)
def test_shapes_of_samples(tmp_path, shape, kind, expected):
    federation = whole(npz(tmp_path / "a.npz", x=np.ones((2, *shape), kind), y=[0, 1]))
    assert federation.samples(np.arange(2))[0].shape == (2, *expected)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([10, -1, 2], ["10", "-1", "2"]),
        ([[1.0], [0.0], [1.0]], ["1", "0", "1"]),
        (["01", "1", "NA"], ["01", "1", "NA"]),
        ([True, False, True], ["True", "False", "True"]),
        (["né".encode(), b"b", b"b"], ["né", "b", "b"]),
    ],
)
def test_labels_keep_their_spelling(tmp_path, y, expected):
    assert labels(whole(numbered(tmp_path / "a.npz", y)), "train") == expected


def test_named_arrays_are_set_side_by_side(tmp_path):
    file = npz(tmp_path / "a.npz", a=[1, 2], b=[[3, 4], [5, 6]], kind=[0, 1])
    assert whole(file, input=["b", "a"], label="kind").x.tolist() == [[3, 4, 1], [5, 6, 2]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": [1, 2], "y": [0, 1]}, "has no 'x' for data.input"),
        ({"x": [1, 2], "y": [0, 1, 1]}, "one value for each of the 2 samples"),
        ({"x": [1, 2], "y": np.eye(2)}, r"have shape \(2, 2\)"),
        ({"x": [1, 2], "y": [0, 0.5]}, "row 1 has the label 0.5"),
        ({"x": [1, 2], "y": [3, 3]}, "every sample has the label 3"),
        ({"x": [1, np.nan], "y": [0, 1]}, "row 1 has a NaN"),
        ({"x": [1e300, 1], "y": [0, 1]}, "row 0 has a NaN or an infinity"),
        ({"x": ["a", "b"], "y": [0, 1]}, "must be numbers"),
        ({"x": [], "y": []}, "holds no samples"),
        ({"x": 3, "y": 1}, "holds no samples"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "cannot be read as NPZ"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    refused(rf"a\.npz.*{message}", npz(tmp_path / "a.npz", **arrays))


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
@pytest.mark.parametrize("kept", [0, 3, 200, -10])
def test_a_cut_off_file_is_named(tmp_path, suffix, kept):
    file = {"npz": npz, "parquet": parquet}[suffix](
        tmp_path / f"a.{suffix}", x=np.arange(99), y=np.arange(99)
    )
    refused(rf"a\.{suffix} cannot be read as", write(file, file.read_bytes()[:kept]))


def test_wrong_paths_get_a_hint(tmp_path):
    numbered(tmp_path / "sales.npz", [0, 1])
    refused("Did you mean 'sales.npz'", tmp_path / "sale.npz")
    refused("relative to it", tmp_path / "gone" / "a.npz")
    refused("unknown type; rayfl reads .csv, .tsv, .parquet", write(tmp_path / "a.pkl", b""))
    refused("Did you mean 'fashion_mnist'", "Fashion-MNIST")
    refused("has no train.csv, train.parquet or train.npz", tmp_path)


def test_a_folder_may_mix_formats_and_hold_other_files(tmp_path):
    write(tmp_path / "Train.CSV", "X,y\n0,a\n1,b\n")
    parquet(tmp_path / "valid.parquet", x=[7], y=["b"])
    for stray in ("train.txt", "._test.npz", "README.md", "test2.csv"):
        write(tmp_path / stray, "stray")
    federation = whole(tmp_path, label="y")
    assert (marks(federation, "train"), marks(federation, "val")) == ([0, 1], [7])
    assert labels(federation, "val") == ["b"]
    assert f"{tmp_path}: these files are not read: test2.csv, train.txt." in federation.notices()


def test_the_shards_of_a_split_are_joined(tmp_path):
    for name, x in (
        ("train-00000-of-00002", 0),
        ("train-00001-of-00002", 1),
        ("test-00000-of-00001-ab12", 2),
    ):
        parquet(tmp_path / f"{name}.parquet", x=[x], label=[x % 2])
    federation = whole(tmp_path)
    assert (marks(federation, "train"), marks(federation, "test")) == ([0, 1], [2])
    (tmp_path / "train-00001-of-00002.parquet").unlink()
    refused("has 1 of the 2 train files", tmp_path)


def test_a_folder_whose_files_disagree_is_refused(tmp_path):
    numbered(tmp_path / "train.npz", [0, 1], part=["train"] * 2)
    npz(tmp_path / "test.npz", x=np.ones((2, 3)), y=[0, 1])
    refused(r"test\.npz has float32 samples of shape \(3,\), but .*train\.npz has", tmp_path)
    refused("already split", tmp_path, split="part")
    numbered(tmp_path / "test.npz", ["cat", "dog"])
    refused(r"test\.npz has text for labels, but .*train\.npz has numbers", tmp_path)
    parquet(tmp_path / "train.parquet", x=[1])
    refused("has both train.npz and train.parquet", tmp_path)


def test_a_function_gives_a_pair_or_named_arrays(tmp_path):
    file = write(
        tmp_path / "own.py",
        "import numpy, torch\n"
        "def pair(): return torch.eye(2), numpy.array(['a', 'b'], object)\n"
        "def named(): return {'x': [1, 2], 'y': [0, 1], 'who': ['u', 'v']}\n"
        "def ragged(): return [[1], [[2, 3]]], [0, 1]\n"
        "def gaps(): return [1, 2], ['a', None]\n"
        "def dataset(): return torch.utils.data.TensorDataset(torch.rand(2, 3), torch.arange(2))\n"
        "def nothing(): pass\n"
        "def broken(): 1 / 0\n",
    )
    assert whole(f"{file}:pair").classes == ("a", "b")
    assert build(f"{file}:named", client="who").names.tolist() == ["u", "v"]
    assert whole(f"{file}:dataset").digest() == whole(f"{file}:dataset").digest()
    refused("Only the first axis may differ", f"{file}:ragged")
    refused("row 1 has no label", f"{file}:gaps")
    refused("must give .* not NoneType", f"{file}:nothing")
    with pytest.raises(RunError, match=r"(?s)own\.py.*ZeroDivisionError"):
        build(f"{file}:broken")

import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from tests.data.support import build, encoded, labels, marks, parquet, refused, unscaled, whole


def named(*names):
    return {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}


def cells(*contents):
    return [{"bytes": content, "path": "a.png"} for content in contents]


def test_the_inputs_are_the_columns_with_no_other_job(tmp_path):
    columns = {"age": [30, 40], "who": ["b", "a"], "pair": [[1.5, 2], [3, 4]], "paid": [True, False]}
    metadata = {"pandas": json.dumps({"index_columns": ["row"]})}
    file = parquet(tmp_path / "a.parquet", metadata, **columns, label=["no", "yes"], row=[8, 9])
    federation = build(file, client="who")
    assert unscaled(federation).tolist() == [[30, 1.5, 2, 1], [40, 3, 4, 0]]
    assert labels(federation, "train") == ["yes", "no"]
    assert "left out as an index, or for lack of a name: 'row'" in federation.notices()[0]
    assert whole(file, input="age").x.tolist() == [[-1], [1]]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([[[1, 2]], [[3, 4]]]), [[[1, 2]], [[3, 4]]]),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)), [[1, 2], [3, 4]]),
        (pa.array([[1], [3]], pa.large_list(pa.int8())), [[1], [3]]),
        (pa.array([Decimal("1.50"), Decimal("2.25")]), [[-1], [1]]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[[1, 2]], [[3, 4]]])), [[[1, 2]], [[3, 4]]]),
    ],
    ids=["nested", "fixed", "large", "decimal", "tensor"],
)
def test_kinds_of_numeric_column(tmp_path, column, expected):
    assert whole(parquet(tmp_path / "a.parquet", x=column, label=[0, 1])).x.tolist() == expected


def test_categorical_labels_and_clients_are_their_text(tmp_path):
    words = pa.array(["z", "a"]).dictionary_encode()
    federation = build(parquet(tmp_path / "a.parquet", x=[1, 2], label=words, who=words), client="who")
    assert (federation.names.tolist(), labels(federation, "train")) == (["a", "z"], ["a", "z"])


def test_columns_are_matched_by_name_across_files(tmp_path):
    parquet(tmp_path / "train.parquet", a=[1, 2], b=[3, 4], label=[0, 1])
    parquet(tmp_path / "test.parquet", label=[0], b=[6], a=[5])
    assert unscaled(whole(tmp_path)).tolist() == [[1, 3], [2, 4], [5, 6]]
    parquet(tmp_path / "test.parquet", label=[0], c=[6], a=[5])
    refused(r"test\.parquet has no 'b'", tmp_path)


@pytest.mark.parametrize("wrap", [cells, lambda *c: list(c), lambda *c: pa.array(c, pa.large_binary())])
def test_images_and_their_class_names(tmp_path, wrap):
    names = named("dog", "cat", "unseen")
    parquet(tmp_path / "train.parquet", names, img=wrap(encoded((1, 2, 3)), encoded(4)), label=[1, 0])
    parquet(tmp_path / "test.parquet", names, img=wrap(encoded(5)), label=[1])
    federation = whole(tmp_path)
    assert (federation.x.shape, federation.classes) == ((3, 3, 4, 4), ("dog", "cat", "unseen"))
    assert (marks(federation, "train"), labels(federation, "train")) == ([1, 4], ["cat", "dog"])
    assert marks(federation, "test") == [5]


def test_files_that_number_their_classes_differently_are_refused(tmp_path):
    parquet(tmp_path / "train.parquet", named("dog", "cat"), x=[1, 2], label=[1, 0])
    parquet(tmp_path / "test.parquet", named("cat", "dog"), x=[1], label=[1])
    refused(r"test\.parquet names other classes than", tmp_path)
    parquet(tmp_path / "test.parquet", named("dog", "cat"), x=[1, 2], label=[-1, 0])
    refused(r"test\.parquet: row 0, column 'label' has the label -1, but 2 classes are named", tmp_path)


def test_classes_of_one_name_stay_apart(tmp_path):
    file = parquet(tmp_path / "a.parquet", named("crane", "owl", "crane"), x=[1, 2], label=[0, 2])
    assert whole(file).classes == ("crane (0)", "owl", "crane (2)")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1, 2], "labels": [0, 1], "label": None}, "no 'label' for data.label. Did you mean 'labels'"),
        ({}, "no column left"),
        ({"x": [1, np.inf]}, "row 1, column 'x' has a number too large"),
        ({"x": [None, None]}, "no training row has a value in 'x'"),
        ({"x": [1, 2], "label": ["a", None]}, "row 1, column 'label' has no label"),
        ({"x": [[1], [None]]}, "row 1, column 'x' has a NaN"),
        ({"x": [[[1]], [[2, 3]]]}, "row 1, column 'x' has a list of 2 values"),
        ({"x": [1, 2], "day": pa.array([1, 2], pa.date32())}, "'day' holds date32.*data.ignore"),
        ({"x": [1, 2], "label": [[0], [0, 1]]}, "'label' holds list"),
        ({"img": cells(encoded(1), encoded(2)), "x": [1, 2]}, "Set data.input: img"),
        ({"img": cells(encoded(1), None)}, "row 1, column 'img' names the image .*a.png"),
        ({"img": cells(encoded(1), b"text")}, "row 1 of .* cannot be read as an image"),
        ({"x": pa.array([], pa.int8()), "label": pa.array([], pa.int8())}, "holds no samples"),
    ],
)
def test_bad_tables_are_refused(tmp_path, columns, message):
    columns = {name: column for name, column in ({"label": [0, 1]} | columns).items() if column is not None}
    refused(message, parquet(tmp_path / "a.parquet", **columns), partition={"clients": 1})

import gzip
import json
import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfl.data import limits
from tests.data.support import WHOLE, build, encoded, npz, parquet, refused, rows, unscaled, whole, write

ONE = {"split": "part", "partition": {"clients": 1}}
TABLE = """age,same,city,late,part,label
10,0.1,b,,train,u
20,0.1,,,train,v
?,0.1,NA,,train,u
90,0.1,b,,train,v
1000,1.1,z,3,test,u
,0.1,b,4,val,v
"""


def test_a_table_is_encoded_by_its_training_rows(tmp_path):
    federation = build(write(tmp_path / "a.csv", TABLE), **ONE)
    std = np.std([10, 20, 20, 90])
    category = {"column": "city", "fill": None, "mean": 0, "std": 1}
    assert json.loads(json.dumps(federation.encoding, allow_nan=False))["features"] == [
        {"column": "age", "category": None, "fill": 20, "mean": 35, "std": std},
        {"column": "same", "category": None, "fill": 0.1, "mean": 0.1, "std": 1},
        *(category | {"category": name} for name in ("", "NA", "b")),
    ]
    assert federation.x[rows(federation, "val")][0].tolist() == pytest.approx([-15 / std, 0, 0, 0, 1])
    assert federation.x[rows(federation, "test")][0].tolist() == pytest.approx([965 / std, 1, 0, 0, 0])
    assert federation.notices() == [
        "Classes, with their numbers of training rows: 'u' (2), 'v' (2).",
        "Numeric columns, standardized on the training rows: 'age', 'same'.",
        "Categorical columns, with their numbers of categories: 'city' (3).",
        "Empty cells filled with the training median: 'age' (2).",
        "Empty cells taken as a category: 'city' (1).",
        "Cells whose category no training row has, which set no feature: 'city' (1).",
        "Columns left out, since no training row has a value: 'late'.",
    ]


HELD_OUT = st.tuples(
    st.sampled_from(["", "NA", "-7", "1e9", "0.5"]), st.sampled_from(["", "a", "new", "NA"]), st.booleans()
)


@given(cells=st.lists(HELD_OUT, min_size=6, max_size=6))
def test_no_held_out_value_changes_a_training_input(tmp_path_factory, cells):
    def built(changed):
        table = {row: (f"{row**2 or ''}", "ab"[row % 2], False) for row in range(20)} | changed
        lines = [f"{x},{kind},{'late' * late},{row % 2}\n" for row, (x, kind, late) in table.items()]
        file = write(tmp_path_factory.getbasetemp() / "held.csv", "x,kind,late,label\n" + "".join(lines))
        return build(file, partition={"clients": 2})

    honest = built({})
    held_out = [*rows(honest, "val"), *rows(honest, "test")]
    changed = built(dict(zip(held_out, cells, strict=True)))
    assert changed.encoding == honest.encoding
    assert changed.x[rows(changed, "train")].tolist() == honest.x[rows(honest, "train")].tolist()


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_columns_can_be_called_categorical_or_ignored(tmp_path, form):
    write(tmp_path / "a.csv", "id,zip,label\nu,10,0\nv,,1\nw,20,1")
    parquet(tmp_path / "a.parquet", id=list("uvw"), zip=[10, np.nan, 20], label=[0, 1, 1])
    file = tmp_path / f"a.{form}"
    federation = whole(file, ignore="ID", categorical="zip")
    assert [feature["category"] for feature in federation.encoding["features"]] == ["", "10", "20"]
    refused("no 'zap' for data.categorical. Did you mean 'zip'", file, categorical="zap")
    refused("'id', which is neither an input nor the label", file, ignore="id", categorical="id")
    refused("input and ignore both", file, ignore="id", input="zip")
    refused("'label', which is the label", file, input="Label")
    refused("applies to the columns of a table", npz(tmp_path / "a.npz", x=[1], y=[1]), categorical="x")


def test_tables_of_several_files_are_matched_by_column(tmp_path):
    first = write(tmp_path / "north.csv", "age,city,label\n1,a,u\n3,b,v")
    second = write(tmp_path / "south.csv", "City;label;AGE\nb;u;NA\nc;v;")
    source = {"name": "join", "members": [first, second]}
    federation = build(source, split={"val": 0, "test": 0})
    assert federation.names.tolist() == ["north", "south"]
    assert unscaled(federation).tolist() == [[1, 1, 0, 0], [3, 0, 1, 0], [2, 0, 1, 0], [2, 0, 0, 1]]
    for content, message in (
        ("city,label,age\n5,u,1\n6,v,1", "'city' holds text in north, but numbers in south"),
        ("label,age\nu,1\nv,1", "south has no input column 'city'"),
        ("city,label,age,more\na,u,1,1\na,v,1,1", "north has no input column 'more'"),
    ):
        write(second, content)
        refused(message, source)


def test_sizes_past_a_limit_are_refused(tmp_path, monkeypatch):
    def table(rows, label):
        return write(tmp_path / "a.csv", "x,label\n" + "".join(f"id{k},{k % label}\n" for k in range(rows)))

    refused(
        "'x' has 1,001 categories, but the limit is 1,000.*data.ignore",
        table(1001, 2),
        categorical="x",
        **WHOLE,
    )
    assert "To predict a number" in whole(table(30, 30), categorical="x").notices()[0]
    refused("50,001 different labels", npz(tmp_path / "a.npz", x=np.zeros(50_001), y=np.arange(50_001)))
    refused("10,001 columns, but the limit", write(tmp_path / "a.csv", "x," * 10_000 + "label"))
    for name in ("a.csv", "a.json"):
        with (tmp_path / name).open("wb") as sparse:
            sparse.truncate(2**30 + 1)
        refused("the limit for a text file is 1 GiB", tmp_path / name)
        (tmp_path / name).unlink()

    monkeypatch.setattr(limits, "MEMORY_BYTES", 100_000)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(50_000), y=np.zeros(50_000))
    parquet(tmp_path / "a.parquet", x=np.zeros(50_000), label=np.zeros(50_000))
    for name in "ab":
        write(tmp_path / "images" / name / "1.png", encoded(0, (300, 300)))
    for source in (tmp_path / "a.npz", tmp_path / "a.parquet", tmp_path / "images"):
        refused("the limit is half of the memory", source, **WHOLE)
    refused("200 rows of 200 features would take", table(200, 2), categorical="x", **WHOLE)
    packed = write(tmp_path / "a.csv.gz", gzip.compress(b"x,label\n" + b"1,a\n" * 50_000))
    refused("unpacked, would take", packed)


def test_the_memory_limit_follows_the_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8")
    assert runpy.run_path(limits.__file__)["MEMORY_BYTES"] == 4 * 2**20

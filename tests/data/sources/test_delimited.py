import csv
import io
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rayfl.core.errors import InputError
from rayfl.data.building import build_federation
from rayfl.data.settings import DataSettings
from rayfl.data.sources.delimited import read_csv
from rayfl.data.sources.source import Columns
from tests.data.support import (
    WHOLE,
    build,
    contents,
    encoded,
    labels,
    marks,
    parquet,
    refused,
    unscaled,
    whole,
    write,
)

CLEAN = (
    "site,body mass,dose,city,label\n"
    "007,34,1.5,Zürich,yes\n7,51,0.25,Paris,no\nNA,,1234.75,Zürich,yes\n1e3,47,-3,Köln €,no\n"
)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1234", "1.234").replace("-3", "−3"),
    "quoted thousands": CLEAN.replace("1234.75", '"1,234.75"'),
    "tabs": CLEAN.replace(",", "\t"),
    "mark": CLEAN.encode("utf-8-sig"),
    "windows": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").replace("ü", "u\u0308", 1),
    "header": CLEAN.replace("site,body mass,dose,city,label", " SITE , Body_Mass,dose,city,Label "),
    "blank rows": "\n" + CLEAN.replace("\n", ",\n,,,,\n  \n"),
    "title": '"Visits" by site, 2024\nlabel,outcome\n\n' + CLEAN,
    "padded title": "sep=;\nVisits;;;;\n" + SEMICOLONS,
    "index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines())),
}


def test_a_table_gives_the_same_from_csv_and_parquet(tmp_path):
    federation = build(write(tmp_path / "a.csv", CLEAN), client="site")
    assert federation.names.tolist() == ["007", "7", "1e3", "NA"]
    assert unscaled(federation).tolist() == [
        [34, 1.5, 0, 0, 1],
        [51, 0.25, 0, 1, 0],
        [47, 1234.75, 0, 0, 1],
        [47, -3, 1, 0, 0],
    ]
    columns = {
        "site": ["007", "7", "NA", "1e3"],
        "mass": [34, 51, None, 47],
        "dose": [1.5, 0.25, 1234.75, -3],
    }
    columns |= {"city": ["Zürich", "Paris", "Zürich", "Köln €"], "label": ["yes", "no"] * 2}
    assert contents(build(parquet(tmp_path / "a.parquet", **columns), client="site")) == contents(federation)


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, form):
    clean, saved = (
        build(write(tmp_path / name, content), client="site", categorical="city")
        for name, content in (("a.csv", CLEAN), ("b.TSV", FORMS[form]))
    )
    assert contents(saved) == contents(clean)


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        (FORMS["title"], "the header is row 4. Skipped above it: 'Visits by site,2024', 'label,outcome'."),
        (FORMS["windows"], "is read as windows-1252"),
        (SEMICOLONS, "is read with decimal commas"),
        (FORMS["index"], "for lack of a name"),
        (CLEAN.replace("34,1.5", "034,1.5"), "row 2, column 'body mass' has '034', read as a number"),
        (
            CLEAN.replace("Zürich", '"Zürich', 1).replace("Paris", 'Paris"'),
            "spans several lines in these rows: 2",
        ),
        (CLEAN.replace("Paris,no", "Paris,No"), "'No' and 'no' are kept apart as classes"),
        (CLEAN.replace("1e3", "na").replace("007", "8"), "'NA' and 'na' are kept apart as clients"),
        (SEMICOLONS.replace("51", "1.051"), "row 3, column 'body mass' has '1.051', whose mark is taken to"),
        (CLEAN.replace("1e3", "Mary's").replace("007", "Mary\u2019s"), "are kept apart as clients"),
        (CLEAN.replace("1e3", "A-1").replace("007", "A\u20131"), "are kept apart as clients"),
        (CLEAN.replace("Paris,no", "Paris,n\u200bo"), "are kept apart as classes"),
    ],
    ids=range(12),
)
def test_what_the_reader_decided_is_told(tmp_path, content, notice):
    assert notice in "\n".join(build(write(tmp_path / "a.csv", content), client="site").notices())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,label\n1,a\n\n2kg,b\n3,a", "row 4, column 'x' has '2kg', which is text among numbers"),
        ("x,label\nu,a\n2,b\nv,a", "row 3, column 'x' has '2', a number among text.*data.categorical"),
        ("x,label\n5%,a\n6%,b", "row 2, column 'x' has '5%', a number with a unit"),
        ("x,label\n,a\n31.01.2024,b", "row 3, column 'x' has '31.01.2024', a date.*data.ignore"),
        ("x,label\n1,a\ninf,b", "row 3, column 'x' has 'inf'"),
        ("x,label\n1,a\n1e999,b", "row 3, column 'x' has a number too large"),
        ("x;label\n12;a\n1.234;b", "row 3, column 'x' has '1.234', whose mark may set off.*decimal"),
        ("x\tlabel\n12\ta\n1,234\tb", "row 3, column 'x' has '1,234', whose mark may"),
        ("x;z;label\n1,5;1;a\n2;2.5;b", "row 2, column 'x' has '1,5', but .*row 3, column 'z' has '2.5'"),
        ("x,label\n1,a\n2,5,b", r"row 3 \('2,5,b'\) has 3 cells.* after the column 'label'"),
        ("label,x\na,1\nb", "row 3 .* ends before the column 'x'"),
        ('x,label\n1,a\n2,"b\n3,a', "row 3 has a quote that is not closed"),
        ("x,label\n1,a\n2,", "row 3, column 'label' has no label"),
        ("x,label\n1,0\n2,NA\n3,1", "row 3, column 'label' has 'NA', and so no label"),
        ("x,label\n1,1\n2,0.5", "row 3, column 'label' has the label 0.5.*task: regression"),
        ("x,label\n1,a\n2," + "b" * 300, "row 3, column 'label' has a label of 300 characters"),
        ("x,label\nu,a\nx,label\nv,b", "row 3 repeats the header"),
        ("x,label\nu,1\nv,2\nTotal,3", "row 4, column 'x' has 'Total'"),
        ("x,x,label\n1,2,a", "has the columns 'x' and 'x'"),
        ("Title\nx;outcome\n1;a", "has no 'label' for data.label. The choices are: outcome, x"),
        ("x,label\n", "holds no samples"),
        ("", "holds no table"),
        (b"PK\3\4\0\0", "line 1 has a NUL byte"),
    ],
    ids=lambda value: "",
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_place(tmp_path, content, message):
    refused(rf"a\.csv.*{message}", write(tmp_path / "a.csv", content), **WHOLE)


def test_the_decimal_mark_can_be_stated(tmp_path):
    file = write(tmp_path / "a.csv", "x;label\n12;a\n1.234;b")
    assert [marks(whole({"name": file, "decimal": mark}), "train")[1] for mark in ".,"] == [1.234, 1234]
    refused("row 2, column 'x' has '1.5', but", {"name": write(file, "x;label\n1.5;a"), "decimal": ","})
    refused("applies to CSV", {"name": parquet(tmp_path / "a.parquet", x=[1]), "decimal": ","})


def test_labels_are_classes_or_targets(tmp_path):
    write(tmp_path / "train.csv", "x,label\n1,10\n2,2\n3,02")
    write(tmp_path / "test.csv", "x,label\n1,1.0e1\n2,2.0")
    federation = whole(tmp_path)
    assert (federation.classes, labels(federation, "test")) == (("02", "2", "10"), ["10", "2"])
    file = write(tmp_path / "a.csv", "x;label\n1;250,1\n2;250,10")
    assert whole(file, categorical="label").classes == ("250,1", "250,10")
    assert whole(file, targets=True).y.tolist() == pytest.approx([250.1, 250.1])
    refused("row 3, column 'label' has 'b', but regression", write(file, "x,label\n1,2\n1,b"), targets=True)


def test_a_table_of_image_paths(tmp_path):
    for level in (1, 2):
        write(tmp_path / "scans" / f"{level}.PNG", encoded(level))
    file = write(tmp_path / "a.csv", f"file,who,label\nscans\\2.PNG,u,a\n{tmp_path}/scans/1.PNG,v,b\n")
    federation = build(file, client="who")
    assert (federation.x.shape, marks(federation, "train")) == ((2, 1, 4, 4), [2, 1])
    refused("Set data.input: file", file)
    (tmp_path / "scans/1.PNG").unlink()
    refused("row 3, column 'file' names the image .*1.PNG, which does not exist", file, client="who")


WORDS = st.text("aZé0 ,;.\"'|-\t\n", min_size=1, max_size=5).map(str.strip).filter(bool)
NUMBERS = st.none() | st.floats(-1e30, 1e30) | st.integers(-(10**6), 10**6)


@settings(max_examples=60)
@given(
    table=st.lists(st.tuples(WORDS, NUMBERS, WORDS, st.sampled_from(["a", "b c"])), max_size=6),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "Visits, by site\n\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_every_cell_comes_back_as_it_was_written(
    tmp_path_factory, table, dialect, encoding, end, title, quoting
):
    (separator, mark), table = dialect, [("007", 0.5, "NA", "a"), *table]
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerow(["who", "x", "kind", "label"])
    writer.writerows((who, "" if x is None else repr(x).replace(".", mark), *rest) for who, x, *rest in table)
    file = write(tmp_path_factory.getbasetemp() / "written.csv", (title + text.getvalue()).encode(encoding))
    part = read_csv(file, Columns(client="who", categorical=("kind",)))
    numbers = [None if np.isnan(x) else x for x in part.x["x"]]
    assert list(zip(part.client, numbers, part.x["kind"], part.y, strict=True)) == table


@settings(max_examples=100)
@given(
    st.lists(st.lists(st.text('12ae.,;"- \r', max_size=3), min_size=1, max_size=3), min_size=1, max_size=3)
)
@example([["12", "a"], ["2", "e"]])
def test_any_rows_are_all_read_or_refused(tmp_path_factory, table):
    body = "1,a\n2,b\n" + "".join(",".join(row) + "\n" for row in table)
    file = write(tmp_path_factory.getbasetemp() / "any.csv", "x,label\n" + body)
    try:
        federation = build_federation(DataSettings(source=str(file), **WHOLE))
    except InputError:
        assert not re.fullmatch(r"([12]+,[abe]+\n)+", body), "plain rows were refused"
        return
    rows = csv.reader(io.StringIO(body, newline=""), skipinitialspace=True)
    assert len(federation.y) == sum(bool("".join(row).strip()) for row in rows)
    assert np.isfinite(federation.x).all()

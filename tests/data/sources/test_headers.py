"""Text tables as R, NumPy and archives of datasets write them."""

import csv
import gzip

import pytest

from tests.data.support import build, cells, contents, csv_file, refused, text, visits, whole, write

NAMES, *ROWS = cells(visits(30))
NAMED_ROWS = [NAMES, *([str(number), *row] for number, row in enumerate(ROWS, 1))]
FORMS = {
    "write.table.txt": text(NAMED_ROWS, delimiter=" ", quoting=csv.QUOTE_NONNUMERIC),
    "write.table.tsv": text(NAMED_ROWS, delimiter="\t", quoting=csv.QUOTE_NONNUMERIC),
    "without quotes.tsv": text(NAMED_ROWS, delimiter="\t"),
    "index from 0.csv": text([NAMES, *([number, *row] for number, row in enumerate(ROWS))]),
    "aligned.dat": "".join("".join(f"{cell:>9}" for cell in row) + "\n" for row in [NAMES, *ROWS]),
    "savetxt.csv": "# " + text([NAMES, *ROWS]),
    "savetxt.txt": "# " + text([NAMES, *ROWS], delimiter=" "),
    "unicode text.txt": text([NAMES, *ROWS], delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(text([NAMES, *ROWS]).encode()),
}


@pytest.fixture
def clean(tmp_path):
    return contents(build(csv_file(tmp_path / "clean.csv", visits(30)), client="site"))


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_result(tmp_path, clean, name):
    assert contents(build(write(tmp_path / name, FORMS[name]), client="site")) == clean


def test_a_decimal_comma_in_each_row_is_not_taken_for_row_names(tmp_path):
    refused("row 2 .* has 3 cells", write(tmp_path / "a.csv", "x,label\n3,5,a\n7,25,b\n9,5,a\n"))


def test_a_packed_file_that_is_cut_off_is_named(tmp_path):
    refused(r"a\.csv\.gz cannot be read", write(tmp_path / "a.csv.gz", FORMS["packed.csv.gz"][:99]))


@pytest.mark.parametrize("separator", ",;\t ")
def test_a_file_without_a_header_is_read_once_its_columns_have_names(tmp_path, clean, separator):
    file = write(tmp_path / "a.data", text(ROWS, delimiter=separator))
    refused("seems to have no header row.*Name its 5 columns", file)
    assert contents(build({"name": file, "header": NAMES}, client="site")) == clean
    assert contents(build({"name": file, "header": False}, client=1, label=5)) == clean
    refused("row 1 has 5 cells, but data.source.header has 4 names", {"name": file, "header": NAMES[1:]})


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("54,1,1,120,1\n55,1,4,120,0\n62,0,3,?,0\n", 4),
        ("54,1,1,120,1\n55,1,4,120,0\n62,0,3,?,0\n", 54),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n7.0,3.2,other\n", "setosa"),
        ("low,red,yes\nhigh,red,no\nlow,blue,yes\n", "yes"),
    ],
)
def test_a_sample_is_never_taken_for_the_header(tmp_path, content, label):
    refused("seems to have no header row", write(tmp_path / "a.csv", content), label=label)


def test_numbers_can_be_names(tmp_path):
    assert whole(write(tmp_path / "a.csv", "0,1,2\n5,7,a\n6,9,b\n"), label=2).classes == ("a", "b")
    file = write(tmp_path / "a.csv", "450,620,7\n5,7,0\n6,9,1\n")
    assert whole({"name": file, "header": True}, label=7).x.shape == (2, 2)
    refused("expected true, false or a list", {"name": file, "header": 0})

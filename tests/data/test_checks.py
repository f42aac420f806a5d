"""What cannot be meant is refused, what is suspect gets a caution, and ordinary data gets neither."""

import csv
import re

import numpy as np
import pytest

from rayfl.core.randomness import generator
from tests.data.support import (
    build,
    cautions,
    cells,
    csv_file,
    npz,
    refused,
    text,
    visits,
    write,
)

CLEAN = visits()
SENTENCES = [f"good service on visit number {row}" for row in range(90)]


def at_first_site(name, change):
    return [value if row % 3 else change(value) for row, value in enumerate(CLEAN[name])]


SUSPECT = {
    "index of pandas": ({"Unnamed: 0": range(90)}, "row numbers or ids: 'Unnamed: 0'"),
    "count": ({"n": range(5, 95)}, "row numbers or ids: 'n'"),
    "shuffled count": ({"case": generator(0).permutation(90)}, "row numbers or ids: 'case'"),
    "id": ({"PatientID": generator(0).integers(10**6, size=90)}, "row numbers or ids: 'PatientID'"),
    "sorted": ({"stamp": np.arange(90) ** 2, "label": sorted(CLEAN["label"])}, "row numbers or ids: 'stamp'"),
    "names": ({"name": [f"Person {row}" for row in range(90)]}, "'name' has 63 different values in 63"),
    "repeated id": ({"patient": [f"p{row // 4}" for row in range(90)]}, "'patient' looks like an id"),
    "split": ({"part": ["train"] * 60 + ["test"] * 30}, "set data.split: part"),
    "copy of the label": ({"code": [len(one) for one in CLEAN["label"]]}, "give the label .*: 'code'"),
    "code for empty": ({"age": [-999] * 9 + CLEAN["age"][9:]}, "'age' has -999"),
    "NA label": ({"label": ["NA"] * 9 + CLEAN["label"][9:]}, r"like empty cells .* 'NA' \(9\)"),
    "-1 label": ({"label": [-1, 0, 1, 2, 2] * 18}, r"like empty cells .* '-1' \(18\)"),
    "NA client": ({"site": ["NA", "b", "c"] * 30}, "taken as clients: 'NA'"),
    "numbers and words": ({"label": ["1", *CLEAN["label"][1:]]}, "mix numbers and words"),
    "two codings": (
        {"label": at_first_site("label", {"no": "nein", "yes": "ja"}.get)},
        "'ja', 'nein' at a, but 'no', 'yes' at b, c",
    ),
    "two units": ({"dose": at_first_site("dose", lambda dose: dose / 10)}, "'dose' is about 1.* at a, but"),
    "copied client": (
        {name: np.repeat(CLEAN[name][:30], 3) for name in CLEAN if name != "site"},
        "also another client's: a, b, c",
    ),
}
ORDINARY = {
    "clean": {},
    "hours": {"hour": [row % 12 for row in range(90)]},
    "sentiment": {"label": [-1, 0, 1, 1, 0] * 18},
    "severity": {"label": ["None", "Mild"] * 45},
    "few values": {"age": None, "dose": None},
    "a site lacks a class": {"label": at_first_site("label", lambda _: "no")},
}


@pytest.mark.parametrize("case", SUSPECT)
def test_what_is_suspect_gets_a_caution(tmp_path, case):
    changed, pattern = SUSPECT[case]
    found = cautions(build(csv_file(tmp_path / "a.csv", visits(**changed)), client="site"))
    assert re.search(pattern, found), found


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_tables_get_none(tmp_path, case):
    assert cautions(build(csv_file(tmp_path / "a.csv", visits(**ORDINARY[case])), client="site")) == ""


def test_a_column_that_the_user_lists_is_meant(tmp_path):
    file = csv_file(tmp_path / "a.csv", visits(day=range(90)))
    assert cautions(build(file, client="site", input=["day", "age"])) == ""


def test_free_text_is_refused(tmp_path):
    file = csv_file(tmp_path / "a.csv", visits(review=SENTENCES))
    refused("'review' has 63 different values in 63 training rows.*data.ignore", file, client="site")
    assert cautions(build(file, client="site", ignore="review")) == ""
    assert "different values" in cautions(build(file, client="site", categorical="review"))
    words = {"word": [f"w{row}" for row in range(90)], "label": CLEAN["label"]}
    refused("'word' has .* different values", csv_file(file, words))


def test_a_bare_na_among_quoted_labels_is_an_empty_cell(tmp_path):
    content = text(cells(visits(label=["NA", *CLEAN["label"][1:]])), quoting=csv.QUOTE_NONNUMERIC)
    assert "NA" in build(write(tmp_path / "a.csv", content), client="site").classes
    refused("row 2, column 'label' has no label", write(tmp_path / "a.csv", content.replace('"NA"', "NA")))


def test_a_code_for_an_empty_target_is_suspect(tmp_path):
    file = csv_file(tmp_path / "a.csv", visits(label=[-999] * 9 + list(range(81))))
    assert "The label has -999" in cautions(build(file, targets=True, client="site"))


@pytest.mark.parametrize("split", ["val", "test"])
def test_held_out_labels_must_occur_in_training(tmp_path, split):
    csv_file(tmp_path / "train.csv", CLEAN)
    for coding in ([0, 1], ["no.", "yes."]):
        csv_file(tmp_path / f"{split}.csv", visits(30, seed=1, label=coding * 15))
        refused(rf"no {split} label occurs in training.* \(15\).* 'no', 'yes'", tmp_path, client="site")
    csv_file(tmp_path / f"{split}.csv", visits(30, seed=1, label=["no", "yes", "maybe"] * 10))
    found = cautions(build(tmp_path, client="site"))
    assert f"10 of 30 {split} rows have a label that no training row has" in found


@pytest.mark.parametrize("label", ["", "?", -1])
def test_a_test_file_without_labels_is_left_out(tmp_path, label):
    alone = build(csv_file(tmp_path / "train.csv", CLEAN), client="site")
    csv_file(tmp_path / "test.csv", visits(30, seed=1, label=[label] * 30))
    assert build(tmp_path, client="site").digest() == alone.digest()


def test_minus_one_is_a_test_label_if_training_has_it(tmp_path):
    npz(tmp_path / "train.npz", x=np.arange(20), y=[-1, 1] * 10)
    npz(tmp_path / "test.npz", x=[1, 2], y=[-1, -1])
    assert len(build(tmp_path).central) == 2


@pytest.mark.parametrize(
    ("test", "caution"),
    [
        (visits(30, seed=1, dose=[0.12] * 30), "but about 0.12 in the test rows"),
        (visits(30, seed=1, dose=[""] * 30), "'dose' is empty in every test row"),
        (visits(30, seed=1, smoker=["Never"] * 30), "'Never' and 'never' are kept apart"),
        (CLEAN, "test rows have the same inputs as a training row"),
    ],
    ids=range(4),
)
def test_a_test_file_is_compared_with_the_training_file(tmp_path, test, caution):
    csv_file(tmp_path / "train.csv", CLEAN)
    csv_file(tmp_path / "test.csv", test)
    assert caution in cautions(build(tmp_path, client="site"))


def test_one_hot_labels_are_refused_with_advice(tmp_path):
    refused("into classes with y.argmax", npz(tmp_path / "a.npz", x=[1, 2], y=np.eye(2)))

"""A folder with files for each client."""

import pytest

from tests.data.support import build, cautions, contents, csv_file, encoded, of_site, refused, visits, write

TRAIN, TEST = visits(site=sorted("abc" * 30)), visits(30, seed=1, site=sorted("abc" * 10))


def write_sites(folder, pattern, columns=TRAIN):
    for site in "abc":
        csv_file(folder / pattern.format(site), of_site(columns, site))
    return folder


@pytest.mark.parametrize("pattern", ["{}.csv", "{}.TXT", "{}_train.csv", "train/{}.csv", "{}/visits.csv"])
def test_each_file_is_a_client(tmp_path, pattern):
    single = build(csv_file(tmp_path / "a.csv", TRAIN), client="site")
    federation = build(write_sites(tmp_path / "sites", pattern))
    assert (contents(federation), cautions(federation)) == (contents(single), "")


@pytest.mark.parametrize(
    "pattern", ["{}_SPLIT.csv", "SPLIT-{}.csv", "SPLIT/{}.csv", "{}/SPLIT.csv", "{}/x_SPLIT.csv"]
)
def test_names_give_the_splits(tmp_path, pattern):
    for split, columns in (("train", TRAIN), ("test", TEST)):
        csv_file(tmp_path / "single" / f"visits_{split}.csv", columns)
        write_sites(tmp_path / "sites", pattern.replace("SPLIT", split), columns)
    federation = build(tmp_path / "sites")
    assert federation.splits["test"].sizes().tolist() == [10, 10, 10]
    assert contents(federation) == contents(build(tmp_path / "single", client="site"))


def test_a_test_file_of_no_client_is_the_central_set(tmp_path):
    alone = build(write_sites(tmp_path, "{}.csv"))
    csv_file(tmp_path / "test.csv", visits(30, seed=1, site=None))
    federation = build(tmp_path)
    assert (contents(federation), len(federation.central)) == (contents(alone), 30)


@pytest.mark.parametrize(
    "other",
    ["README.txt", "~$a.xlsx", "._a.csv", "codebook.csv", "about.json", "plots/a.png", "results/a.csv"],
)
def test_other_files_are_no_clients(tmp_path, other):
    write(write_sites(tmp_path, "{}.csv") / other, encoded(0) if "png" in other else "{}")
    assert build(tmp_path).names.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["dev.csv", "test.xls", "test_2.csv"])
def test_an_unread_file_that_seems_to_be_a_split_is_suspect(tmp_path, name):
    csv_file(tmp_path / "train.csv", TRAIN)
    write(tmp_path / name, "x")
    assert f"not read: {name}" in cautions(build(tmp_path, client="site"))


def test_what_cannot_be_read_gets_advice(tmp_path):
    csv_file(tmp_path / "a.csv", of_site(TRAIN, "a"))
    refused("To read a.csv, name that file", tmp_path)
    refused("name their folder", tmp_path / "*.csv")
    csv_file(tmp_path / "b.csv", visits(site=None, age=None))
    refused(r"b\.csv has no input column 'age', but .*a\.csv has", tmp_path)
    write(tmp_path / "b.tsv", "")
    refused("has both b.csv and b.tsv", tmp_path)
    refused("save it as .xlsx or as CSV", write(tmp_path / "a.xls", ""))
    refused("Unpack it first", write(tmp_path / "a.csv.zip", ""))
    refused("Save a table as CSV", write(tmp_path / "a.jsonl", '{"age": 1, "label": 0}'))

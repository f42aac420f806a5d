import statistics

import pytest

from rayfl.report.contents import contents_of
from rayfl.report.loading import load_report_data
from tests.report.support import BASE, copy_of, plots_of, runs_of, tables_of
from tests.support import small


def test_runs_that_differ_only_in_seed_are_one_method(study):
    runs = runs_of(study, "a_b & 5%")
    scores = [100 * run.results["ft"]["test"]["local"] for run in runs]
    rows = tables_of(*runs)["Test accuracy"]
    assert [(row["Method"], row["Seeds"]) for row in rows] == [("fedavg", "2 finished"), ("ft", "2 finished")]
    assert rows[1]["Local"] == f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"


def test_a_copy_is_not_a_second_seed_and_gets_its_folders_name(study, tmp_path):
    run = runs_of(study, "<script>")[0]
    methods = load_report_data([copy_of(run, tmp_path / side / "run") for side in "ab"]).methods
    assert [(m.label, len(m.runs)) for m in methods] == [("fedavg (a/run)", 1), ("fedavg (b/run)", 1)]


def test_a_run_beside_a_study_shows_what_differs(study, run, tmp_path):
    other = run(small(BASE, {"data.seed": 5}, rounds=1), tmp_path / "other")
    tables = tables_of(other, study)
    rows = {row["Method"]: row for row in tables["Test accuracy"]}
    assert list(rows) == ["fedavg", *study.config["methods"]]
    assert (rows["doomed"]["Local"], rows["doomed"]["Seeds"]) == ("-", "2 diverged")
    assert [row["Settings"] for row in tables["The folders,"]] == [
        "data.seed=5 rounds=1",
        "data.seed=0 rounds=4",
    ]
    assert "The methods were not all scored on the same data." in contents_of([other, study]).notices
    assert {"label_map", "label_map_2"} <= plots_of(other, study).keys()


@pytest.mark.parametrize(("split", "title"), [({"val": 0}, "Test"), ({"test": 0}, "Validation")])
def test_a_split_that_all_have_is_used(study, run, split, title):
    rows = tables_of(run(small(BASE, {"data.split": split}, rounds=1)), study)[f"{title} accuracy"]
    assert "-" not in (rows[0]["Local"], rows[1]["Local"])

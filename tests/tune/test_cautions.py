"""What a study's scores cover, and where it says so."""

import csv
from pathlib import Path

import numpy as np
import pytest

import rayfl
from rayfl.report.page import write_report
from rayfl.storage.sweep_folder import DIFFERENT_DATA
from tests.tune.support import DIVERGING, RATES, grid, plan, rows

pytestmark = pytest.mark.slow


def files(result):
    return [(result.path / f"table.{kind}").read_text("utf-8") for kind in ("md", "tex", "csv")]


def records(result):
    return {row["method"]: row for row in csv.DictReader(files(result)[2].splitlines())}


def test_a_search_over_the_partition_is_cautioned_everywhere_and_not_paired(capsys):
    methods = {
        "base": {},
        "same": {"set": {"train.lr": 0.2}},
        "searched": {"space": {"data.partition.alpha": grid(0.5, 5)}},
        "fewer": {"set": {"new_clients": 1}},
    }
    result = rayfl.study(plan({"rounds": 1}, methods=methods, seeds=[1, 2]), "out")
    assert [label for label, row in records(result).items() if row["difference"]] == ["same"]
    assert f"CAUTION   {DIFFERENT_DATA}" in capsys.readouterr().out
    write_report(result)
    page = Path("out/report.html").read_text("utf-8")
    assert f"<b>Caution:</b> {DIFFERENT_DATA}" in page
    for text in (*files(result), page):
        assert DIFFERENT_DATA in text
        assert "searched: its trials were scored on different data" in text
        assert "searched, fewer: no paired interval" in text


def test_a_runs_caution_names_its_method_and_a_routine_notice_stays_out_of_the_table(study):
    wild = {"personalize": {"name": "ft", "lr": DIVERGING}, "on_divergence": "exclude"}
    result = study(plan({"rounds": 1}, methods={"calm": {"space": RATES}, "wild": {"set": wild}}, seeds=[1]))
    [caution] = result.summary["cautions"]
    assert caution.startswith("wild: 4 clients diverged under ft")
    assert any("edge of its range" in notice for notice in result.summary["notices"])
    assert all(caution in text and "edge" not in text for text in files(result))


def test_the_table_says_what_r2_is_against(study):
    x = np.random.default_rng(0).normal(size=(100, 2)).astype("float32")
    np.savez("rows.npz", x=x, y=x.sum(1))
    data = {"source": "rows.npz", "partition": {"name": "iid", "clients": 3}}
    result = study(plan({"data": data, "task": "regression", "rounds": 1}, seeds=[1]))
    assert all("is against the variance of all the training labels" in text for text in files(result))


def test_the_table_has_the_central_score_of_each_shared_model(study):
    random = np.random.default_rng(0)
    y = random.integers(3, size=300)
    x = (np.eye(3)[y] + random.normal(0, 0.5, (300, 3))).astype("float32")
    Path("rows").mkdir()
    np.savez("rows/train.npz", x=x[:200], y=y[:200])
    np.savez("rows/test.npz", x=x[200:], y=y[200:])
    data = {"source": "./rows", "partition": {"name": "iid", "clients": 3}, "split": {"val": 0.2}}
    given = plan({"data": data}, methods=["fedavg", "ditto", "ft"], space={"train.lr": grid(0.1)}, seeds=[1])
    result = study(given, "out")
    assert files(result)[0].startswith("| Method | Local | Global | Worst | Central | Seeds |")
    fedavg, ditto, _ = (rayfl.load(result.path / name).results for name in rows(result.results, "folder"))
    expected = [str(fedavg["fedavg"]["test"]["central"]), str(ditto["ditto.shared"]["test"]["central"]), ""]
    assert [row["test/central mean"] for row in records(result).values()] == expected
    assert not [column for column in result.trials.column_names if "central" in column]
    assert files(study(given | {"columns": "test/central"}, "out"))[0].startswith(
        "| Method | Central | Seeds"
    )
    with pytest.raises(rayfl.InputError, match="measures no 'test/central'"):
        study(plan(columns="test/central"))

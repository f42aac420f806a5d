"""ε, simulated time and uploads, in the tables and the figures."""

import numpy as np
import pytest

import rayfl
from rayfl.report.plots import spending
from rayfl.report.study_table import study_notes, study_tables
from rayfl.report.table import result_table, table_notes
from tests.report.support import BASE, drawn, plots_of, points, tables_of
from tests.support import small

TIMED = {"clock": {}, "eval.target": 0.01}


def test_the_curves_stand_at_the_runs_own_time_epsilon_and_uploads(run):
    privacy = {"mode": "local", "epsilon": 50, "clip": 0.1}
    result = run(small(BASE, TIMED, privacy=privacy, compression="quantize"))
    scores = 100 * result.rounds["test/pooled"].to_numpy()
    for drawing, x in (
        (spending.against_time, result.rounds["simulated_seconds"].to_numpy()),
        (spending.against_epsilon, result.rounds["epsilon"].to_numpy()),
        (spending.against_uploads, result.rounds["bytes_up"].to_numpy().cumsum() / 1000),
    ):
        [plot] = drawn(drawing, result)
        np.testing.assert_allclose(points(plot.figure.axes[0], "fedavg"), np.stack([x, scores], 1))

    first = f"{result.rounds['simulated_seconds'][0].as_py():.3g}"
    table = result_table(result, "test")
    assert (table.headings[-2:], table.rows[0][-2:]) == (["ε", "Seconds to target"], ["50", first])
    [costs] = tables_of(result)["What the"]
    assert (costs["ε"], costs["Simulated seconds to target"]) == ("50", first)


def test_a_methods_own_epsilon_is_not_taken_for_privacy(run):
    class Logging(rayfl.FedAvg):
        def train(self, client):
            client.log["epsilon"] = 0.1
            client.fit()

    result = run(small(BASE, algorithm=Logging()))
    assert "epsilon" not in result.summary["training"]
    assert not drawn(spending.against_epsilon, result)


def test_the_epsilon_of_a_noise_cohort_is_labelled(run):
    result = run(small(BASE, privacy={"noise_multiplier": 1, "noise_cohort": 1000, "population": 50_000}))
    [note] = table_notes(result)
    assert "not the run's own ε, but that of a deployment with 1,000 of 50,000" in note


@pytest.mark.slow
def test_a_study_shows_them_unasked_and_its_page_has_only_the_honest_clients(tmp_path):
    experiment = small(BASE, TIMED, attack="sign_flip").as_written()
    methods = {"open": {}, "private": {"set": {"privacy.epsilon": 2, "algorithm": "fedper"}}}
    study = rayfl.study({"experiment": experiment, "methods": methods, "seeds": [1, 2]}, tmp_path, quiet=True)
    [table] = study_tables(study)
    rows = [dict(zip(table.headings, row, strict=True)) for row in table.rows]
    assert [row["ε"] for row in rows] == ["-", "2.00 ± 0.00"]
    assert all("±" in row["Seconds to target"] for row in rows)
    assert "Under an attack, the faulty clients are not scored: 1 of 7." in study_notes(study)
    plots = plots_of(study)
    assert {"accuracy_vs_time", "accuracy_vs_epsilon"} <= plots.keys()
    assert len(points(plots["client_scores"].figure.axes[0], "open")) == 6

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfl.evaluation.metrics import METRICS, Scores
from tests.support import MLP, small


def metrics(matrix, samples=None, counted=None):
    matrix, everyone = np.array(matrix, float), np.ones(len(matrix), bool)
    samples, counted = (everyone if values is None else np.array(values) for values in (samples, counted))
    return Scores(
        matrix.diagonal(), np.zeros(len(matrix)), samples, np.arange(len(matrix)), matrix, counted
    ).metrics()


MATRIX = [[90, 60, 30], [50, 80, 20], [40, 10, 70]]


def test_a_matrix_by_hand():
    assert metrics(MATRIX, samples=[1, 1, 2]) == pytest.approx(
        {"local": 80, "global": 35, "overall": 50, "worst": 20, "average": 57.5, "three_way": 50}
        | {"c_std": (200 / 3) ** 0.5, "cross_std": 600**0.5, "pooled": 77.5, "worst_tenth": 70, "loss": 0}
    )
    assert metrics(MATRIX).keys() == set(METRICS)


@given(st.integers(2, 8), st.integers(0, 100))
def test_relations(clients, seed):
    found = metrics(np.random.default_rng(seed).random((clients, clients)))
    assert found["overall"] == pytest.approx((found["local"] + (clients - 1) * found["global"]) / clients)
    assert (
        found["worst"] == pytest.approx(found["global"]) if clients == 2 else found["worst"] < found["global"]
    )


def test_a_client_without_data_is_left_out_as_a_column():
    found = metrics([[90, 60, np.nan], [50, 80, np.nan], [40, 10, np.nan]], samples=[1, 1, 0])
    assert (found["local"], found["global"]) == (85, 45)


def test_only_counted_models_enter_but_on_everyones_data():
    found = metrics(MATRIX, counted=[False, False, True])
    assert (found["local"], found["global"], found["worst"]) == (70, 25, 10)


def test_the_stored_matrix_gives_the_metrics_and_a_panel_limits_its_columns(run):
    result = run(small(MLP, personalize={"name": "ft", "epochs": 2}))
    rows = [row for row in result.table("matrix").to_pylist() if row["split"] == "test"]
    matrix = np.reshape([row["score"] for row in rows], (7, 7))
    assert metrics(matrix)["global"] == pytest.approx(result.results["ft"]["test"]["global"])

    panelled = run(small(MLP, {"eval.panel": 3}, personalize={"name": "ft", "epochs": 2}))
    kept = [row for row in panelled.table("matrix").to_pylist() if row["split"] == "test"]
    assert (len(kept), len({row["other"] for row in kept})) == (21, 3)
    assert all(row in rows for row in kept)
    assert panelled.results["ft"]["test"]["local"] == result.results["ft"]["test"]["local"]

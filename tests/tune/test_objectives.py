from pathlib import Path

import pytest

import rayfl
from rayfl.config.sweep_reading import read_sweep
from tests.tune.support import grid, plan, rows

MINIMIZED = (
    "loss c_std cross_std rmse pooled_rmse pooled_mae distortion relative_distortion mismatch log_loss"
)
MAXIMIZED = "local worst pooled pooled_auroc client_r2 probe match cosine weight_auroc neg_mse loss_reduction"


@pytest.mark.parametrize(("names", "mode"), [(MINIMIZED, "min"), (MAXIMIZED, "max")])
def test_each_metric_has_its_direction(names, mode):
    assert {read_sweep(plan(metric=f"val/{name}")).mode for name in names.split()} == {mode}


@pytest.mark.parametrize("metric", ["central", "val/central", "test/central", "test/central_auroc"])
def test_no_search_chooses_on_the_central_score(metric):
    with pytest.raises(rayfl.InputError, match="is a score on test data"):
        read_sweep(plan(metric=metric))


@pytest.mark.slow
def test_a_sweep_that_maximized_distortion_is_cautioned_and_then_corrected(tune):
    experiment = {"personalize": {"name": "ft", "epochs": 1}, "eval": {"diagnostics": "distortion"}}
    given = plan(experiment, space={"personalize.lr": grid(0.1, 0.001)}, metric="val/distortion")
    wrong = tune(given | {"mode": "max"}, "out")
    assert wrong.best == {"ft": {"personalize.lr": 0.1}}
    assert "the highest val/distortion" in wrong.summary["cautions"][0]
    stop = Path("out", rows(wrong.trials, "folder")[1], "stopped")
    stop.write_text("1")
    right = tune(given, "out")
    assert (right.best, right.summary["cautions"]) == ({"ft": {"personalize.lr": 0.001}}, [])
    assert rows(right.trials, "folder") == rows(wrong.trials, "folder")
    assert not stop.exists()

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import rayfl
from rayfl.models.rouge import rouge1
from rayfl.models.tasks import Generation
from rayfl.runner.preparation import prepare
from tests.support import MLP, assert_close, simulate, small

TEXTS = st.text("aAb1é İ.,'-\n", max_size=12)


def test_rouge_and_exact_match_by_hand():
    ours, theirs = ["The cat sat.", "a a a", "", "Hi there "], ["the cat", "a", "a", "Hi there"]
    assert Generation().rouge1(ours, theirs).tolist() == [0.8, 0.5, 0, 1]
    assert Generation().exact_match([*ours, "hi there"], [*theirs, "hi there."]).tolist() == [0, 0, 0, 1, 0]


@pytest.fixture(scope="module")
def scorer():
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1"])


@given(TEXTS, TEXTS)
def test_rouge_agrees_with_the_rouge_score_package(scorer, prediction, reference):
    assert rouge1(prediction, reference) == pytest.approx(
        scorer.score(reference, prediction)["rouge1"].fmeasure
    )


@pytest.mark.filterwarnings("ignore:y_pred contains")
@pytest.mark.parametrize(("classes", "present"), [(2, 2), (4, 4), (5, 3)])
def test_classification_metrics_agree_with_scikit_learn(classes, present):
    random = torch.Generator().manual_seed(classes)
    y, task = torch.arange(40) ** 2 % 7 % present, rayfl.Classification()
    output = torch.randint(3, (40, classes), generator=random).float()  # with ties
    predicted, chances = output.argmax(1), output.double().log_softmax(1)
    assert float(task.f1(output, y)) == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    assert float(task.balanced_accuracy(output, y)) == pytest.approx(
        metrics.balanced_accuracy_score(y, predicted)
    )
    areas = [metrics.roc_auc_score(y == k, chances[:, k]) for k in y.unique()]
    assert task.auroc(output, y) == pytest.approx(np.mean(areas))
    assert math.isnan(task.auroc(output, 0 * y))


def test_the_first_metric_is_the_score_and_a_client_without_one_is_left_out(run):
    changes = MLP | {
        "data.partition": {"name": "classes", "assign": [[0, 1], [2, 3], [3], [0, 2]]},
        "clients_per_round": 4,
    }
    by_area = run(small(changes, {"task.metrics": ["auroc", "accuracy"]}, algorithm="local"))
    rows = [row for row in by_area.clients.to_pylist() if row["split"] == "test"]
    assert [row["score"] is None for row in rows] == [False, False, True, False]
    scores = by_area.results["local"]["test"]
    assert scores["local"] == pytest.approx(
        np.mean([row["score"] for row in rows if row["score"] is not None])
    )
    usual = run(small(changes, algorithm="local"))
    assert scores["accuracy"] == usual.results["local"]["test"]["local"]

    more = run(small(changes, {"task.metrics": ["accuracy", "f1"]}, algorithm="local"), out=usual.path)
    assert "f1" in more.results["local"]["test"]
    with pytest.raises(rayfl.InputError, match=r"task\.metrics"):
        run(small(changes, {"task.metrics": "f1"}, algorithm="local"), out=usual.path)


@pytest.fixture
def prices(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 3)).astype("f")
    np.savez(tmp_path / "prices.npz", x=x, y=2e5 + 5e4 * x[:, 0] - 3e4 * x[:, 1])
    return MLP | {
        "data": {"source": str(tmp_path / "prices.npz"), "partition": {"clients": 6}},
        "task": "regression",
    }


@pytest.mark.slow
def test_a_regression_learns_on_any_scale_and_reports_in_the_labels_units(prices, tmp_path, capsys):
    experiment = small(prices, rounds=8, personalize={"name": "ft", "epochs": 1}, report=True)
    result = rayfl.run(experiment, tmp_path / "out")
    scores = result.results["fedavg"]["test"]
    assert scores["local"] > 0.9
    assert scores["mae"] < scores["rmse"] == pytest.approx(58e3 * (1 - scores["local"]) ** 0.5, rel=0.15)
    assert "Test R² (%)" in capsys.readouterr().out
    _, _, body = (result.path / "report.html").read_text("utf-8").partition("<body")
    assert "R² over the rounds" in body
    assert "accuracy" not in body.lower().replace("accuracy_", "")  # apart from the figures' file names
    loop, *others = (
        simulate(prices, {"engine.name": name}).weights for name in ("loop", "cohort", "compiled")
    )
    assert_close(others, [loop, loop])


class Hinge(rayfl.Task):
    metrics: tuple[str, ...] = ("margin", "largest")
    reduction: str = "none"

    def losses(self, output, y):
        return torch.nn.functional.multi_margin_loss(output, y, reduction=self.reduction)

    def margin(self, output, y):
        return self.losses(output, y) == 0

    def largest(self, output, y):
        return float(len(y))


def test_an_own_task_gives_the_loss_and_the_metrics(run):
    hinged = run(small(MLP, task=Hinge()))
    assert hinged.fingerprint != run(small(MLP)).fingerprint
    assert hinged.clients["largest"].to_pylist() == hinged.clients["samples"].to_pylist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.metrics": "auc"}, "classification has no metric 'auc'. Did you mean 'auroc'?"),
        ({"task": {"name": "regression", "metrics": "rmse"}}, "put r2 before it"),
        ({"task": "regression"}, "regression needs numbers as labels"),
        ({"task": "generation"}, "Instructions, and only they"),
        ({"task": Hinge(reduction="mean")}, "must give a loss for each of the 9 samples"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(rayfl.InputError, match=message):
        prepare(small(MLP, changes))

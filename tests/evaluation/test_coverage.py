"""Every score is what its name says, or says what it covers."""

import re

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score
from torch import nn

import rayfl
from rayfl.report.table import pooled_table, result_table, table_notes
from rayfl.runner.preparation import prepare
from tests.support import MLP, small

LOCAL = {"rounds": 3, "runtime": {"backend": "local", "gpus_per_actor": 0}, "report": False}


def write_csv(path, **columns):
    path.parent.mkdir(exist_ok=True)
    rows = zip(*columns.values(), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]))
    return str(path)


def always_no():
    layer = nn.Linear(1, 2)
    layer.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([1.0, 0.0])})
    return layer


@pytest.fixture
def clinics(tmp_path):
    """Four clinics, of which two have only negatives."""
    random = np.random.default_rng(0)
    clinic = np.repeat(range(4), 50)
    outcome = (np.arange(200) % 2) * (clinic < 2)
    age = (random.normal(size=200) + outcome + clinic).round(3)
    source = write_csv(tmp_path / "clinics.csv", clinic=clinic, age=age, outcome=outcome)
    return LOCAL | {"data": {"source": source, "label": "outcome", "client": "clinic"}, "model": MLP["model"]}


def outputs_on_test_rows(experiment, model_of):
    federation = prepare(experiment).job.federation
    parts = [federation.samples(federation.splits["test"].of(c)) for c in range(federation.clients)]
    with torch.no_grad():
        return [(model_of(name)(x), y) for name, (x, y) in zip(federation.names, parts, strict=True)]


def test_a_metric_with_gaps_says_so_and_leaves_the_others_whole(clinics, tmp_path):
    settings = clinics | {
        "task": {"metrics": ["auroc", "accuracy"]},
        "personalize": {"name": "ft", "epochs": 1},
    }
    result = rayfl.run(settings, tmp_path / "a", quiet=True)
    other = rayfl.run(settings | {"task": {"metrics": ["accuracy"]}}, tmp_path / "b", quiet=True)
    assert any("AUROC covers 2 of 4 clients with test data" in text for text in result.summary["cautions"])
    assert other.summary["cautions"] == []
    for label in ("fedavg", "ft"):
        ours, theirs = result.results[label]["test"], other.results[label]["test"]
        assert (ours["loss"], ours["pooled_accuracy"]) == (theirs["loss"], theirs["pooled"])
        parts = outputs_on_test_rows(rayfl.Experiment(**settings), lambda c, m=label: result.model(c, m))
        logits, y = map(torch.cat, zip(*parts, strict=True))
        assert ours["pooled"] == pytest.approx(roc_auc_score(y, logits.double().softmax(1)[:, 1]))
    assert result.rounds["test/pooled"][-1].as_py() == result.results["fedavg"]["test"]["pooled"]
    assert rayfl.run(settings, tmp_path / "a", quiet=True).results == result.results  # from the saved scores


def test_a_constant_model_has_a_pooled_balanced_accuracy_of_one_half(clinics, tmp_path):
    changes = {
        "model": f"{__file__}:always_no",
        "rounds": 0,
        "task": {"metrics": ["f1", "balanced_accuracy"]},
    }
    result = rayfl.run(clinics | changes, tmp_path / "run", quiet=True)
    scores = result.results["fedavg"]["test"]
    assert (scores["balanced_accuracy"], scores["pooled_balanced_accuracy"]) == (0.75, 0.5)
    [table] = pooled_table(result, "test")
    assert table.rows[0][table.headings.index("Balanced accuracy")] == "50.0"


@pytest.fixture
def with_test_file(tmp_path):
    random = np.random.default_rng(0)

    def write(name, clinic):
        x = random.normal(size=len(clinic)).round(3)
        label = (x + random.normal(size=len(x)) > 0).astype(int)
        write_csv(tmp_path / "data" / name, clinic=clinic, x=x, label=label)

    write("train.csv", np.repeat(["a", "b", "c"], 40))
    write("test.csv", ["server"] * 90)
    return LOCAL | {"data": {"source": str(tmp_path / "data"), "client": "clinic"}, "model": MLP["model"]}


def central_by_hand(settings, model):
    federation = prepare(rayfl.Experiment(**settings)).job.federation
    x, y = federation.samples(federation.central)
    assert len(y) == 90
    return (model(x).argmax(1) == y).double().mean().item()


def test_a_client_that_never_trained_has_no_local_score(with_test_file, tmp_path):
    settings = with_test_file | {"algorithm": "local", "personalize": {"name": "ft", "epochs": 1}}
    result = rayfl.run(settings, tmp_path / "run", quiet=True)
    table = result_table(result, "test")
    assert "Central" not in table.headings
    for row in table.rows:
        assert row[table.headings.index("Local")] == "-"
        assert float(row[table.headings.index("Global")]) > 0
    assert any("(server) with test data but no training data" in text for text in result.summary["cautions"])


@pytest.mark.parametrize(("algorithm", "label"), [("fedavg", "fedavg"), ("ditto", "ditto.shared")])
@pytest.mark.parametrize("partition", [None, {"name": "dirichlet_mix", "clients": 2, "samples": 10}])
def test_central_is_the_shared_model_on_the_whole_test_set(
    with_test_file, tmp_path, algorithm, label, partition
):
    settings = with_test_file | {"algorithm": algorithm, "eval": {"every": 1}}
    settings["personalize"] = {"name": "ft", "epochs": 1}
    if partition:
        settings["data"] = {"source": settings["data"]["source"], "ignore": "clinic", "partition": partition}
    result = rayfl.run(settings, tmp_path / "run", quiet=True)
    expected = central_by_hand(settings, result.model())
    central = {name: splits["test"].get("central") for name, splits in result.results.items()}
    assert central.pop(label) == pytest.approx(expected)
    assert set(central.values()) == {None}
    assert result.rounds["test/central"].null_count == 0
    assert result.rounds["test/central"][-1].as_py() == pytest.approx(expected)
    assert result_table(result, "test").headings[1] == "Central"


def test_there_is_no_central_score_without_a_test_set(run):
    result = run(small(MLP, rounds=1))
    assert "central" not in result.results["fedavg"]["test"]
    assert "test/central" not in result.rounds.column_names


def test_private_weights_that_were_never_trained_are_a_caution(run):
    result = run(small(MLP, algorithm="fedper", rounds=1, clients_per_round=5))
    [caution] = result.summary["cautions"]
    assert caution.startswith("fedper: There are 2 clients")


def test_r2_says_which_variance_and_client_r2_has_each_clients_own(tmp_path):
    random, meter = np.random.default_rng(0), np.repeat(range(3), 60)
    now = (10 * meter + random.normal(size=180)).round(3)
    source = write_csv(
        tmp_path / "load.csv", meter=meter, now=now, label=(now + random.normal(size=180)).round(3)
    )
    task = {"name": "regression", "metrics": ["r2", "client_r2"]}
    settings = LOCAL | {"data": {"source": source, "client": "meter"}, "task": task, "model": MLP["model"]}
    result = rayfl.run(settings, tmp_path / "run", quiet=True)
    assert "all the training labels" in next(table_notes(result))
    # The variance is about 2 within a meter, and about 69 in all.
    assert re.search("own mean already scores about 9[678]%", result.summary["cautions"][0])

    scaling, model = prepare(rayfl.Experiment(**settings)).job.network.task.scaling, result.model()
    parts = outputs_on_test_rows(rayfl.Experiment(**settings), lambda _: model)
    each = [r2_score(y, output.flatten() * scaling["std"] + scaling["mean"]) for output, y in parts]
    assert result.results["fedavg"]["test"]["client_r2"] == pytest.approx(np.mean(each), rel=1e-4)


class Flipped(rayfl.FedAvg):
    """It differs from FedAvg only in how a client predicts."""

    def deployed(self, client):
        return client.model.register_forward_hook(lambda _, inputs, output: -output)


def test_an_algorithm_that_only_changes_prediction_is_scored_with_that_change(run):
    plain, flipped = (run(small(MLP, algorithm=one)).results for one in ("fedavg", Flipped()))
    assert flipped["Flipped"]["test"]["loss"] > plain["fedavg"]["test"]["loss"] + 0.05

from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rayfl
from tests.report.support import plots_of, points, tables_of
from tests.support import MLP, SMALL, Simulation, simulate, small

FILE = Path(__file__).with_name("logging_methods.py")
LOGGING = SMALL | MLP | {"algorithm": f"{FILE}:Logging", "personalize": f"{FILE}:Noting", "rounds": 4}


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """It is resumed after round 2."""
    out = tmp_path_factory.mktemp("logged")
    rayfl.run(LOGGING, out, overrides={"rounds": 2}, quiet=True)
    return rayfl.run(LOGGING, out, quiet=True)


def test_a_clients_log_is_in_the_tables(logged):
    rounds, clients = logged.frame("rounds"), logged.frame("clients").query("split == 'test'")
    assert rounds["mark"].tolist() == pytest.approx((10 * rounds["round"] + rounds["mean index"]).tolist())
    assert rounds["client_round"][0] == 1
    trained, personalized = (clients[clients["method"] == label] for label in ("Logging", "Noting"))
    last = 10 * (4 - trained["staleness"]) + np.arange(7)
    np.testing.assert_array_equal(trained["log/mark"], last)
    assert personalized["log/own index"].tolist() == list(range(7))
    assert logged.summary["logged"]["Noting"] == {"own index": 3}


def test_logged_values_are_in_the_report_and_in_tensorboard(logged):
    plots = plots_of(logged)
    [axes] = [axes for axes in plots["logged_curves"].figure.axes if axes.get_title() == "accuracy"]
    assert points(axes, "Logging") == [(1, 2), (2, 4), (3, 6), (4, 8)]
    assert {"logged_mark", "logged_own_index"} <= plots.keys()
    assert tables_of(logged)["What the"][0]["accuracy"] == "8.00"
    events = EventAccumulator(str(logged.path / "tensorboard")).Reload()
    assert {"mark", "accuracy", "train_accuracy", "final/Noting/log/own index"} <= set(
        events.Tags()["scalars"]
    )


def test_logged_values_can_be_a_studys_columns(tmp_path):
    columns = ["log/accuracy", "log/own index", "log/acuracy"]
    study = rayfl.study({"experiment": LOGGING, "columns": columns, "seeds": [1]}, tmp_path, quiet=True)
    assert "| Noting | 8.00 | 3.00 | - | 1 |" in (tmp_path / "table.md").read_text()
    assert (
        "columns: no method has logged 'acuracy'. Did you mean 'log/accuracy'?" in study.summary["cautions"]
    )


@pytest.mark.parametrize("sample", [None, 2])
def test_final_states_can_be_read(tmp_path, logged, sample):
    result = rayfl.run(LOGGING, tmp_path, overrides={"eval.clients": sample}, quiet=True)
    visits = logged.frame("clients").groupby("client")["visits"].first()
    assert {client: int(result.state(client).get("visits", 0)) for client in visits.index} == visits.to_dict()
    assert result.state() == {"double": 8}
    with pytest.raises(rayfl.InputError, match="no client '7'"):
        result.state(7)


@pytest.mark.slow
def test_ray_logs_the_same(tmp_path, logged, shared_ray):
    on_ray = rayfl.run(
        LOGGING, tmp_path, overrides={"runtime.backend": "ray", "runtime.actors": 3}, quiet=True
    )
    assert (on_ray.clients, on_ray.summary["logged"]) == (logged.clients, logged.summary["logged"])


@pytest.mark.parametrize("engine", ["loop", "cohort", "compiled"])
@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "moon", "fedrod"])
def test_the_training_accuracy_is_that_of_a_model_which_hardly_moves(engine, algorithm):
    changes = {
        "engine": {"name": engine, "cohort_size": 3},
        "algorithm": algorithm,
        "clients_per_round": None,
    }
    simulation = Simulation.of(small(MLP, changes, {"train.lr": 1e-12, "train.epochs": 2}))
    job = simulation.job
    x, y = job.federation.samples(job.federation.train.numbers)
    with torch.no_grad():
        expected = (job.network.module.eval()(x).argmax(1) == y).double().mean().item()
    assert 0.1 < expected < 0.9
    assert simulation.play().log[0]["train_accuracy"] == pytest.approx(expected)


def test_of_equal_outputs_the_first_is_the_prediction(tmp_path):
    weights = {name: tensor * 0 for name, tensor in Simulation.of(small(MLP)).job.initial.items()}
    torch.save(weights, tmp_path / "zeros.pt")
    changes = {"init": tmp_path / "zeros.pt", "rounds": 1, "clients_per_round": None, "train.batch_size": 240}
    for engine in ("compiled", "cohort", "loop"):
        simulation = simulate(MLP, changes, engine=engine)
        federation = simulation.job.federation
        assert simulation.log[0]["train_accuracy"] == np.mean(federation.y[federation.train.numbers] == 0)


def test_a_regression_has_no_training_accuracy():
    x = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    changes = {"data": {"source": (x, x.sum(axis=1))}, "task": "regression", "rounds": 1}
    assert "train_accuracy" not in simulate(MLP, changes).log[0]

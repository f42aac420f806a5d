import numpy as np
import pytest

import rayfl
from tests.support import MLP, Simulation, small


@pytest.mark.parametrize("algorithm", ["fedavg", "fedpft", "centralized"])
def test_their_data_never_reaches_the_rounds(algorithm):
    plain, poisoned = (Simulation.of(small(algorithm=algorithm, new_clients=2)) for _ in range(2))
    data = poisoned.job.federation
    for client in np.flatnonzero(poisoned.job.is_new):
        data.x[data.train.of(client)] = np.nan
    assert poisoned.play(3).state.fingerprint() == plain.play(3).state.fingerprint()


def test_they_are_reported_apart_before_and_after_adapting(run):
    result = run(small(MLP, algorithm="fedper", new_clients=2, clients_per_round=2, personalize="adapt"))
    assert list(result.results) == ["fedper", "fedper.new", "adapt", "adapt.new"]
    rows = [row for row in result.clients.to_pylist() if (row["method"], row["split"]) == ("adapt", "test")]
    for label, is_new in (("adapt", False), ("adapt.new", True)):
        scores = [row["score"] for row in rows if row["new"] == is_new]
        assert result.results[label]["test"]["local"] == pytest.approx(np.mean(scores))
    assert [(row["visits"], row["staleness"]) for row in rows if row["new"]] == [(0, None)] * 2
    assert sum(row["staleness"] == 0 for row in rows) == 2
    assert result.results["adapt.new"]["test"]["loss"] < result.results["fedper.new"]["test"]["loss"]


def test_the_same_clients_are_new_for_every_seed():
    first, second = (Simulation.of(small(new_clients=2, seed=seed)).job.is_new for seed in (0, 1))
    assert first.tolist() == second.tolist()


@pytest.mark.parametrize(("count", "message"), [(7, "new_clients is 7"), (3, "only 4 clients")])
def test_too_many_are_refused(count, message):
    with pytest.raises(rayfl.InputError, match=message):
        Simulation.of(small(new_clients=count))

import numpy as np
import pytest

import rayfl
from tests.support import MLP, RANDOM, Simulation, assert_close, assert_same_bits, simulate, small

ROUGH = {
    "availability": [0.8, 0.5],
    "cycle": 3,
    "dropout": 0.3,
    "stragglers": 0.5,
    "straggler_work": [0.2, 0.6],
}
MANY = MLP | {"data.source.samples": 400, "data.partition": {"clients": 40}, "engine.cohort_size": 20}


def test_conditions_give_the_same_bits_on_actors_and_after_a_resume(run, two_actors):
    def experiment(rounds):
        return small(RANDOM, algorithm="scaffold", conditions=ROUGH, rounds=rounds)

    whole = run(experiment(5))
    resumed = run(experiment(5), out=run(experiment(2)).path, on=two_actors)
    assert (
        whole.fingerprint
        == resumed.fingerprint
        != run(small(RANDOM, algorithm="scaffold", rounds=5)).fingerprint
    )
    assert whole.rounds["available"].to_pylist() == [6, 4, 6, 4, 6]
    assert sum(whole.rounds["dropped"].to_pylist()) > 0 < sum(whole.rounds["stragglers"].to_pylist())


def test_the_engines_agree_on_stragglers():
    cohort, loop = (simulate({"engine.name": name}, conditions=ROUGH) for name in ("cohort", "loop"))
    assert_close(cohort.weights, loop.weights)


def test_a_client_that_drops_out_gets_the_model_and_sends_and_keeps_nothing():
    simulation = simulate(
        MANY, algorithm="fedper", conditions={"dropout": 0.5}, clients_per_round=40, rounds=1
    )
    [row] = simulation.log
    assert 10 < row["dropped"] == 40 - row["participants"] < 30
    assert row["bytes_up"] * 40 == row["bytes_down"] * row["participants"]
    assert list(simulation.state.clients) == np.flatnonzero(simulation.state.visits).tolist()
    assert len(simulation.state.clients) == row["participants"]


@pytest.mark.parametrize("name", ["fedavg", "fedadam", "scaffold", "fedpews", "centralized"])
def test_a_round_in_which_all_drop_out_changes_nothing(name):
    simulation = Simulation.of(
        small(algorithm=name, conditions={"dropout": 0.6}, clients_per_round=1, rounds=12)
    )
    for _ in range(8):
        before = simulation.state.fingerprint()
        row = simulation.play().log[-1]
        assert (
            (simulation.state.fingerprint() == before)
            == (row["participants"] == 0)
            == (row["train_loss"] is None)
        )
    assert {row["participants"] for row in simulation.log} == {0, 1}


def test_a_straggler_stops_after_its_share_of_the_steps():
    slow = simulate({"train.epochs": 4}, conditions={"stragglers": 1, "straggler_work": 0.25})
    assert_same_bits(slow.weights, simulate({"train.epochs": 1}).weights)


def test_clients_take_turns_online_and_each_has_one_in_a_cycle():
    conditions = {"availability": 0.25, "cycle": 8}
    simulation, online = Simulation.of(small(MANY, conditions=conditions, clients_per_round=40)), []
    for round in range(1, 10):
        online.append(set(np.flatnonzero(simulation.play().state.last_visit == round)))
    assert [len(clients) for clients in online] == [10] * 9
    assert len(online[0] & online[1]) == 5
    assert online[8] == online[0] != set(range(10))
    assert set().union(*online) == set(range(40))


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"cycle": 5}, "cycle does nothing"),
        ({"straggler_work": 0.1}, "does nothing without stragglers"),
        ({"dropout": 1}, "conditions.dropout: should be less than 1"),
        ({"availability": []}, "conditions.availability"),
    ],
)
def test_senseless_conditions_are_refused(conditions, message):
    with pytest.raises(rayfl.InputError, match=message):
        small(conditions=conditions)

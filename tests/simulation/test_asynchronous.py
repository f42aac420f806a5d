import numpy as np
import pytest
import torch

import rayfl
from rayfl.core.errors import InputError
from rayfl.simulation.asynchronous import FedBuff
from tests.simulation.support import EVERYONE, UNIFORM, begun, column, next_shift, shifting, write_speeds
from tests.support import assert_close, simulate, small

THREE = {"data.partition.clients": 3, "clients_per_round": None}
LAGS = [(0, 0), (1, 0), (0, 1), (0, 3)]
CLIENTS = [(0, 0), (1, 0), (0, 1), (0, 2)]


@pytest.fixture
def three(tmp_path):
    """Three clients that take 1, 2 and 5 s."""
    seconds = np.array([1, 2, 5]) / begun(THREE).job.federation.train.sizes()
    return THREE | {"clock": {"table": write_speeds(tmp_path / "speeds.csv", seconds)}}


def test_the_schedule_and_the_steps_of_three_clients(three):
    shifts = (1, 10, 100)
    simulation = begun(three, shifting(shifts), asynchronous={"buffer": 2})
    expected = [
        sum(shifts[client] / (1 + lag) ** 0.5 for client, lag in zip(*step, strict=True)) / 2
        for step in zip(CLIENTS, LAGS, strict=True)
    ]
    assert [next_shift(simulation) for _ in range(4)] == pytest.approx(expected, rel=1e-5)
    assert column(simulation, "simulated_seconds") == [2, 3, 4, 5]
    assert column(simulation, "lag") == [np.mean(lags) for lags in LAGS]
    model_bytes = simulation.state.broadcast.nbytes
    assert [size / model_bytes for size in column(simulation, "bytes_down")] == [4, 2, 1, 2]
    visits = [simulation.client_state(client)["visits"] for client in range(3)]
    assert visits == simulation.state.visits.tolist() == [5, 2, 1]


class Noting(rayfl.FedAvg):
    def train(self, client):
        visit = len(client.state.setdefault("starts", {}))
        client.state["starts"][str(visit)] = client.weights["head.bias"]
        client.state.setdefault("draws", {})[str(visit)] = torch.rand(1, generator=client.generator("note"))
        client.fit()


def test_a_client_trains_from_the_model_that_it_was_sent_and_each_visit_draws_anew(three):
    simulation = begun(three, algorithm=Noting(), asynchronous={"buffer": 2})
    versions = [simulation.weights["head.bias"], *(simulation.play().weights["head.bias"] for _ in range(4))]
    for client, sent in enumerate([(0, 0, 1, 2, 3), (0, 1), (0,)]):
        starts = list(simulation.client_state(client)["starts"].values())
        assert_close(starts, [versions[version] for version in sent], 0)
    assert len(torch.cat(list(simulation.client_state(0)["draws"].values())).unique()) == 5


def test_fedasync_mixes_each_clients_model_into_the_newest(three):
    shifts, models = (1, 10, 100), [0.0]
    simulation = begun(three, shifting(shifts), asynchronous={"name": "fedasync", "exponent": 1})
    for client, version in [(0, 0), (0, 1), (1, 0), (0, 3), (0, 4), (1, 3), (0, 6), (2, 0)]:
        share = 0.6 / (len(models) - version)
        models.append((1 - share) * models[-1] + share * (models[version] + shifts[client]))
        assert next_shift(simulation) == pytest.approx(models[-1] - models[-2], abs=1e-4)


def test_fedasync_mixes_statistics_too():
    one = {"data.partition.clients": 1, "clients_per_round": None, "rounds": 1}
    mixed, plain = simulate(one, asynchronous="fedasync"), simulate(one)
    for name, tensor in plain.weights.items():
        expected = plain.job.initial[name].lerp(tensor, 0.6) if tensor.is_floating_point() else tensor
        assert_close(mixed.weights[name], expected)


def test_the_hinge():
    assert [FedBuff(discount="hinge").factor(lag) for lag in (0, 4, 5, 7)] == [1, 1, 1 / 11, 1 / 31]


@pytest.mark.parametrize("algorithm", ["fedavg", "fedper", "fedavgm", "scaffold", "ccvr"])
def test_with_equal_durations_and_everyone_in_the_buffer_it_is_unweighted_fedavg(algorithm):
    equal = {"clock": {"sample_seconds": 0, "spread": 0}, "asynchronous": {"buffer": 7}}
    ours, plain = (simulate(EVERYONE, {"algorithm": algorithm}, own) for own in (equal, UNIFORM))
    assert_close(ours.weights, plain.weights)
    assert column(ours, "lag") == [0, 0, 0]


def test_a_fixed_number_of_clients_are_busy_and_only_their_models_are_held():
    simulation = begun(shifting(), asynchronous={"concurrency": 3, "buffer": 1}, clients_per_round=None)
    for _ in range(60):
        schedule = simulation.play().state.schedule
        _, clients, versions = schedule["flights"].T.tolist()
        assert len(set(clients)) == len(clients) == 2  # the third has just arrived
        assert {key.partition("/")[0] for key in schedule} == {"now", "flights", *map(str, versions)}
    assert simulation.state.visits.min() > 0


def test_a_resume_takes_up_the_updates_in_flight(run):
    changes = {"asynchronous": {"buffer": 2}, "algorithm": "scaffold"}
    fresh, first = run(small(changes, rounds=8)), run(small(changes, rounds=3))
    resumed = run(small(changes, rounds=8), out=first.path)
    assert fresh.rounds["lag"][3].as_py() > 0
    assert resumed.fingerprint == fresh.fingerprint
    for name in ("simulated_seconds", "lag", "bytes_down"):
        assert resumed.rounds[name] == fresh.rounds[name]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"asynchronous.concurrency": 8}, "only 7 clients"),
        ({"clock.deadline": 5}, "waits for no one"),
        ({"sampler": "poisson"}, "drawn uniformly"),
        ({"conditions.dropout": 0.1}, "describe synchronous rounds"),
        ({"aggregation": "median"}, "Use clipped_mean"),
        ({"attack": "ipm"}, "Use another attack"),
        ({"algorithm": "fedpac"}, "may arrive twice"),
        ({"asynchronous": {"name": "fedasync", "buffer": 3}}, "an option of fedbuff"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        begun({"asynchronous": "fedbuff"}, changes)

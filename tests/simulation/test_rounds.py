"""What a round carries between clients and the server, and what it must not."""

import numpy as np
import pytest
import torch
from torch import nn

import rayfl
from rayfl.simulation.participation import sample_participants
from tests.support import MLP, RANDOM, Simulation, assert_close, assert_same_bits, simulate, small

engines = pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])


def natural(tmp_path, sizes, x):
    """Overrides for clients with `sizes` training rows and one test row each, filled with `x[client]`."""
    client = np.repeat(np.arange(len(sizes)), np.add(sizes, 1))
    split = np.where(np.diff(client, append=-1) != 0, "test", "train")
    rows = np.array(x, "f")[client, None] + np.zeros(2, "f")
    np.savez(tmp_path / "data.npz", x=rows, y=np.arange(len(client)) % 2, client=client, split=split)
    data = {"source": str(tmp_path / "data.npz"), "client": "client", "split": "split"}
    return {"data": data, "clients_per_round": None}


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc = nn.BatchNorm1d(2, momentum=1.0), nn.Linear(2, 2)
        self.register_buffer("allowed", torch.tensor([True, False]))
        self.register_buffer("bias", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        return self.fc(torch.where(self.allowed, self.norm(x), self.bias.exp()))


@pytest.mark.parametrize("engine", ["cohort", "loop"])
def test_buffers_are_averaged_by_samples_and_keep_their_type(engine, tmp_path):
    changes = {"model": f"{__name__}:Masked", "engine.name": engine, "train.batch_size": 10}
    weights = simulate(natural(tmp_path, [10, 30], [0, 4]), changes, rounds=2).weights
    assert weights["norm.running_mean"].tolist() == pytest.approx([3, 3])
    assert weights["norm.num_batches_tracked"].dtype == torch.int64
    assert weights["norm.num_batches_tracked"] == 4  # 2.5 steps a round, rounded to even
    assert_same_bits(weights["allowed"], torch.tensor([True, False]))


@engines
def test_clients_of_one_sample_or_none_take_part_in_a_whole_run(engine, tmp_path, run):
    changes = {"model": {"name": "mlp", "hidden": [4], "norm": "batch"}, "engine.name": engine}
    result = run(small(natural(tmp_path, [1, 0, 3, 9], range(4)), changes, personalize="lp_ft"))
    rows = [row for row in result.clients.to_pylist() if row["method"] == "lp_ft"]
    assert [(row["train_samples"], row["visits"]) for row in rows] == [(1, 3), (0, 0), (3, 3), (9, 3)]
    assert [row["loss"] is not None and np.isfinite(row["loss"]) for row in rows] == [True, False, True, True]
    assert any("no train data" in notice for notice in result.summary["notices"])


@engines
def test_with_adam_a_clients_update_is_the_same_alone_and_after_others(engine):
    changes = RANDOM | {"train.optimizer": "adam", "train.lr": 0.01, "algorithm": "local", "rounds": 1}
    changes |= {"engine": {"name": engine, "cohort_size": 1}}
    everyone = simulate(changes, clients_per_round=7).state.clients
    [(client, alone)] = simulate(changes, clients_per_round=1).state.clients.items()
    assert_same_bits(alone, everyone[client])


class Talkative(rayfl.FedAvg):
    def start(self, server):
        server.broadcast["total"] = 0

    def train(self, client):
        note = torch.tensor([client.index, client.round])
        client.state["heard"] = client.received["total"]
        client.state["answered"] = client.state.get("answer", -1)
        client.send_sum("count", {"samples": torch.tensor(client.samples)})
        client.send_each("notes", {"note": note})
        note += 100  # too late to reach the server

    def update(self, server):
        server.broadcast["total"] += server.received["count"]["samples"]
        server.state["notes"] = torch.stack([sent["note"] for sent in server.collected["notes"].values()])
        server.replies = {
            client: {"answer": 10 * server.round + client} for client in server.collected["notes"]
        }


def test_sums_lists_broadcasts_and_replies_arrive():
    simulation = simulate(MLP, algorithm=Talkative(), rounds=2)
    first, second = (sample_participants(np.arange(7), 5, 0, round) for round in (1, 2))
    assert simulation.state.server["notes"].tolist() == [[client, 2] for client in second]
    for client in second:
        assert simulation.client_state(client) == {
            "heard": simulation.job.federation.train.sizes(first).sum(),
            "answered": 10 + client if client in first else -1,
            "answer": 20 + client,
        }
    assert set(simulation.state.clients) == {*first, *second}


@engines
@pytest.mark.parametrize("target", ["weights", "received"])
def test_changing_what_all_clients_start_from_is_an_error(engine, target):
    class Vandal(Talkative):
        def train(self, client):
            next(iter(getattr(client, target).values())).add_(1)

    with pytest.raises(rayfl.RunError, match="in place, but other clients start from the same tensor"):
        simulate(MLP, algorithm=Vandal(), engine=engine)


class Faulty(rayfl.FedAvg):
    """Client 3 goes wrong in round 2, in one of several ways; with `absent` it sends nothing."""

    private = ("head",)
    fault: str

    def train(self, client):
        fault = self.fault if (client.index, client.round) == (3, 2) else None
        if fault == "weights":
            client.load({"body.0.weight": client.weights["body.0.weight"] * torch.nan})
        start = client.weights
        client.fit()
        client.state["visits"] = client.state.get("visits", 0) + (torch.inf if fault == "state" else 1.0)
        client.send_sum("extra", {"value": torch.tensor(torch.nan if fault == "upload" else 0)})
        if fault == "absent":
            client.load(start)
            client.state["visits"] -= 1
            client.send_mean("weights", client.shared, 0)


FAULTS = {
    "weights": "tensor body.0.weight",
    "upload": "tensor value of the upload 'extra'",
    "state": "visits",
}


@engines
@pytest.mark.parametrize(("fault", "tensor"), FAULTS.items())
def test_a_nan_client_is_named_and_its_round_commits_nothing(engine, fault, tensor):
    simulation = simulate(
        {"engine.name": engine}, algorithm=Faulty(fault=fault), clients_per_round=7, rounds=1
    )
    fingerprint = simulation.state.fingerprint()
    with pytest.raises(
        rayfl.DivergenceError, match=f"client 3 diverged in round 2: .*{tensor} is not finite"
    ):
        simulation.play()
    assert (simulation.state.round, simulation.state.fingerprint()) == (1, fingerprint)


@engines
@pytest.mark.parametrize("fault", FAULTS)
def test_an_excluded_client_spoils_neither_its_cohort_nor_its_own_state(engine, fault):
    changes = RANDOM | {"engine": {"name": engine, "cohort_size": 4}, "clients_per_round": 7}
    excluded = simulate(changes, algorithm=Faulty(fault=fault), on_divergence="exclude")
    absent = simulate(changes, algorithm=Faulty(fault="absent")).state
    assert_close(excluded.state.server_tensors(), absent.server_tensors())
    assert_close(excluded.state.clients, absent.clients)
    assert [row["excluded"] for row in excluded.log] == [0, 1, 0]
    assert excluded.state.visits.tolist() == [3, 3, 3, 2, 3, 3, 3]


def test_a_round_in_which_everyone_diverges_stops_even_if_clients_may_be_excluded():
    with pytest.raises(rayfl.DivergenceError, match=r"every participant diverged.*Lower train.lr"):
        simulate(MLP, {"train.lr": 1e30}, on_divergence="exclude")


def test_a_server_update_that_diverges_commits_nothing():
    class Unstable(rayfl.FedAvg):
        def update(self, server):
            server.weights["head.bias"] /= 0

    simulation = Simulation.of(small(MLP, algorithm=Unstable()))
    with pytest.raises(rayfl.DivergenceError, match=r"server's update diverged in round 1: tensor head.bias"):
        simulation.play()
    assert_same_bits(simulation.weights, simulation.job.initial)

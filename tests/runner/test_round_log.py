import math

import pytest
import torch

import rayfl
from rayfl.storage.folder import RunFolder
from tests.support import MLP, simulate, small


class Logs(rayfl.FedAvg):
    def update(self, server):
        super().update(server)
        server.log |= {"train_loss": 7, "elapsed": 8, "val/local": 9, "mine/norm": 10}


def test_every_key_of_the_servers_log_gets_a_column(run):
    result, plain = (run(small(MLP, algorithm=one)) for one in (Logs(), "fedavg"))
    last = result.rounds.to_pylist()[-1]
    assert [last[f"server_{key}"] for key in ("train_loss", "elapsed", "val/local")] == [7, 8, 9]
    assert last["mine/norm"] == 10
    assert result.rounds["val/local"] == plain.rounds["val/local"]
    assert "server.log['train_loss'] is written as server_train_loss" in " ".join(result.summary["notices"])


def test_a_logged_key_with_a_slash_is_not_taken_for_an_evaluation(run, tmp_path):
    run(small(MLP, {"eval.every": 0}, algorithm=Logs()), tmp_path / "run")

    checkpoints = RunFolder(tmp_path / "run").checkpoints
    state, log = checkpoints.restore(pytest.fail)
    expected = log[-1]["test/local"]
    log[-1] = {key: value for key, value in log[-1].items() if not key.startswith(("val/", "test/"))}
    checkpoints.save(state, log)  # as if it was stopped between the round and its evaluation
    resumed = run(small(MLP, {"eval.every": 0}, algorithm=Logs()), tmp_path / "run")
    assert resumed.rounds["test/local"][-1].as_py() == expected


class OneDiverges(rayfl.FedAvg):
    def train(self, client):
        client.fit()
        if client.index == 3:
            client.state["bad"] = math.nan


def test_a_client_that_is_left_out_is_named_also_after_a_resume(run, tmp_path):
    for rounds in (2, 3):
        experiment = small(
            MLP, algorithm=OneDiverges(), on_divergence="exclude", clients_per_round=7, rounds=rounds
        )
        result = run(experiment, tmp_path / "run")
    assert "how often: 3 (3)." in result.summary["cautions"][0]
    assert result.rounds["excluded_clients"].to_pylist() == [["3"]] * 3


def test_rounds_to_the_target_are_a_fresh_runs_or_unknown(run, tmp_path):
    def training(out, every, target=None):
        result = run(small(MLP, {"eval": {"every": every, "target": target}}, rounds=4), tmp_path / out)
        return result.summary["training"].get("rounds_to_test_target"), result.summary["cautions"]

    assert training("dense", 1, 0.01) == (1, [])
    assert training("dense", 2, 0.01) == training("fresh", 2, 0.01) == (2, [])
    training("sparse", 0)
    rounds, [caution] = training("sparse", 1, 0.01)
    assert rounds is None
    assert "round 1 was played under another eval.every" in caution


class Counts(rayfl.FedAvg):
    def start(self, server):
        server.state["total"] = 100000000.5

    def train(self, client):
        client.state["total"] = client.state.get("total", 100000000.0) + 0.5
        factor = torch.as_tensor(client.state["total"]).clamp(max=1)
        client.fit(loss=lambda step: factor * step.task_loss(step.forward(step.x * factor).logits))
        client.send_mean("report", {"total": 100000000.5})

    def update(self, server):
        super().update(server)
        server.state["total"] = server.state["total"].item() + server.received["report"]["total"]


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
def test_numbers_keep_their_precision(engine):
    simulation = simulate(MLP, {"engine.name": engine}, algorithm=Counts(), clients_per_round=7)
    assert simulation.client_state(0)["total"].item() == 100000001.5
    assert simulation.state.server["total"].item() == 4 * 100000000.5


class Sparse(rayfl.FedAvg):
    def train(self, client):
        client.fit()
        client.send_no_weights()
        client.send_each("top", {"values": client.weights["head.bias"][:2]})

    def update(self, server):
        assert all(server.received["weights"][name].equal(tensor) for name, tensor in server.weights.items())


def test_a_method_that_sends_no_weights_is_not_charged_for_them():
    assert [row["bytes_up"] for row in simulate(MLP, algorithm=Sparse()).log] == [5 * 2 * 4] * 3


class ClosingBase(rayfl.FedAvg):
    def prepare(self, model):
        self._classes = model.classes

    def conclude(self, client):
        client.send_sum("clients", {"count": 1})

    def conclude_server(self, server):
        count = server.received["clients"]["count"]
        server.weights["head.bias"] = torch.full((self._classes,), float(count))


class ClosingServer(rayfl.FedAvg):
    def conclude_server(self, server):
        server.weights["head.bias"] = torch.full((4,), 7.0)


@pytest.mark.parametrize("algorithm", [{"name": "fedpews", "base": ClosingBase()}, ClosingServer()])
def test_a_closing_phase_is_never_skipped(run, algorithm):
    assert run(small(MLP, algorithm=algorithm)).model().head.bias.tolist() == [7] * 4

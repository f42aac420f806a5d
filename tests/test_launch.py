"""Whole runs in this process: what they measure, and what they leave behind."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import rayfl
from rayfl.cli import app
from rayfl.core.randomness import global_states
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import using_threads
from tests.support import MLP, RANDOM, SMALL, small

FT = {"name": "ft", "epochs": 2, "lr": 0.05}


def scores(result, method):
    return [row for row in result.clients.to_pylist() if (row["method"], row["split"]) == (method, "test")]


@pytest.mark.parametrize("split", ["file", "column"])
def test_scrambled_test_labels_change_no_weight(split, run, tmp_path):
    draws = np.random.default_rng(0)
    y = np.arange(400) % 4
    x = draws.standard_normal((400, 4), "f") + 3 * np.eye(4, dtype="f")[y]

    def run_with(test_labels, folder):
        folder.mkdir()
        if split == "file":
            np.savez(folder / "train.npz", x=x[:300], y=y[:300])
            np.savez(folder / "test.npz", x=x[300:], y=test_labels)
            data = {"data.source": str(folder)}
        else:
            marks = ["train"] * 250 + ["val"] * 50 + ["test"] * 100
            np.savez(folder / "all.npz", x=x, y=np.append(y[:300], test_labels), part=marks)
            data = {"data.source": str(folder / "all.npz"), "data.split": "part"}
        return run(small(MLP, data, {"eval.every": 1}, algorithm="scaffold", personalize=FT))

    true, scrambled = (
        run_with(y[300:], tmp_path / "true"),
        run_with(draws.integers(4, size=100), tmp_path / "s"),
    )
    assert (true.fingerprint, true.summary["fingerprints"]) == (
        scrambled.fingerprint,
        scrambled.summary["fingerprints"],
    )
    assert true.rounds["val/local"] == scrambled.rounds["val/local"]
    assert true.results["ft"]["val"] == scrambled.results["ft"]["val"]
    assert true.results["ft"]["test"]["local"] > scrambled.results["ft"]["test"]["local"] + 0.3


def test_every_client_is_scored_by_the_saved_global_model_and_apart_by_its_personal_one(run):
    experiment = small(RANDOM, clients_per_round=1, rounds=2, personalize=FT)
    result, job = run(experiment), prepare(experiment).job
    module = job.network.module.eval()
    module.load_state_dict(load_file(result.path / "model.safetensors"))

    rows = scores(result, "fedavg")
    assert (len(rows), sum(row["visits"] for row in rows)) == (7, 2)
    for client, row in enumerate(rows):
        x, y = job.federation.samples(job.federation.splits["test"].of(client))
        assert row["score"] == pytest.approx((module(x).argmax(1) == y).double().mean().item())
        assert row["loss"] == pytest.approx(torch.nn.functional.cross_entropy(module(x), y).item())
    assert result.results["fedavg"]["test"]["local"] == pytest.approx(np.mean([row["score"] for row in rows]))
    assert all(own["loss"] != row["loss"] for own, row in zip(scores(result, "ft"), rows, strict=True))


def test_personalizers_start_from_the_federated_result_whatever_ran_before(run):
    alone, second = run(small(RANDOM, personalize=FT)), run(small(RANDOM, personalize=["lp_ft", FT]))
    assert alone.summary["fingerprints"]["ft"] == second.summary["fingerprints"]["ft"]
    assert alone.fingerprint == second.fingerprint


def test_a_run_neither_reads_nor_changes_the_callers_generator_or_grad_mode(run):
    first = run(small(RANDOM, personalize=FT))
    torch.rand(1)
    state = torch.get_rng_state()
    with torch.no_grad(), using_threads(3):
        second = run(small(RANDOM, {"eval.every": 1}, personalize=FT))
        assert (torch.is_grad_enabled(), torch.get_num_threads()) == (False, 3)
    assert (second.fingerprint, second.results) == (first.fingerprint, first.results)
    assert torch.equal(state, torch.get_rng_state())


class Careless(rayfl.FedAvg):
    """Draws from every global generator."""

    def noise(self):
        return random.random() + np.random.rand() + torch.rand(())  # noqa: NPY002

    def train(self, client):
        client.fit()
        client.state["noise"] = self.noise()

    def update(self, server):
        super().update(server)
        server.state["noise"] = self.noise()


def test_code_that_uses_the_global_generators_is_repeatable_too(run):
    state = global_states()
    whole = run(small(algorithm=Careless()))
    assert global_states() == state
    begun = run(small(algorithm=Careless(), rounds=2))
    assert run(small(algorithm=Careless()), out=begun.path).fingerprint == whole.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        *({"seed": 1}, {"data.seed": 1}, {"clients_per_round": 4}, {"model.dropout": 0.1}),
        *({"data.augment": "flip"}, {"train.epochs": 2}, {"train.batch_size": 9}, {"train.lr": 0.06}),
        *({"train.optimizer": "adam"}, {"train.momentum": 0.5}, {"train.weight_decay": 0.1}),
        *({"train.max_grad_norm": 0.1}, {"train.flooding": 2}, {"train.schedule": "cosine"}),
    ],
    ids=lambda change: next(iter(change)),
)
def test_no_setting_does_nothing(change, run):
    losses = [run(small(changes, rounds=2)).rounds["train_loss"][-1].as_py() for changes in ({}, change)]
    assert losses[0] != pytest.approx(losses[1], rel=1e-4)


def test_a_personalizer_that_diverges_is_named_or_leaves_its_clients_their_starting_model(run, tmp_path):
    wild = FT | {"lr": 1e30}
    with pytest.raises(rayfl.DivergenceError, match=r"client \d diverged under ft: tensor"):
        run(small(MLP, personalize=wild), out=tmp_path / "out")
    stopped = rayfl.load(tmp_path / "out")
    assert (stopped.status, list(stopped.results)) == ("diverged", ["fedavg"])
    assert run(small(MLP, personalize=FT), out=tmp_path / "out").status == "finished"

    result = run(small(MLP, personalize=wild, on_divergence="exclude"))
    assert result.results["ft"]["test"] == pytest.approx(result.results["fedavg"]["test"])
    assert any("7 clients diverged under ft" in notice for notice in result.summary["notices"])


@pytest.mark.slow
def test_without_a_report_an_outdated_one_goes_and_the_command_makes_it_later(tmp_path, capsys):
    def run(**overrides):
        return rayfl.run(SMALL | MLP, tmp_path, overrides=overrides)

    run(report=True, rounds=1)
    assert (tmp_path / "report.html").exists()
    (tmp_path / "figures/mine.pdf").write_text("the user's")
    run(report=False, rounds=2)
    assert [path.name for path in tmp_path.rglob("*") if path.suffix in (".html", ".pdf")] == ["mine.pdf"]
    assert f"rayfl report {tmp_path}" in capsys.readouterr().out

    assert CliRunner().invoke(app, ["report", str(tmp_path)]).exit_code == 0
    assert "2 of 2 rounds" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("content", "cautions"), [("", 1), ("# rounds: 5\n", 1), ("seed: 1\n", 0)])
def test_an_experiment_file_without_settings_gets_a_caution(tmp_path, content, cautions):
    (tmp_path / "new.yaml").write_text(content)
    overrides = {"rounds": 1, "runtime.backend": "local", "report": False}
    result = rayfl.run(tmp_path / "new.yaml", tmp_path / "run", overrides=overrides, quiet=True)
    assert str(result.summary["cautions"]).count("new.yaml holds no settings") == cautions

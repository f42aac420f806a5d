import pytest
import torch
from torch import nn

import rayfl
from rayfl.algorithms import ALGORITHMS
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.personalize import PERSONALIZERS
from rayfl.runner import rehearsal
from rayfl.runner.preparation import prepare
from rayfl.runner.rehearsal import rehearse
from tests.support import MIXTURES, MLP, ON_ADAPTERS, small


class Misspelt(rayfl.Personalizer):
    def personalize(self, client):
        client.fitt()


class BadEnding(rayfl.FedAvg):
    def conclude(self, client):
        raise KeyError("after the rounds")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"personalize": Misspelt()}, "(?s)^Misspelt failed.*client.fitt"),
        ({"algorithm": BadEnding()}, "after the"),
    ],
)
def test_a_slip_in_a_late_stage_is_shown_before_any_training(tmp_path, changes, message):
    with pytest.raises(rayfl.RunError, match=message):
        rayfl.run(small(MLP, changes), tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_is_rehearsed_only_for_what_is_new(tmp_path, monkeypatch):
    rayfl.run(small(MLP, rounds=1), tmp_path, quiet=True)
    with pytest.raises(rayfl.RunError, match="Misspelt failed in a rehearsal"):
        rayfl.run(small(MLP, rounds=2, personalize=Misspelt()), tmp_path, quiet=True)
    assert rayfl.load(tmp_path).summary["rounds"] == 1
    monkeypatch.setattr("rayfl.launch.rehearse", pytest.fail)
    assert rayfl.run(small(MLP, rounds=2), tmp_path, quiet=True).summary["rounds"] == 2


class TakesNoBatchOfThree(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(36, 8), nn.Linear(8, 4)

    def forward(self, x):
        if self.training and len(x) == 3:
            raise RuntimeError("three samples")
        return self.head(self.hidden(x.flatten(1)).relu())


def test_a_combination_that_cannot_run_is_refused(tmp_path):
    tuning = {"name": "ft", "batch_size": 3}
    experiment = small(model=f"{__file__}:TakesNoBatchOfThree", personalize=tuning, engine="loop")
    with pytest.raises(
        rayfl.InputError, match=r"ft cannot run .* at .*test_rehearsal.py, line \d+: three samples"
    ):
        rayfl.run(experiment, tmp_path / "run", quiet=True)


class NeedsFiveClients(rayfl.FedAvg):
    def update(self, server):
        super().update(server)
        server.log["fifth"] = server.participants[4]


class NeedsRoundThree(rayfl.FedAvg):
    def update(self, server):
        super().update(server)
        if server.round == 3:
            server.broadcast["scale"] = 1.0

    def localize(self, client):
        assert client.received["scale"] == 1


class NeedsTwoSteps(rayfl.Personalizer):
    def personalize(self, client):
        client.fit(epochs=2)
        assert client.steps > 1


@pytest.mark.parametrize(
    "changes",
    [{"algorithm": NeedsFiveClients()}, {"algorithm": NeedsRoundThree()}, {"personalize": NeedsTwoSteps()}],
)
def test_a_method_that_fails_only_for_the_rehearsals_sake_runs(tmp_path, changes):
    result = rayfl.run(small(MLP, changes), tmp_path / "run", quiet=True)
    assert (result.status, result.summary["cautions"]) == ("finished", [])


def test_a_failure_that_cannot_be_confirmed_in_time_is_a_caution(monkeypatch):
    monkeypatch.setattr(rehearsal, "_FAITHFUL_SECONDS", -1)
    caution = rehearse(prepare(small(MLP, algorithm=NeedsRoundThree()))).notices[-1]
    assert caution.startswith("NeedsRoundThree may fail after the rounds")


SAMPLES = {}


class Caches(rayfl.FedAvg):
    def train(self, client):
        samples = SAMPLES.setdefault(client.index, client.samples)
        client.fit(lr=1 / samples + 0.01 * torch.rand(()).item())


def test_it_leaves_no_trace(run, tmp_path):
    experiment = small({"model.dropout": 0.2}, algorithm=Caches(), personalize={"name": "ft", "epochs": 1})
    rehearsed = rayfl.run(experiment, tmp_path / "run", quiet=True)
    SAMPLES.clear()
    plain = run(experiment)
    assert (rehearsed.fingerprint, rehearsed.results) == (plain.fingerprint, plain.results)


@pytest.mark.slow
def test_no_built_in_method_fails_it():
    diagnostics = [name for name in DIAGNOSTICS.entries if name not in ("mixing", "attention")]
    for name in ALGORITHMS.entries.keys() - set(ON_ADAPTERS):
        rehearse(
            prepare(
                small({"model.channels": [8]}, algorithm=name, personalize=[] if name in MIXTURES else "ft")
            )
        )
    for name in PERSONALIZERS.entries.keys() - {"mix", "etf_ft"}:
        rehearse(prepare(small({"eval.diagnostics": diagnostics}, personalize=name)))

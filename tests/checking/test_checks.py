import pytest
import torch
from torch import nn

import rayfl
from rayfl.checking.checks import Checks
from rayfl.checking.command import check, verdicts
from rayfl.checking.dry_run import SmallExperiment
from rayfl.checking.on_gpu import on_gpu
from tests.support import MLP, small

METHODS = """
import numpy as np
import torch
import rayfl

class Sound(rayfl.FedAvg):
    mu: float = 0.1

    def train(self, client):
        anchor = self.anchor(client)
        client.fit(correction=lambda name, weight: self.mu * (weight - anchor[name]), lr=0.05 + self.jitter())

    def anchor(self, client):
        return client.weights

    def jitter(self):
        return 0

class Forgetful(Sound):
    _previous: dict = {}

    def anchor(self, client):
        anchor = self._previous.get(client.index, client.weights)
        self._previous[client.index] = client.weights
        return anchor

class Aliased(Sound):
    def anchor(self, client):
        return client.model.state_dict()

class TorchNoise(Sound):
    def jitter(self):
        return 0.01 * torch.rand(()).item()

class NumpyNoise(Sound):
    def jitter(self):
        return 0.01 * np.random.rand()

SHARED = np.random.default_rng(0)

class SharedNoise(Sound):
    def jitter(self):
        return 0.01 * SHARED.random()

ON_IMPORT = torch.rand(()).item()

class ImportNoise(Sound):
    def jitter(self):
        return 0.01 * ON_IMPORT

class Fragile(rayfl.FedAvg):
    def train(self, client):
        client.fit()
        client.state["spread"] = client.outputs()[0].features.std(0)

    def update(self, server):
        server.weights |= {name: server.received["weights"][name] for name in server.parameters}

class Assigning(rayfl.FedAvg):
    def train(self, client):
        self.last = client.index

class Counting(rayfl.Personalizer):
    unused: bool = True
    _calls: int = 0

    def personalize(self, client):
        self._calls += 1
        client.fit(epochs=1)
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (file := tmp_path_factory.mktemp("checked") / "methods.py").write_text(METHODS)
    return file


def found(status, *changes, reduces_to=None, when=None):
    results = verdicts(SmallExperiment(small(MLP, *changes)), reduces_to, when or {})
    return {verdict.check: verdict.reason for verdict in results if verdict.status == status}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("name", "failures", "reason"),
    [
        ("TorchNoise", set(), None),
        ("Forgetful", {"State on self", "Actor count", "Resume"}, "changes self._previous"),
        ("Aliased", {"Every option matters"}, "algorithm.mu changed nothing in 3 rounds"),
        ("NumpyNoise", {"Client order"}, "global generators"),
        ("SharedNoise", {"Client order", "Actor count", "Resume"}, "global generators"),
        ("ImportNoise", {"A second run", "Client order", "Actor count", "Resume"}, "used on import"),
        ("Fragile", {"Tiny clients", "BatchNorm"}, "state/spread is not finite"),
    ],
)
def test_planted_faults_are_caught_and_nothing_else(name, failures, reason, own):
    failed = found("FAILED", {"algorithm": f"{own}:{name}", "engine": "loop"})
    assert failed.keys() == failures
    assert not failed or reason in next(iter(failed.values()))


def test_an_anchor_that_works_only_in_cohorts_is_caught(own):
    assert "The engines" in found("FAILED", {"algorithm": {"name": f"{own}:Aliased", "mu": 2}})


def test_a_personalizer_is_checked_too(own):
    failed = found(
        "FAILED", {"personalize": f"{own}:Counting"}, reduces_to="ft", when={"personalize.epochs": 1}
    )
    assert failed.keys() == {"State on self", "Every option matters"}
    assert failed["Every option matters"].startswith("personalize.0.unused changed nothing")


@pytest.mark.slow
def test_a_sound_method_passes_on_ray_and_reduces_only_when_it_should(own, shared_ray):
    sound = {"algorithm": f"{own}:Sound"}
    passed = found("passed", sound, {"runtime.backend": "ray"}, reduces_to="fedavg", when={"algorithm.mu": 0})
    assert len(passed) == 13
    assert list(found("FAILED", sound, reduces_to="fedavg")) == ["Reduces to fedavg"]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["scaffold", "fedpews", "fedpft", "centralized"])
def test_built_in_methods_pass(algorithm):
    assert found("FAILED", {"algorithm": algorithm, "personalize": {"name": "lss_ft", "epochs": 1}}) == {}


def test_the_command_fails_with_the_cause(own, capsys):
    with pytest.raises(rayfl.RunError, match=r"these checks failed: Client order$"):
        check(small(MLP, algorithm=f"{own}:NumpyNoise", engine="loop"), {}, None, {})
    assert "passed    Resume\n" in capsys.readouterr().out
    with pytest.raises(rayfl.RunError, match=r"self\.last cannot be set.*client\.state"):
        check(small(MLP, algorithm=f"{own}:Assigning"), {}, None, {})


class Wrapping(rayfl.FedAvg):
    def prepare(self, model):
        model.before_head(nn.Identity())


class OnlyLogging(rayfl.FedAvg):
    def update(self, server):
        server.log["participants_again"] = len(server.participants)


def test_a_layer_before_the_head_does_not_hide_a_reduction():
    checks = Checks(SmallExperiment(small(MLP, algorithm=f"{__name__}:Wrapping")))
    assert checks.reduces_to("fedavg", {}) is None
    assert "of client" in checks.reduces_to("fedprox", {"algorithm.weighting": "uniform"})
    assert checks.server_learns() is None


def test_an_update_that_forgets_the_mean_is_found():
    checks = Checks(SmallExperiment(small(MLP, algorithm=f"{__name__}:OnlyLogging")))
    assert "super().update(server)" in checks.server_learns()


class FreshState(rayfl.FedAvg):
    def train(self, client):
        client.state["seen"] = torch.zeros(4) + client.class_counts


class DrawingThere(rayfl.FedAvg):
    def train(self, client):
        client.state["noise"] = torch.randn(4, generator=client.generator("noise"), device=client.device)


class Impure(rayfl.FedAvg):
    def train(self, client):
        client.fit(
            loss=rayfl.PureLoss(lambda step, own: step.task_loss(step.forward().logits / step.x.std().item()))
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "advice"),
    [("FreshState", "device=client.device"), ("DrawingThere", ".to(client.device)"), ("Impure", "PureLoss")],
)
def test_what_would_fail_on_a_gpu_is_found_without_one(algorithm, advice):
    fault = on_gpu(small(MLP, {"runtime.gpus_per_actor": None}, algorithm=f"{__file__}:{algorithm}"))
    assert advice in fault.partition("\n")[0]
    assert f'File "{__file__}"' in fault


@pytest.mark.slow
def test_a_sound_method_passes_on_a_gpu():
    assert on_gpu(small({"runtime.gpus_per_actor": None}, algorithm="moon", personalize="lp_ft")) is None

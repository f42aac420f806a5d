"""What holds for every component of a round, and for some of their combinations."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rayfl
from rayfl.algorithms import ALGORITHMS
from rayfl.config.identity import canonical
from rayfl.config.reading import read_experiment
from rayfl.core.errors import InputError
from rayfl.runner.preparation import prepare
from rayfl.runner.rehearsal import rehearse
from tests.backbones import adapting
from tests.simulation.support import UNIFORM
from tests.support import ENVIRONMENT, MLP, ON_ADAPTERS, RANDOM, SETTINGS, assert_close, simulate, small

NOISE = {"clip": 0.2, "noise_multiplier": 0.3}
CASES = {
    "central": MLP | {"privacy": {"clip": 0.2, "epsilon": 8}, "clients_per_round": 2},
    "adaptive": {"privacy": NOISE | {"clip": "adaptive"}, "algorithm": "fedbn"},
    "local": MLP | {"privacy": NOISE | {"mode": "local"}, "algorithm": "ditto"},
    "quantize": {"compression": {"name": "quantize", "bits": 12}},
    "top_k": {"compression": {"name": "top_k", "share": 0.2}, "algorithm": "scaffold"},
    "median, sign_flip": {"aggregation": "median", "attack": "sign_flip"},
    "trimmed_mean, alie": {"aggregation": {"name": "trimmed_mean", "mixing": True}, "attack": "alie"},
    "krum, noise": {"aggregation": "krum", "attack": "noise", "algorithm": "fedper"},
    "multi_krum, label_flip": {"aggregation": "multi_krum", "attack": "label_flip", "algorithm": "ccvr"},
    "geometric_median, poisson": {"aggregation": "geometric_median", "sampler": "poisson"},
    "clipped_mean, ipm": {"aggregation": {"name": "clipped_mean", "first_clip": 0.1}, "attack": "ipm"},
    "clock": {"clock": {"over_select": 1.3, "deadline": 0.2}, "conditions.dropout": 0.2},
    "power_of_choice": {
        "sampler": {"name": "power_of_choice", "samples": 9},
        "algorithm": "fedper",
        "clock": {},
    },
    "fedasync": {"asynchronous": "fedasync", "algorithm": "fedprox"},
    "fedbuff, top_k, clipped_mean, sign_flip": {
        "asynchronous": {"buffer": 6},
        "compression": {"name": "top_k", "share": 0.3},
        "aggregation": "clipped_mean",
        "attack": "sign_flip",
        "algorithm": "fedper",
    },
    "central, deadline, sign_flip": MLP | {"privacy": NOISE, "clock.deadline": 0.2, "attack": "sign_flip"},
}
ENGINES = ("compiled", "cohort", "loop")
# Runs each experiment in a copy of itself, which is killed just before the checkpoint of round 4 is whole.
KILLED = """
import json, os, signal, sys
import rayfl.launch, rayfl.simulation.accounting

def die(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("round-00000004.safetensors"):
        os.kill(os.getpid(), signal.SIGKILL)

rayfl.simulation.accounting.epsilon_of(1, 1, 1, 1e-5)
sys.addaudithook(die)
for out, experiment in json.load(sys.stdin).items():
    if not (child := os.fork()):
        rayfl.run(experiment, out, quiet=True)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def experiment_of(case):
    engine = ENGINES[list(CASES).index(case) % len(ENGINES)]
    return small(CASES[case], RANDOM, {"engine.name": engine, "runtime.checkpoint_seconds": 0}, rounds=6)


def outcome(result):
    return result.fingerprint, result.results, result.rounds.drop_columns(["seconds", "elapsed"]).to_pydict()


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """By case, the folder of a run that was killed."""
    folders = {case: tmp_path_factory.mktemp("killed") for case in CASES}
    experiments = json.dumps({str(folders[case]): experiment_of(case).to_dict() for case in CASES})
    ended = subprocess.run(
        [sys.executable, "-c", KILLED], input=experiments, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert ended.stdout.split() == [str(-signal.SIGKILL)] * len(CASES), ended.stderr
    return folders


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported PyTorch")
@pytest.mark.parametrize("case", CASES)
def test_one_result_in_process_on_two_actors_and_after_a_kill(case, run, two_actors, killed):
    experiment = experiment_of(case)
    expected = outcome(run(experiment))
    assert outcome(run(experiment, on=two_actors)) == expected
    assert rayfl.load(killed[case]).summary["rounds"] == 3
    assert outcome(run(experiment, out=killed[case])) == expected


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_engines_agree_to_rounding(case):
    *fast, loop = (simulate(CASES[case], engine={"name": name, "cohort_size": 3}) for name in ENGINES)
    for ours in fast:
        assert_close(ours.state.server_tensors(), loop.state.server_tensors(), 1e-4)
        assert_close(ours.state.clients, loop.state.clients, 1e-4)
        assert [row["bytes_up"] for row in ours.log] == [row["bytes_up"] for row in loop.log]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ALGORITHMS.entries if name not in ON_ADAPTERS])
def test_every_algorithm_runs_with_them_or_is_refused_before_the_run(name):
    model = {} if name == "fedbn" else {"model.norm": None}
    for changes in (
        {"privacy": NOISE},
        {"compression": "top_k", "aggregation": "median", "attack": "alie", "clock": {}},
        {"asynchronous": {"buffer": 6}},
    ):
        base = model, {"algorithm": name, "engine": "loop"} | SETTINGS.get(name, {})
        try:
            prepared, refusal = prepare(small(*base, changes)), None
        except InputError as error:
            refusal = str(error)
        if refusal is None:
            rehearse(prepared)
            columns = simulate(*base, changes).log[-1].keys()
            assert columns & {"epsilon", "simulated_seconds"} or name == "local"
        else:
            assert name in refusal
            assert refusal.startswith(("privacy: ", "compression: ", "asynchronous: "))
            assert name not in ("fedavg", "fedprox", "fedadam", "fedper", "fedrep", "fedbn", "ditto", "local")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backbone"), [("fedit", "gpt2"), ("feddpa_t", "vit")])
def test_they_act_on_a_foundation_models_adapters_alone(name, backbone, backbones):
    base = adapting(backbones(backbone)), {"algorithm": name, "rounds": 1}
    plain = simulate(*base, UNIFORM)
    whole = {"compression": {"name": "top_k", "share": 1}, "aggregation": "trimmed_mean"}
    assert_close(simulate(*base, whole).weights, plain.weights)
    delayed = simulate(*base, asynchronous={"buffer": 3})
    assert delayed.log[0]["bytes_up"] == plain.log[0]["bytes_up"]
    unnoised = {"mode": "local", "clip": 1e9, "noise_multiplier": 0}
    if name == "fedit":
        assert_close(simulate(*base, privacy=unnoised).weights, plain.weights)
    else:
        with pytest.raises(InputError, match="upload again after the last round"):
            simulate(*base, privacy=unnoised)


FAILING = """
import torch

class Failing(torch.nn.Linear):
    def forward(self, x):
        if len(x) == 7:
            raise RuntimeError("no batches of 7")
        return super().forward(x)

def build():
    return torch.nn.Sequential(torch.nn.Flatten(), Failing(36, 4))
"""


def test_a_model_that_cannot_train_is_refused_as_in_a_rehearsal(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    changes = {"model": f"{tmp_path}/failing.py:build", "train.batch_size": 7, "engine": "loop"}
    with pytest.raises(InputError, match=r"fedavg cannot run with this model.*no batches of 7"):
        prepare(small(changes, compression="top_k"))


def test_while_they_are_off_they_are_no_part_of_the_identity_or_the_job():
    off = {"sampler": "uniform", "aggregation": "mean", "privacy": None, "clock": None}
    plain, written = prepare(small()), prepare(small(off))
    assert plain.identity.trial_key() == written.identity.trial_key()
    sections = {*off, "compression", "attack", "asynchronous"}
    assert sections.isdisjoint(canonical(written.experiment))
    assert (written.job.update_steps, type(written.job.sampler).__name__) == ((), "UniformSampler")
    keys = {prepare(small(MLP, one)).identity.stage_key() for one in ({}, {"clock": {}}, {"attack": "noise"})}
    assert len(keys) == 3


OWN = """
import rayfl

class Signs(rayfl.Compressor):
    def compress(self, update, generator):
        return {name: one.sign() * one.abs().mean() for name, one in update.items()}, 62

class Smallest(rayfl.SamplingRule):
    def choose(self, pool):
        return pool.clients[pool.losses(pool.clients).argsort()[: pool.count]]
"""


@pytest.mark.slow
def test_the_users_own_run_on_actors_and_count_in_the_identity(run, two_actors, tmp_path):
    file = Path(tmp_path, "own_parts.py")
    file.write_text(OWN)
    changes = {"compression": f"{file}:Signs", "sampler": f"{file}:Smallest"}
    result = run(small(MLP, changes))
    assert outcome(run(small(MLP, changes), on=two_actors)) == outcome(result)
    assert result.summary["training"]["bytes_up"] == 3 * 5 * 62
    file.write_text(OWN.replace("62", "63"))
    with pytest.raises(InputError, match="Signs: its contents have changed"):
        run(read_experiment(result.path / "config.yaml"), out=result.path)

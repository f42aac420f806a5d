"""The tests marked `gpu` need a real one: `pytest -m gpu`."""

import numpy as np
import pytest
import torch

import rayfl
from rayfl.algorithms import ALGORITHMS
from rayfl.engine.choice import EngineSettings
from rayfl.personalize import PERSONALIZERS
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import computing, pick_device
from rayfl.simulation.executor import LocalExecutor
from rayfl.storage.checkpoints import load_tensors
from tests.backbones import adapting
from tests.support import MLP, ON_ADAPTERS, RANDOM, assert_close, assert_same_bits, simulate, small

ON_GPU = {"runtime.gpus_per_actor": None}


def test_apples_gpu_is_used_where_there_is_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (pick_device(True).type, pick_device(False).type) == ("mps", "cpu")


def test_samples_that_stay_on_the_device_are_the_same():
    federation = prepare(small(RANDOM)).job.federation
    batch = np.array([5, 0, 9]), np.random.default_rng(0).random((3, federation.draws), np.float32)
    assert_same_bits(federation.on(torch.device("cpu")).samples(*batch), federation.samples(*batch))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["cohort", "loop"])
@pytest.mark.parametrize("algorithm", ["fedavg", "fedpews", "fedpft"])
def test_bfloat16_trains_nearly_the_same_float32_weights(engine, algorithm):
    exact, mixed = (
        simulate({"engine.name": engine, "engine.precision": precision}, algorithm=algorithm)
        for precision in ("float32", "bfloat16")
    )
    assert mixed.state.fingerprint() != exact.state.fingerprint()
    assert_close(mixed.weights, exact.weights, 0.03)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            torch.OutOfMemoryError("CUDA out of memory."),
            r"raise runtime.gpus_per_actor.*cohort_size \(now 2\)",
        ),
        (RuntimeError("MPS backend out of memory"), "mps ran out of memory"),
        (RuntimeError("op does not have a deterministic implementation, but"), "engine.deterministic: false"),
    ],
)
def test_a_devices_failure_names_the_setting_and_the_callers_settings_come_back(error, message):
    def fail():
        with computing(EngineSettings(name="cohort", cohort_size=2, precision="tf32"), torch.device("mps")):
            assert torch.are_deterministic_algorithms_enabled()
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"
            raise error

    with pytest.raises(rayfl.RunError, match=message):
        fail()
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"


class Greedy(rayfl.FedAvg):
    def train(self, client):
        next(iter(client.weights.values())).new_empty(2**58)


@pytest.mark.parametrize("where", [{}, pytest.param(ON_GPU, marks=pytest.mark.gpu)])
def test_running_out_of_memory_ends_the_run_and_shrinks_nothing(where, run):
    with pytest.raises(rayfl.RunError, match=r"ran out of memory.*engine.cohort_size \(now 2\)"):
        run(small(MLP, where, {"engine.name": "cohort"}, algorithm=Greedy()))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cohort", "loop"])
@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "fedbn", "fedpews", "fedpft_moco"])
def test_a_gpu_repeats_its_bits_and_resumes(engine, algorithm, run):
    def experiment(rounds):
        options = {"warmup_rounds": 1} if algorithm == "fedpews" else {}
        changes = {"engine.name": engine, "algorithm": {"name": algorithm, **options}}
        return small(RANDOM, ON_GPU, changes, rounds=rounds)

    whole = run(experiment(3))
    assert whole.summary["hardware"]["devices"] != ["cpu"]
    assert run(experiment(3), out=run(experiment(1)).path).fingerprint == whole.fingerprint


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_a_gpu_agrees_with_the_cpu(precision, run):
    results = run(small(ON_GPU, {"engine.precision": precision})), run(small())
    gpu, cpu = (load_tensors(result.path / "model.safetensors") for result in results)
    assert_close(gpu, cpu, 1e-3 if precision == "float32" else 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS.entries)
def test_every_algorithm_runs_on_a_gpu(algorithm, run, backbones):
    if algorithm not in ON_ADAPTERS:
        assert run(small(ON_GPU, algorithm=algorithm)).status == "finished"
    for kind in ("vit", "gpt2", "t5") if algorithm in ON_ADAPTERS else ():
        assert run(small(adapting(backbones(kind)), ON_GPU, algorithm=algorithm)).status == "finished"


@pytest.mark.gpu
def test_every_personalizer_and_diagnostic_runs_on_a_gpu(run):
    names = [name for name in PERSONALIZERS.entries if name not in ("adapt", "mix")]
    diagnostics = ["distortion", "epochs", "mismatch", "cosine", "gradient_divergence", "tsne", "activations"]
    result = run(small(ON_GPU, {"eval.diagnostics": diagnostics}, personalize=names))
    assert list(result.results) == ["fedavg", *names]


@pytest.mark.gpu
def test_the_model_and_the_data_stay_on_the_gpu():
    worker = LocalExecutor(prepare(small()).job, use_gpu=True)._runner.worker
    assert {tensor.device.type for tensor in worker.job.network.tensors().values()} == {worker.device.type}
    assert worker.device.type == "mps" or worker.job.federation.resident.is_cuda

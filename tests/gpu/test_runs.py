"""Whole runs on a GPU."""

import pytest
import torch

import rayfl
from rayfl.personalize import PERSONALIZERS
from rayfl.runner.preparation import prepare
from rayfl.simulation.executor import LocalExecutor
from rayfl.storage.checkpoints import load_tensors
from tests.backbones import adapting
from tests.gpu.support import ON_GPU
from tests.support import MLP, ON_ADAPTERS, RANDOM, assert_close, small

pytestmark = pytest.mark.gpu


class Greedy(rayfl.FedAvg):
    def train(self, client):
        torch.empty(2**58, device=client.device)


def test_running_out_of_memory_ends_the_run_and_shrinks_nothing(run):
    with pytest.raises(rayfl.RunError, match=r"ran out of memory.*engine.cohort_size \(now 2\)"):
        run(small(MLP, ON_GPU, algorithm=Greedy()))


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


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_a_gpu_agrees_with_the_cpu(precision, run):
    results = run(small(ON_GPU, {"engine.precision": precision})), run(small())
    gpu, cpu = (load_tensors(result.path / "model.safetensors") for result in results)
    assert_close(gpu, cpu, 1e-3 if precision == "float32" else 0.03)


@pytest.mark.parametrize("algorithm", ON_ADAPTERS)
@pytest.mark.parametrize("kind", ["vit", "gpt2", "t5"])
def test_a_foundation_models_adapters_train_as_on_the_cpu(algorithm, kind, run, backbones):
    gpu, cpu = (run(small(adapting(backbones(kind)), where, algorithm=algorithm)) for where in (ON_GPU, {}))
    assert gpu.summary["hardware"]["devices"] != ["cpu"]
    assert gpu.rounds["train_loss"].to_pylist() == pytest.approx(
        cpu.rounds["train_loss"].to_pylist(), rel=0.1
    )


def test_every_personalizer_and_diagnostic_runs_on_a_gpu(run):
    names = [name for name in PERSONALIZERS.entries if name not in ("adapt", "mix", "etf_ft")]
    diagnostics = ["distortion", "epochs", "mismatch", "cosine", "gradient_divergence", "tsne", "activations"]
    result = run(small(ON_GPU, {"eval.diagnostics": diagnostics}, personalize=names))
    assert list(result.results) == ["fedavg", *names]


def test_the_model_and_the_data_stay_on_the_gpu():
    worker = LocalExecutor(prepare(small(ON_GPU)).job, use_gpu=True)._runner.worker
    assert {tensor.device.type for tensor in worker.job.network.tensors().values()} == {worker.device.type}
    assert worker.job.federation.resident.x.device == worker.device

import numpy as np
import pytest
import torch

import rayfl
from rayfl.engine.choice import EngineSettings
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import computing, pick_device, uses_gpu_here
from tests.support import MLP, RANDOM, assert_close, assert_same_bits, simulate, small


def test_apples_gpu_is_used_only_if_the_experiment_asks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [pick_device(uses_gpu_here(share)).type for share in (None, 0, 1)] == ["cpu", "cpu", "mps"]
    assert prepare(small({"runtime.gpus_per_actor": None})).job.engine.name == "compiled"


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_a_model_may_still_use_cudnns_flags(precision):
    def settings():
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        return cudnn.allow_tf32, matmul.allow_tf32, cudnn.conv.fp32_precision, matmul.fp32_precision

    before = settings()
    with computing(EngineSettings(precision=precision), torch.device("cuda")):
        with torch.backends.cudnn.flags(enabled=False):
            assert not torch.backends.cudnn.enabled
        assert settings()[:2] == (precision == "tf32",) * 2
    assert settings() == before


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


def test_running_out_of_memory_ends_the_run_and_shrinks_nothing(run):
    with pytest.raises(rayfl.RunError, match=r"ran out of memory.*engine.cohort_size \(now 2\)"):
        run(small(MLP, {"engine.name": "cohort"}, algorithm=Greedy()))

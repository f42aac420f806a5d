"""Models of sequences on a GPU: the cohort engine agrees with the loop engine, in few launches."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from rayfl.algorithms import ALGORITHMS
from rayfl.checking.stand_in.counts import counting
from rayfl.engine.choice import EngineSettings
from rayfl.engine.cohort.stack import StackedFit
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.personalize import PERSONALIZERS
from rayfl.simulation.devices import computing, pick_device
from tests.engine.ragged import LSTM, TRANSFORMER
from tests.engine.sequence_models import SEQUENCE_MODELS, WIDTH, bench_of, recurrent
from tests.engine.support import Bench
from tests.gpu.support import ON_GPU
from tests.sequences import SEQUENCES, algorithm_changes, personalizer, running
from tests.support import assert_engines_agree, assert_same_bits, simulate, small


def on_gpu(bench, engine="cohort"):
    with computing(EngineSettings(), device := pick_device(use_gpu=True)):
        return bench.run(engine, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_a_model_trains_as_on_the_cpus_loop_engine(name):
    bench = bench_of(name, dtype=torch.float32, training={"epochs": 1, "momentum": 0.5})
    for theirs, ours in zip(bench.run("loop"), on_gpu(bench), strict=True):
        assert not any(tensor.is_cpu for tensor in ours.weights.values())
        torch.testing.assert_close(ours.weights, theirs.weights, rtol=1e-4, atol=1e-4, check_device=False)


def assert_agree(*changes, engine="cohort", labels=(None,)):
    gpu = simulate(*changes, ON_GPU, engine=engine, rounds=2)
    cpu = simulate(*changes, engine="loop", rounds=2)
    assert gpu.executor.devices() != ["cpu"]
    for label in labels:
        assert_engines_agree(gpu, cpu, label)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("task", "name"), [(task, n) for task in SEQUENCES for n in running(ALGORITHMS, task)]
)
def test_an_algorithm_on_the_lstm(task, name):
    assert_agree(SEQUENCES[task], algorithm_changes(name))


@pytest.mark.gpu
@pytest.mark.parametrize("task", SEQUENCES)
@pytest.mark.parametrize("model", ["linear", LSTM, TRANSFORMER], ids=["linear", "lstm", "transformer"])
@pytest.mark.parametrize("engine", ["cohort", "loop"])
def test_a_built_in_model_and_its_personalizers(engine, model, task):
    names = running(PERSONALIZERS, task) if (engine, model) == ("cohort", LSTM) else ["lp_ft"]
    changes = {"model": model, "personalize": list(map(personalizer, names))}
    assert_agree(SEQUENCES[task], changes, engine=engine, labels=names)


@pytest.mark.gpu
@pytest.mark.parametrize("task", SEQUENCES)
def test_the_diagnostics_of_the_lstm(task, run):
    changes = {"eval.diagnostics": running(DIAGNOSTICS, task), "personalize": personalizer("ft"), "rounds": 1}
    gpu, cpu = (run(small(SEQUENCES[task], changes, where)).results["ft"]["test"] for where in (ON_GPU, {}))
    assert gpu == pytest.approx(cpu, rel=1e-3, abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cohort", "loop"])
def test_sequences_give_the_same_bits_whether_or_not_they_stay_on_the_gpu(engine, monkeypatch):
    """Dropout's masks have the shape of the batch, so both must be cut alike."""
    changes = SEQUENCES["next_token"], ON_GPU, {"model": TRANSFORMER | {"dropout": 0.2}, "engine": engine}
    resident = simulate(*changes)
    monkeypatch.setattr("rayfl.simulation.devices._DATA_SHARE", 0)
    uploaded = simulate(*changes)
    on_gpu = [bool(one.executor._runner.worker.job.federation.resident) for one in (resident, uploaded)]
    assert on_gpu == [True, False]
    assert_same_bits(resident.weights, uploaded.weights)


def one_logit():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 1))


def pixelwise():
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 1))


WEIGHTED = {"name": "classification", "class_weights": "balanced", "metrics": ["auprc", "recall"]}
# The labels as a function of an image's rows, the task, and the model.
LABELLED = {
    "class weights": (lambda x: (x[:, 0, 0] > 0.7).astype(int), WEIGHTED, "linear"),
    "one logit": (lambda x: (x[:, 0, 0] > 0.7).astype(int), WEIGHTED, f"{__name__}:one_logit"),
    "multilabel": (
        lambda x: (x[:, 0] > 0.7).astype(int),
        {"name": "multilabel", "class_weights": "balanced"},
        "linear",
    ),
    "several numbers": (lambda x: 50 + 9 * x[:, 0], "regression", "linear"),
    "masks": (lambda x: (x > 0).astype(int), "segmentation", f"{__name__}:pixelwise"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cohort", "loop"])
@pytest.mark.parametrize("name", LABELLED)
def test_a_task_finds_its_tensors_on_the_right_device(name, engine, tmp_path):
    labels, task, model = LABELLED[name]
    x = np.random.default_rng(0).normal(size=(120, 1, 6, 6))
    np.savez(tmp_path / "data.npz", x=x, y=labels(x[:, 0]))
    data = {"source": str(tmp_path / "data.npz"), "partition": {"name": "size_skew", "clients": 5}}
    # These take the task's loss in a fit, in a `PureLoss`, and in `client.gradient`.
    names = ["lss_ft", "sparse_ft"]
    changes = {"data": data, "task": task, "model": model, "personalize": list(map(personalizer, names))}
    assert_agree(changes, engine=engine, labels=names)


@pytest.mark.counts
@pytest.mark.parametrize("task", SEQUENCES)
@pytest.mark.parametrize("model", ["linear", LSTM, TRANSFORMER], ids=["linear", "lstm", "transformer"])
def test_a_step_on_sequences_of_unequal_length_makes_no_copy(model, task):
    copies, run = [], StackedFit.run

    def watched(fit, samples, planned):
        with counting() as counts:
            return run(fit, lambda batch: copies.append(counts.copies) or samples(batch), planned)

    simulation = simulate(SEQUENCES[task], ON_GPU, model=model, engine="auto", rounds=1)
    with patch.object(StackedFit, "run", watched):
        simulation.play()
    assert len(copies) > 1
    assert copies[0] == copies[-1]


def launches_of_a_step(make, clients):
    """The difference between fits of three steps and of two."""
    launches = []
    for steps in (2, 3):
        bench = make(sizes=(4 * steps,) * clients, dtype=torch.float32, training={"epochs": 1})
        with counting() as counts:
            on_gpu(bench)
        launches.append(counts.launches)
    return launches[1] - launches[0]


@pytest.mark.counts
@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_a_steps_launches_do_not_grow_with_the_clients(name):
    few, many = (launches_of_a_step(lambda **options: bench_of(name, **options), n) for n in (2, 12))
    assert 0 < few == many


@pytest.mark.counts
@pytest.mark.parametrize(("kind", "each"), [(nn.LSTM, 12), (nn.GRU, 9)])
@pytest.mark.parametrize("both_ways", [False, True])
def test_a_position_takes_the_launches_that_the_docs_say(kind, each, both_ways):
    def launches(length):
        model = recurrent(kind, bidirectional=both_ways)
        return launches_of_a_step(lambda **options: Bench(model, (length, WIDTH), **options), 3)

    assert launches(15) - launches(5) == 10 * each

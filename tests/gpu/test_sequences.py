"""Models of sequences on a GPU: the cohort engine agrees with the loop engine, in few launches."""

import pytest
import torch
from torch import nn

from rayfl.checking.stand_in.counts import counting
from rayfl.engine.choice import EngineSettings
from rayfl.simulation.devices import computing, pick_device
from tests.engine.sequence_models import SEQUENCE_MODELS, WIDTH, bench_of, recurrent
from tests.engine.support import Bench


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

"""`engine: auto` trains and scores as `loop` does, or falls back to it."""

import copy
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from ray import cloudpickle
from torch import nn

import rayfl
from rayfl.core.notices import Caution
from rayfl.engine.choice import EngineSettings, choose_engine
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.program import Program, stacked
from rayfl.engine.cohort.stack import StackedFit
from rayfl.evaluation.model_scores import by_client
from rayfl.models.network import EVALUATION
from tests.engine.random_models import (
    GLOBAL_HOOKS,
    PLAIN,
    PLAIN_TASKS,
    TRICKY,
    WIDTH,
    Annealed,
    Noisy,
    Part,
    Weighted,
    WeightedMean,
    assembled,
    changed,
    linear,
)
from tests.engine.support import Bench, assert_alike, chain
from tests.support import MLP, Simulation, small


def bench_of(parts, has_zero_head=False, task=None, **options):
    return Bench(assembled(parts, has_zero_head), (WIDTH,), task=task, **options)


def chosen(bench, name="auto", **options):
    with bench.typed():
        settings = EngineSettings(name=name)
        return choose_engine(settings, rayfl.FedAvg(), bench.network, bench.federation, 4, 4, 4, **options)


@torch.no_grad()
def assert_scores_alike(bench, weights):
    network, x = bench.network, bench.examples
    with bench.typed():
        program = Program(network, EVALUATION)
        if program.varies_with_batches:
            return
        ours = program(Pass(stacked(network.tensors() | weights, 2), [len(x)] * 2, ()), x.expand(2, *x.shape))
        network.load(weights)
        network.set_mode(EVALUATION)
        torch.testing.assert_close(ours.logits[1], torch.cat([network.logits(row) for row in x.split(1)]))


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.slow)], ids=str)
def test_a_random_model_and_task_agree_with_the_loop_engine_or_fall_back(seeds):
    stayed = 0
    for seed in seeds:
        draw = random.Random(seed)
        parts = draw.choices(list(PLAIN), k=draw.randint(1, 4))
        parts += draw.choices(list(TRICKY), k=draw.choice([0, 0, 0, 1, 1, 2]))
        draw.shuffle(parts)
        # The engines draw dropout differently, which would move a noisy loss's draws too.
        has_dropout = {"dropout", "functional dropout"} & set(parts)
        task = draw.choice([kind for kind in PLAIN_TASKS if not (has_dropout and kind is Noisy)])()
        training = {"lr": 0.2, "momentum": draw.choice([0, 0.5]), "weight_decay": draw.choice([0, 0.01])}
        with GLOBAL_HOOKS:
            bench = bench_of(parts, draw.random() < 0.3, task, training=training)
            settings, reason = chosen(bench)
            if settings.name == "loop":
                assert TRICKY.keys() & parts, (seed, parts, reason)
                continue
            print(seed, parts, type(task).__name__)  # pytest shows the last one if it fails
            clients = bench.run("cohort")
            assert_alike(clients, bench.run("loop"), 1e-7)
            assert_scores_alike(bench, clients[1].weights)
            stayed += 1
    assert stayed >= len(seeds) / 3


@pytest.mark.parametrize("part", TRICKY)
def test_a_tricky_part_is_found_behind_a_head_that_starts_at_zero(part):
    with GLOBAL_HOOKS:
        bench = bench_of([part], has_zero_head=True, dtype=torch.float32)
        assert chosen(bench)[0].name == "loop"
        assert any(map(bench.changed, bench.run("loop", only=[0])))


def test_a_model_that_insists_on_float32_is_still_compared():
    def model(factor):
        return lambda: chain(Part(lambda part, h: part.a(h.float()) * factor(h)))

    assert Bench(model(lambda h: 1), (WIDTH,), dtype=torch.float32).unsupported_reason() is None
    reason = Bench(model(lambda h: h.size(0)), (WIDTH,), dtype=torch.float32).unsupported_reason()
    assert reason.startswith("in a trial, ")


@pytest.mark.parametrize(("task", "is_separate"), [(Weighted, False), (WeightedMean, True)])
def test_only_a_loss_that_depends_on_its_batch_is_taken_client_by_client(task, is_separate):
    original = StackedFit._separate_losses
    with patch.object(StackedFit, "_separate_losses", autospec=True, side_effect=original) as separate:
        bench_of(["linear"], task=task()).agreed()
    assert separate.called == is_separate


def test_a_loss_that_counts_its_calls_falls_back():
    bench = bench_of(["linear"], task=Annealed())
    assert bench.unsupported_reason() == "the task's loss changes the Python value _calls"
    assert bench.network.task._calls == 0


def test_a_clients_reported_loss_does_not_depend_on_the_clients_that_are_scored_with_it():
    output, y = torch.zeros(5, 3), torch.tensor([0, 0, 2, 2, 1])
    found, _ = by_client(WeightedMean().losses, output, y, np.array([2, 0, 3]))
    np.testing.assert_allclose(found, [np.log(3), np.nan, np.log(3)], rtol=1e-6)


def pruned():
    return chain(changed(linear(), lambda layer: layer.weight.register_hook(lambda gradient: gradient * 0)))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda it: cloudpickle.loads(cloudpickle.dumps(it))])
def test_a_hook_on_a_gradient_survives_the_trip_to_an_actor(copied):
    bench = Bench(pruned, (WIDTH,))
    bench.run("loop", lambda client: client.fit("head"), only=[0])  # the hooked weight now looks frozen
    bench.network = copied(bench.network)
    [client] = bench.run("loop", only=[0])
    assert bench.changed(client) == {"0.bias", "2.weight", "2.bias"}


def test_a_folders_engine_is_kept_with_a_caution():
    settings, reason = chosen(Bench(pruned, (WIDTH,)), "cohort", is_stored=True)
    assert (settings.name, type(reason)) == ("cohort", Caution)
    assert "0.weight has a hook on its gradient" in reason


def test_a_folder_whose_model_no_longer_passes_for_cohorts_opens_and_resumes(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(classes):\n"
        "    module = nn.Sequential(nn.Flatten(), nn.Linear(36, classes))\n"
        "    module[1].bias.register_hook(lambda gradient: gradient * 0)\n"
        "    return module\n"
    )

    def trained(folder, rounds):
        experiment = small(model=f"{tmp_path}/net.py:net", engine="auto", rounds=rounds)
        return rayfl.run(experiment, tmp_path / folder, quiet=True)

    with patch("rayfl.engine.choice.unsupported_reason", return_value=None):  # as release 1 judged it
        start, whole = trained("old", 1), trained("whole", 2)
    assert start.model()[1].bias.shape == (4,)
    resumed = trained("old", 2)
    assert (resumed.summary["engine"], resumed.fingerprint) == ("cohort", whole.fingerprint)
    [caution] = resumed.summary["cautions"]
    assert caution.startswith("This folder stays on the cohort engine")
    assert trained("new", 1).summary["engine"] == "loop"


@pytest.mark.parametrize("engine", ["compiled", "cohort"])
def test_a_personalizers_network_is_tried_too(tmp_path, engine):
    (tmp_path / "own.py").write_text(
        "import rayfl, torch\n"
        "class Centring(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.share = torch.nn.Parameter(torch.zeros(()))\n"
        "    def forward(self, h):\n"
        "        return h - self.share * h.mean(0)\n"
        "class Centred(rayfl.Personalizer):\n"
        "    def prepare(self, model):\n"
        "        model.before_head(Centring())\n"
        "    def personalize(self, client):\n"
        "        client.fit()\n"
    )
    job = Simulation.of(small(MLP, engine=engine, personalize=[f"{tmp_path}/own.py:Centred", "lora"])).job
    engines = [stage.engine.name for stage in job.personalizations.values()]
    assert [job.engine.name, *engines] == [engine, "loop", engine]


def test_the_input_of_a_frozen_bodys_head_is_not_cached_if_it_depends_on_the_batch():
    assert Bench(lambda: chain(nn.BatchNorm1d(5)), (5,)).network.survey.tails
    assert not Bench(lambda: chain(nn.BatchNorm1d(5, track_running_stats=False)), (5,)).network.survey.tails

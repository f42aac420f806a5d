"""Which models the compiled engine takes, and when `auto` picks it."""

import random
import re

import pytest
import torch
from torch import nn

import rayfl
from rayfl.engine.choice import EngineSettings, choose_engine
from rayfl.runner.preparation import prepare
from tests.engine.compiled.support import agreed, bench_of, reason_of
from tests.engine.random_models import GLOBAL_HOOKS, PLAIN, TRICKY, WIDTH, assembled
from tests.engine.support import Net, assert_alike, chain, mlp, normed
from tests.support import MLP, small


def choose(bench, settings="auto", has_gpu=False):
    settings = EngineSettings.model_validate(settings)
    return choose_engine(
        settings, rayfl.FedAvg(), bench.network, bench.federation, 4, 4, 4, has_gpu=lambda: has_gpu
    )


def two_layers(function, **parts):
    return lambda: Net(function, a=nn.Linear(5, 5), **parts, b=nn.Linear(5, 3))


REFUSED = {
    r"layer 1 \(LayerNorm\) has no kernel": lambda: chain(nn.Linear(5, 5), nn.LayerNorm(5)),
    r"layer 1 \(Conv2d\) has groups": lambda: chain(nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 5, 1, groups=5)),
    r"layer 1 \(Linear\) takes the shape \(1, 5\)": lambda: chain(nn.Unflatten(1, (1, 5)), nn.Linear(5, 5)),
    "the operation sin has no kernel": two_layers(lambda net, x: net.b(net.a(x).sin())),
    "it uses a.weight more than once": two_layers(lambda net, x: net.b(net.a(net.a(x)))),
    "the operation truediv depends on the batch size": two_layers(lambda net, x: net.b(net.a(x) / x.size(0))),
    "the operation mul is neither": two_layers(lambda net, x: net.b(net.a(x) * x)),
    "the operation add has arguments": two_layers(lambda net, x: net.b(torch.add(net.a(x), x, alpha=2))),
    "the operation view does not keep the samples apart": two_layers(
        lambda net, x: net.b(net.a(x).view(5, -1).view(-1, 5))
    ),
    "the tensor a.bias is used outside a layer": two_layers(lambda net, x: net.b(net.a(x) + net.a.bias)),
    "it leaves a layer's output unused": two_layers(
        lambda net, x: (net.norm(x), net.b(net.a(x)))[1], norm=nn.BatchNorm1d(5)
    ),
    "it draws random numbers": two_layers(lambda net, x: net.b(net.a(x) * (1 + (random.random() < 1e-9)))),
}


@pytest.mark.parametrize(("reason", "model"), REFUSED.items(), ids=REFUSED)
def test_a_model_without_kernels_is_refused_with_the_reason(reason, model):
    bench = bench_of(model, (5,))
    with pytest.raises(rayfl.InputError, match=f"^engine: compiled cannot run this model: {reason}"):
        choose(bench, "compiled")
    settings, why = choose(bench)
    assert settings.name == "loop" or re.match(f"not compiled, since {reason}", why)


@pytest.mark.parametrize("has_zero_head", [False, True])
@pytest.mark.parametrize("part", [*PLAIN, *TRICKY])
def test_whatever_it_takes_trains_as_on_the_loop_engine(part, has_zero_head):
    with GLOBAL_HOOKS:
        bench = bench_of(assembled([part], has_zero_head), (WIDTH,), sizes=(7, 13))
        is_taken = reason_of(bench) is None
        assert is_taken or part not in ("linear", "dropout")
        if is_taken and "dropout" not in part:
            assert_alike(bench.run("compiled"), bench.run("loop"), 1e-4)


def with_attention(*body):
    def model():
        neck = nn.TransformerEncoderLayer(4, 1, 8, dropout=0, batch_first=True)
        head = chain(nn.Unflatten(1, (2, 4)), neck, nn.BatchNorm1d(2))
        return nn.Sequential(*body, nn.Flatten(), nn.LazyLinear(8), head)

    return model


@pytest.mark.parametrize("groups", [(), ("head",), ("3",)])
def test_pytorch_runs_a_last_part_that_has_no_kernels(groups, bounds_checks):
    def method(client):
        start = client.weights

        def loss(step):
            logits, features = step.forward()
            return (
                step.task_loss(logits)
                + (features - step.forward(weights=start, train=False).features).abs().mean()
            )

        client.fit(*groups)
        client.fit(loss=loss)
        client.state["logits"], client.state["features"] = client.outputs()[0]

    bench = bench_of(lambda: with_attention(nn.Conv2d(2, 3, 3))(), training={"lr": 0.01})
    assert choose(bench)[0].name == "compiled"
    agreed(bench, method, 2e-4)


def with_an_unused_layer():
    return Net(lambda net, x: net.a(x.flatten(1)), unused=nn.Linear(2, 2), a=nn.Linear(72, 3))


@pytest.mark.parametrize(
    ("model", "settings", "has_gpu", "engine", "reason"),
    [
        (mlp, "auto", False, "compiled", "the fastest"),
        (normed, "auto", False, "compiled", "the fastest"),
        (with_an_unused_layer, "auto", False, "compiled", "the fastest"),
        (
            lambda: chain(nn.Flatten(), nn.Linear(72, 2100), nn.Linear(2100, 2100)),
            {},
            False,
            "cohort",
            "large",
        ),
        (mlp, "auto", True, "cohort", "GPU"),
        (mlp, "compiled", True, "compiled", "as the experiment asks"),
        (mlp, {"threads": 2}, False, "cohort", "threads"),
        (mlp, {"precision": "bfloat16"}, False, "cohort", "bfloat16"),
        (
            lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 9), chain(nn.LayerNorm(9))),
            {},
            False,
            "cohort",
            "most of",
        ),
    ],
)
def test_auto_follows_its_rule(model, settings, has_gpu, engine, reason):
    chosen, why = choose(bench_of(model), settings, has_gpu)
    assert chosen.name == engine
    assert reason in why


@pytest.mark.parametrize(
    ("share", "is_found", "engine"),
    [(None, False, "compiled"), (None, True, "cohort"), (0, True, "compiled"), (0.5, False, "cohort")],
)
def test_a_gpu_counts_if_the_run_would_use_it(share, is_found, engine):
    experiment = small(MLP, runtime={"gpus_per_actor": share})
    assert prepare(experiment, finds_gpu=lambda _: is_found).job.engine.name == engine


@pytest.mark.slow
def test_a_clusters_gpu_counts_and_a_compiled_run_reserves_none(shared_ray, tmp_path, capsys):
    experiment = small(MLP, runtime={"actors": 1}, rounds=1)
    assert rayfl.run(experiment, tmp_path / "auto", quiet=True).summary["engine"] == "cohort"
    rayfl.run(experiment, tmp_path / "compiled", overrides={"engine": "compiled"})
    assert "each with 1 CPU\n" in capsys.readouterr().out


def test_only_a_batch_that_a_client_can_fill_counts_as_large():
    def chosen(samples):
        bench = bench_of(lambda: chain(nn.Conv2d(2, 400, 1), nn.AvgPool2d(6)), sizes=(samples,))
        return choose_engine(EngineSettings(), rayfl.FedAvg(), bench.network, bench.federation, 1, 1, 1000)[
            0
        ].name

    assert (chosen(500), chosen(600)) == ("compiled", "cohort")

"""All that a fit can ask for, on the compiled engine and on the loop engine."""

import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

import rayfl
from rayfl.engine.compiled.history import History
from tests.engine.compiled.support import agreed, bench_of, counted_calls
from tests.engine.random_models import WeightedMean
from tests.engine.support import Net, assert_alike, chain, mlp, normed
from tests.support import MLP, RANDOM, assert_close, assert_same_bits, simulate, small


def wide():
    """Its first layer is large enough for a history, and for several blocks of rows."""
    return chain(nn.Flatten(), nn.Linear(300, 130), nn.Tanh())


def plain_convolution():
    return chain(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh())


def with_dropout():
    return chain(nn.Flatten(), nn.LazyLinear(8), nn.Tanh(), nn.Dropout(0.4))


def random_options(draw, start):
    seeded = torch.Generator().manual_seed(draw.getrandbits(32))
    names = [name for name in start if name.endswith(("weight", "bias"))]
    noise = {name: 0.1 * torch.randn(start[name].shape, generator=seeded) for name in names}
    masks = {
        name: torch.rand(start[name].shape[-1:], generator=seeded) < 0.6 for name in draw.sample(names, 2)
    }
    terms = [
        rayfl.proximal(start, 0.3),
        rayfl.GradientTerm(0.2),
        rayfl.GradientTerm(offset=noise),
        rayfl.GradientTerm(0.4, noise, noise),
    ]
    optimizers = [{"momentum": 0.8}, {"optimizer": "adam", "lr": 0.003}, {"optimizer": "adamw", "lr": 0.003}]
    choices = [
        draw.choice(optimizers),
        {"weight_decay": 0.2},
        {"max_grad_norm": draw.choice([0.3, 100])},
        {"flooding": 1.1},
        {"correction": draw.choice(terms)},
        {"mask": masks},
        {"rates": {"body": 0.5}},
        {"batch_size": draw.choice([3, 5, 100])},
    ]
    return {key: value for choice in choices if draw.random() < 0.4 for key, value in choice.items()}


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 150), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize(("model", "shape"), [(wide, (300,)), (plain_convolution, (2, 6, 6))])
def test_a_fit_with_random_options_is_one_call_and_agrees(model, shape, seeds, either_build):
    bench = bench_of(model, shape, sizes=(7, 13), training={"lr": 0.03})
    for seed in seeds:
        options = random_options(random.Random(seed), bench.start)
        print(seed, options.keys())  # pytest shows the last one if it fails
        with counted_calls() as calls:
            compiled = bench.run("compiled", lambda client, options=options: client.fit(**options))
        assert calls.call_count == 2
        # Adam divides by the gradient's size, which magnifies the rounding of one that is nearly 0.
        tolerance = 2e-3 if "optimizer" in options else 5e-5
        loop = bench.run("loop", lambda client, options=options: client.fit(**options))
        assert_alike(compiled, loop, tolerance)
        for name, mask in options.get("mask", {}).items():
            assert torch.equal(compiled[1].weights[name][..., ~mask], bench.start[name][..., ~mask])


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_adam_agrees_closely_where_no_gradient_is_near_zero(optimizer):
    term = rayfl.GradientTerm(offset={"1.weight": torch.tensor(9.0), "1.bias": torch.tensor(-3.0)})
    options = {"optimizer": optimizer, "lr": 0.01, "weight_decay": 0.5, "correction": term}
    agreed(bench_of(chain), lambda client: client.fit(**options), 2e-6)


@pytest.mark.parametrize(
    ("options", "is_used"),
    [
        ({}, True),
        ({"momentum": 0.9, "rates": {"body": 0.3}}, True),
        ({"momentum": 0.5, "pull": 0.5}, True),
        ({"offset": True}, True),
        ({"offset": True, "batch_size": 13, "epochs": 3}, True),
        ({"offset": True, "momentum": 0.5, "pull": 0.5, "rates": {"body": 0.3}}, True),
        ({"correction": rayfl.GradientTerm(0.5)}, False),
        ({"weight_decay": 0.1}, False),
        ({"epochs": 12}, False),
    ],
)
def test_a_short_fit_keeps_a_history_where_that_is_exact(options, is_used, bounds_checks):
    def method(client):
        start = {name: tensor.clone() for name, tensor in client.weights.items()}
        own = dict(options)
        if "pull" in own or "offset" in own:
            offset = (
                {name: tensor.flip(0) for name, tensor in start.items()} if own.pop("offset", 0) else None
            )
            own["correction"] = rayfl.GradientTerm(own.pop("pull", 0), start, offset)
        client.fit(**own)

    bench = bench_of(wide, (300,), sizes=(13, 41), training={"lr": 0.02}, context={"keeps_epochs": True})
    with patch.object(History, "emit_after", autospec=True, side_effect=History.emit_after) as after:
        agreed(bench, method)
    assert after.called == is_used


@pytest.mark.parametrize(("model", "shape"), [(wide, (300,)), (normed, (2, 6, 6)), (with_dropout, (5,))])
@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"optimizer": "adam", "lr": 0.01}])
def test_neither_snapshots_nor_shorter_calls_change_a_bit(model, shape, options):
    def weights(**context):
        bench = bench_of(model, shape, training=options, context=context)
        return [(client.weights, client.loss_sum) for client in bench.run("compiled")]

    expected = weights()
    torch.testing.assert_close(weights(keeps_epochs=True), expected, rtol=0, atol=0)
    with patch("rayfl.engine.compiled.plain_fit.WORK_IN_A_CALL", 1):
        torch.testing.assert_close(weights(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("groups", [("head",), ("body",), ("norm",), ("0.bias", "head")])
@pytest.mark.parametrize("update_statistics", [None, True, False])
def test_a_part_of_the_model_trains_alone(groups, update_statistics, bounds_checks):
    bench = bench_of(normed, context={"keeps_epochs": True})
    agreed(bench, lambda client: client.fit(*groups, update_statistics=update_statistics))


def test_a_frozen_body_runs_once_with_the_same_bits():
    def method(client):
        client.fit("head", epochs=3)

    bench = bench_of(normed)
    with counted_calls() as calls:
        once = bench.run("compiled", method)
    assert calls.call_count == 2 * len(bench.sizes)
    with patch("rayfl.engine.compiled.graph.Stage.is_frozen_in", return_value=False):
        assert_alike(once, bench.run("compiled", method), 0)


@pytest.mark.parametrize("correction", [None, rayfl.GradientTerm(0.5)])
def test_a_parameter_that_the_model_never_uses_moves_only_under_a_gradient_term(correction):
    bench = bench_of(lambda: Net(lambda net, x: net.a(x), unused=nn.Linear(2, 2), a=nn.Linear(5, 3)), (5,))
    clients = agreed(bench, lambda client: client.fit(correction=correction, weight_decay=0.1))
    assert ("unused.weight" in bench.changed(clients[0])) == bool(correction)


def distilled(client):
    start = client.weights

    def loss(step):
        with torch.no_grad():
            teacher = step.forward(weights=start, train=False)
        logits, features = step.forward()
        return step.task_loss(logits) + (features - teacher.features).square().mean()

    client.fit(loss=loss)


def with_stand_ins(client):
    def loss(step):
        halved = {name: weight * 0.5 for name, weight in step.weights.items() if weight.is_floating_point()}
        return step.task_loss(step.forward(weights=halved).logits) + step.task_loss(step.forward().logits)

    client.fit(loss=loss)


def with_inner_gradients(client):
    def loss(step):
        x = step.x.clone().requires_grad_()
        logits, features = step.forward(x)
        first = step.task_loss(logits)
        of_x, of_features = step.gradient(first, [x, features])
        return first + step.task_loss(step.forward(step.x + of_x).logits) + (features * of_features).sum()

    client.fit(loss=loss)


def with_second_derivatives(client):
    def loss(step):
        x = step.x.clone().requires_grad_()
        first = step.task_loss(step.forward(x).logits)
        return first + torch.autograd.grad(first, x, create_graph=True)[0].square().sum()

    client.fit(loss=loss)


def with_an_inner_step(client):
    def loss(step):
        name = client.layout.parameters("head")[0]
        first = step.task_loss(step.forward().logits)
        moved = step.weights[name] - torch.autograd.grad(first, step.weights[name], create_graph=True)[0]
        second = step.task_loss(step.forward(weights={name: moved}).logits)
        weights = [step.weights[name] for name in client.layout.parameters()]
        return second + sum(g.square().sum() for g in torch.autograd.grad(second, weights, create_graph=True))

    client.fit(loss=loss)


def with_edits_in_place(client):
    def loss(step):
        value = step.task_loss(step.forward().logits)
        with torch.no_grad():
            step.weights[client.layout.parameters("head")[-1]].clamp_(-0.01, 0.01)
        return value

    client.fit(loss=loss)


def with_closures(client):
    def clipped(weights):
        return {name: weight.clamp(-0.2, 0.2) for name, weight in weights.items()}

    client.fit(correction=lambda name, weight: weight.sin(), after_step=clipped)


def on_some_samples(client):
    client.fit(loss=lambda step: step.task_loss(step.forward(step.x[:1], train=False).logits, step.y[:1]))


def with_a_deep_head():
    return chain(nn.Flatten(), nn.Linear(72, 8), nn.Tanh()).append(nn.LogSoftmax(1))


def around_the_head():
    parts = {"a": nn.Linear(72, 3), "b": nn.Linear(72, 5), "c": nn.Linear(5, 3)}
    return Net(lambda net, x: net.a(x.flatten(1)) + net.c(net.b(x.flatten(1)).tanh()), **parts)


@pytest.mark.parametrize(
    "method",
    [
        distilled,
        with_stand_ins,
        with_inner_gradients,
        with_second_derivatives,
        with_an_inner_step,
        with_edits_in_place,
        with_closures,
        on_some_samples,
    ],
)
@pytest.mark.parametrize("model", [mlp, normed, chain, with_a_deep_head])
def test_python_between_the_passes_agrees(model, method, bounds_checks):
    agreed(bench_of(model, training={"lr": 0.02}), method)


def test_a_model_with_a_path_around_its_head_takes_a_custom_loss():
    agreed(bench_of(around_the_head), distilled)


def test_an_input_of_another_size_is_left_to_pytorch():
    def method(client):
        client.fit(
            loss=lambda step: step.task_loss(step.forward(step.x[..., 1:]).logits + step.forward().logits)
        )

    agreed(bench_of(lambda: chain(nn.Conv2d(2, 3, 3), nn.AdaptiveAvgPool2d(1))), method)


def test_a_task_of_the_users_own_keeps_its_loss():
    agreed(bench_of(mlp, task=WeightedMean()))


def test_a_loss_of_ones_own_gets_the_plain_fits_dropout():
    bench = bench_of(with_dropout)
    own = bench.run(
        "compiled", lambda client: client.fit(loss=lambda step: step.task_loss(step.forward().logits))
    )
    assert_alike(own, bench.run("compiled"), 1e-5)


def test_a_second_derivative_has_the_masks_that_dropout_drew():
    def method(client):
        def loss(step):
            value, weights = step.task_loss(step.forward().logits), list(step.weights.values())
            repeated = torch.autograd.grad(value, weights, create_graph=True)
            torch.testing.assert_close(list(repeated), step.gradient(value, weights))
            return value + sum(gradient.square().sum() for gradient in repeated)

        client.fit(loss=loss)

    def model():
        body = nn.Conv2d(2, 5, 3), nn.Dropout2d(0.3), nn.Dropout(0), nn.Tanh(), nn.Dropout(0.2), nn.Flatten()
        return nn.Sequential(*body, nn.Sequential(nn.Dropout(0.4), nn.Linear(80, 3)))

    bench = bench_of(model, head="6")
    assert all(map(bench.changed, bench.run("compiled", method)))


def test_a_method_may_reuse_the_memory_of_what_it_has_loaded():
    reused = {}

    class Reuses(rayfl.FedAvg):
        def train(self, client):
            client.fit()
            client.load({n: reused.setdefault(n, w.clone()).copy_(w) for n, w in client.weights.items()})

    assert_same_bits(simulate(MLP, algorithm=Reuses()).weights, simulate(MLP).weights)


def test_the_server_gets_contiguous_means():
    class Transposes(rayfl.FedAvg):
        def train(self, client):
            client.send_mean("own", {"matrix": torch.ones(2, 3).T})

        def update(self, server):
            server.log["sum"] = server.received["own"]["matrix"].view(-1).sum()

    assert simulate(MLP, algorithm=Transposes()).log[-1]["sum"] == 6


def test_what_a_method_does_to_the_module_counts():
    def method(client):
        with client.model[1].register_forward_hook(lambda layer, inputs, output: -output):
            client.fit()
            client.state["logits"] = client.outputs()[0].logits

    bench = bench_of(mlp)
    assert_alike(bench.run("compiled", method), bench.run("loop", method), 0)


def test_weights_that_are_not_contiguous_are_read_rightly():
    def method(client):
        client.load({name: w.T.contiguous().T for name, w in client.weights.items() if w.dim() == 2})
        client.fit()

    agreed(bench_of(mlp), method)


@pytest.mark.parametrize("dtype", [np.uint8, np.float64, np.int16])
def test_samples_of_any_type_are_read_as_the_other_engines_read_them(dtype, bounds_checks):
    bench = bench_of(normed)
    by_channel = {
        "scale": np.float32([0.1, 0.2])[:, None, None],
        "offset": np.float32([-1, 0])[:, None, None],
    }
    bench.federation = replace(bench.federation, x=(5 * abs(bench.federation.x)).astype(dtype), **by_channel)
    agreed(bench)


def test_a_regression_agrees(tmp_path, bounds_checks):
    x = np.random.default_rng(0).normal(size=(70, 5))
    np.savez(tmp_path / "data.npz", x=x, y=100 + 7 * x.sum(1))
    data = {"source": str(tmp_path / "data.npz"), "partition": {"name": "iid", "clients": 7}}
    ours, theirs = (simulate(MLP, data=data, task="regression", engine=name) for name in ("compiled", "loop"))
    assert_close(ours.weights, theirs.weights)
    assert ours.log[-1]["train_loss"] == pytest.approx(theirs.log[-1]["train_loss"], rel=1e-5)


def test_no_result_depends_on_the_cohort_size(run):
    def outcome(size):
        personalize = {"name": "lp_ft", "epochs": 3, "lp_epochs": 2}
        result = run(small(RANDOM, engine={"name": "compiled", "cohort_size": size}, personalize=personalize))
        return result.fingerprint, result.summary["fingerprints"], result.results

    assert outcome(1) == outcome(3) == outcome(None)

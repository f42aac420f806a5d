"""Each layer's kernels against PyTorch, on seeded random shapes."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from rayfl.engine.compiled.engine import CompiledEngine
from rayfl.engine.compiled.forward import Draws
from rayfl.engine.compiled.kernels import machine_code
from rayfl.models.network import EVALUATION, TRAINING
from rayfl.models.plain import Cnn, LeNet, Mlp
from rayfl.models.resnet import ResNet8
from rayfl.models.trials import perturbed, relative_gap
from tests.engine.compiled.support import agreed, bench_of, reason_of
from tests.engine.support import Net, chain

BATCHES = (1, 2, 3, 7, 10, 15, 16, 17, 20, 32, 33, 47, 100)
ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.ReLU6(), nn.Hardtanh(-0.5, 0.3), nn.ELU(0.7)),
    *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Hardswish(), nn.Tanh(), nn.Sigmoid()),
]


def engine_of(bench):
    return CompiledEngine(bench.network, bench.federation, torch.device("cpu"))


def passes_of(bench, batch, mode=TRAINING, spread=1.0):
    """The logits, running statistics and gradients: from the kernels, and from PyTorch in float64."""
    network, seeded = bench.network, torch.Generator().manual_seed(batch)
    x = spread * torch.randn(batch, *bench.shape, generator=seeded)
    start, direction = perturbed(bench.start), torch.randn(batch, 3, generator=seeded)
    engine, trained = engine_of(bench), network.layout.parameters()
    stage = engine.part.graph(mode).whole
    network.set_mode(mode)

    def outcome(dtype, forward):
        weights = {
            n: t.to(dtype, copy=True) if t.is_floating_point() else t.clone() for n, t in start.items()
        }
        inputs = {"x": x.to(dtype, copy=True)} | {name: weights[name] for name in trained}
        for tensor in inputs.values():
            tensor.requires_grad_()
        logits = forward(inputs["x"] + 0, weights)
        gradients = torch.autograd.grad(logits, list(inputs.values()), direction.to(dtype))
        statistics = {name: weights[name] for name in stage.statistics}
        return {"logits": logits} | statistics | dict(zip(inputs, gradients, strict=True))

    ours = outcome(torch.float32, lambda x, weights: engine.kernels.tracked(stage, weights, x, Draws(), None))
    return ours, outcome(torch.float64, network.logits)


def assert_like_pytorch(bench, batch, mode=TRAINING, spread=1.0):
    ours, theirs = passes_of(bench, batch, mode, spread)
    # A bias before BatchNorm has only noise for a gradient.
    floor = 0.05 * max(float(tensor.detach().norm()) for tensor in theirs.values())
    gaps = {name: relative_gap(ours[name].double(), theirs[name], floor) for name in theirs}
    assert max(gaps.values()) < 2e-5, (bench.network.module, bench.shape, batch, gaps)


def random_convolution(draw):
    channels, kernel = draw.choice([1, 2, 3, 8, 11]), (draw.randint(1, 5), draw.randint(1, 5))
    dilation = draw.choice([(1, 1), (1, 1), (2, 1), (2, 3)])
    extents = [step * (size - 1) + 1 for size, step in zip(kernel, dilation, strict=True)]
    stride = draw.choice([(1, 1), (1, 1), (2, 2), (1, 2), (3, 1)])
    padding = tuple(
        draw.randint(0, extent // 2) if step == 1 else 0
        for extent, step in zip(extents, dilation, strict=True)
    )
    sides = [
        max(extent - 2 * pad, 1) + draw.randint(0, 6) for extent, pad in zip(extents, padding, strict=True)
    ]
    if stride == (1, 1) and draw.random() < 0.3:
        padding = draw.choice(["same", "valid"])
        sides = [max(pair) for pair in zip(sides, extents, strict=True)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "bias": draw.random() < 0.7}
    outputs = draw.choice([1, 4, 6, 7, 13])
    return lambda: chain(nn.Conv2d(channels, outputs, kernel, **options)), (channels, *sides)


def random_pool(draw):
    kernel = draw.randint(1, 4), draw.randint(1, 4)
    options = {"stride": draw.choice([None, 1, 2, (3, 2)]), "ceil_mode": draw.random() < 0.4}
    options["padding"] = tuple(draw.randint(0, size // 2) for size in kernel)
    size = draw.randint(1, 6), draw.choice([None, 1, 2, 5])
    pool = draw.choice(
        [
            nn.MaxPool2d(2),
            nn.MaxPool2d(kernel, **options),
            nn.MaxPool2d(2, 1, dilation=2),
            nn.AvgPool2d(2),
            nn.AvgPool2d(kernel, **options, count_include_pad=draw.random() < 0.5),
            nn.AvgPool2d(kernel, **options, divisor_override=3),
            nn.AdaptiveAvgPool2d(size),
            nn.AdaptiveMaxPool2d(size),
        ]
    )
    before = draw.choice([nn.Identity(), nn.ReLU()])
    return lambda: chain(before, pool), (draw.randint(1, 3), draw.randint(4, 9), draw.randint(4, 9))


def random_linear(draw):
    sizes = [draw.choice([1, 2, 15, 16, 17, 50, 64, 70, 131]) for _ in range(3)]
    bias, last = draw.random() < 0.7, draw.choice([nn.Identity(), nn.LogSoftmax(1)])
    return lambda: chain(nn.Linear(*sizes[:2], bias=bias), nn.Linear(*sizes[1:]), last), (sizes[0],)


def random_norm(draw):
    shape = draw.choice([(5,), (3, 7), (4, 3, 5), (2, 9, 9)])
    kind = nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d
    options = {"affine": draw.random() < 0.7, "track_running_stats": draw.random() < 0.8}
    return lambda: chain(kind(shape[0], eps=1e-3, momentum=0.3, **options), nn.Tanh()), shape


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 300), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("layer", [random_convolution, random_pool, random_linear, random_norm])
def test_a_random_layer_agrees_with_pytorch(layer, seeds, either_build):
    for seed in seeds:
        draw = random.Random(seed)
        batches = BATCHES[2:] if layer is random_norm else BATCHES
        assert_like_pytorch(bench_of(*layer(draw)), draw.choice(batches), draw.choice([TRAINING, EVALUATION]))


@pytest.mark.parametrize("spread", [1e-3, 1, 30])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_agrees_with_pytorch(activation, spread, bounds_checks):
    assert_like_pytorch(bench_of(lambda: chain(nn.Linear(37, 37), activation), (37,)), 9, spread=spread)


def by_functions(net, x):
    x = (x - 0.1) / 2
    x = functional.max_pool2d(functional.leaky_relu(net.first(x), 0.1), kernel_size=2)
    x = x + 0.5 * torch.relu(net.second(x)) - x.tanh()
    pooled = functional.avg_pool2d(x, x.size(3)).squeeze() + x.mean((2, 3))
    hidden = net.hidden(x.view(x.size(0), -1)) + functional.relu6(1 - pooled)
    return functional.log_softmax(net.last(hidden.reshape(-1, 4).contiguous()), dim=1)


def functional_net():
    convolutions = {"first": nn.Conv2d(2, 4, 3, padding=1), "second": nn.Conv2d(4, 4, 3, padding=1)}
    return Net(by_functions, **convolutions, hidden=nn.Linear(36, 4), last=nn.Linear(4, 3))


MODELS = {
    "mlp": (Mlp(name="mlp", hidden=(20, 9), norm="batch"), (2, 6, 6)),
    "lenet": (LeNet(name="lenet"), (1, 16, 16)),
    "cnn": (Cnn(name="cnn", channels=(4, 9), hidden=(8,), norm="batch"), (3, 9, 9)),
    "resnet8": (ResNet8(name="resnet8", width=8), (3, 32, 32)),
    "functions": (functional_net, (2, 6, 6)),
}


@pytest.mark.parametrize(("model", "shape"), MODELS.values(), ids=MODELS)
def test_a_whole_model_trains_and_scores_as_on_the_loop_engine(model, shape, either_build):
    bench = bench_of(model, shape, sizes=(9, 21), training={"lr": 0.01, "epochs": 1, "batch_size": 6})
    assert reason_of(bench) is None

    def method(client):
        client.fit()
        client.state["logits"], client.state["features"] = client.outputs()[0]

    agreed(bench, method)


@pytest.mark.parametrize(("model", "shape"), MODELS.values(), ids=MODELS)
def test_a_score_does_not_depend_on_the_samples_beside_it(model, shape):
    engine = engine_of(bench_of(model, shape, sizes=(60,)))
    together = engine.logits(np.arange(60))[0]
    assert torch.equal(
        together, torch.cat([engine.logits(part)[0] for part in np.split(np.arange(60), [1, 8])])
    )


@pytest.mark.parametrize("layer", [random_convolution, random_linear, random_norm, random_pool])
def test_tiles_of_another_size_give_the_same_bits(layer, monkeypatch):
    """Those for AVX2 and for Arm, which have fewer registers. test_library.py has AVX2's instructions."""
    host = machine_code.host_target()
    other = machine_code.Target(host.name, host.triple, host.features, 40 - host.registers)
    for seed in range(12):
        draw = random.Random(seed)
        bench, batch, found = bench_of(*layer(draw)), draw.choice(BATCHES[2:]), []
        for target in (host, other):
            monkeypatch.setattr("rayfl.engine.compiled.kernels.library._host_target", lambda t=target: t)
            found.append(passes_of(bench, batch)[0])
        torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("layer", [*ACTIVATIONS, nn.MaxPool2d(2), nn.AvgPool2d(2)], ids=str)
def test_a_nan_is_passed_on(layer):
    bench = bench_of(lambda: chain(layer))
    for place in range(4):
        bench.federation.x[place, 1, place // 2, place % 2] = np.nan
    logits = engine_of(bench).logits(np.arange(5))[0]
    assert logits.isnan().all(1).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("dropout", [nn.Dropout(0.3), nn.Dropout2d(0.3)], ids=str)
def test_dropout_draws_fairly_and_its_gradient_has_the_same_mask(dropout, bounds_checks):
    bench = bench_of(lambda: chain(dropout), (40, 3, 3))
    engine, x = engine_of(bench), torch.ones(50, 40, 3, 3, requires_grad=True)
    body, _ = engine.part.graph(TRAINING).parts
    draws = Draws(5, 0), Draws(5, 0), Draws(5, 1), Draws(6, 0), Draws(5 + 2**32, 0)
    first, again, *others = (engine.kernels.tracked(body, {}, x, one, None).view_as(x) for one in draws)

    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert torch.equal(first, again)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert (first == first[:, :, :1, :1]).all() == isinstance(dropout, nn.Dropout2d)
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.03)
    for other in (*others, first.roll(1, 0), first.roll(1, 1)):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.09, abs=0.02)

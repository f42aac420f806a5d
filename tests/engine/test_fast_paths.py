"""Each shortcut against training without it, on random shapes. Every case checks that it was taken."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rayfl.core.penalties import proximal
from rayfl.core.uploads import Totals
from rayfl.engine import engine as engines
from rayfl.engine.cohort import colour_inputs, early_pooling, gradient_layout, layers, product
from rayfl.engine.cohort.fused import FusedLinear
from rayfl.engine.cohort.history import HistoryLinear
from tests.engine.support import Bench, Net, assert_alike, chain

decays = st.sampled_from([0, 0.2])
momenta = st.sampled_from([0, 0.9])


def sizes(largest):
    return st.lists(st.integers(1, largest), min_size=1, max_size=4).map(tuple)


def watching(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def compared(bench, method=lambda client: client.fit()):
    """`bench.agreed` without its trial of the model, whose forward passes would count as shortcuts taken."""
    clients = bench.run("cohort", method)
    assert_alike(clients, bench.run("loop", method))
    assert any(map(bench.changed, clients))
    return clients


def steps_of(clients):
    return max(client.steps for client in clients)


@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple),
    width=st.integers(1, 7),
    bias=st.booleans(),
    sizes=sizes(12),
    batch_size=st.integers(1, 6),
    decay=decays,
    momentum=momenta,
    rate=st.sampled_from([1, 0.3]),
)
def test_fused_steps(shape, width, bias, sizes, batch_size, decay, momentum, rate):
    def method(client):
        client.load({name: weight + client.index / 10 for name, weight in client.weights.items()})
        client.fit(rates={"body": rate})

    training = {"batch_size": batch_size, "weight_decay": decay, "momentum": momentum, "epochs": 3}
    bench = Bench(
        lambda: chain(nn.Linear(shape[-1], width, bias), nn.Tanh()),
        shape,
        sizes,
        training=training,
        context={"keeps_epochs": True},
    )
    with watching(FusedLinear, "step") as fused, watching(HistoryLinear, "step") as history:
        clients = compared(bench, method)
    assert fused.call_count >= 2 * steps_of(clients) or (history.called and len(sizes) == 1)


@given(
    widths=st.tuples(*[st.integers(60, 90)] * 3),
    bias=st.booleans(),
    sizes=sizes(9),
    batch_size=st.integers(1, 5),
    epochs=st.integers(1, 2),
    decay=decays,
    momentum=momenta,
    rate=st.sampled_from([1, 0.3]),
)
def test_steps_kept_as_a_history(widths, bias, sizes, batch_size, epochs, decay, momentum, rate):
    a, b, c = widths
    bench = Bench(
        lambda: chain(nn.Linear(a, b, bias), nn.Tanh(), nn.Linear(b, c), nn.Tanh()),
        (a,),
        sizes,
        training={"batch_size": batch_size, "epochs": epochs, "weight_decay": decay, "momentum": momentum},
        context={"keeps_epochs": True},
    )
    with watching(HistoryLinear, "step") as step:
        clients = compared(bench, lambda client: client.fit(rates={"0": rate}))
    assert step.call_count >= 2 * steps_of(clients)


@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple),
    widths=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    sizes=sizes(12),
    batch_size=st.integers(1, 6),
)
def test_a_product_with_its_gradients_written_out(shape, widths, sizes, batch_size):
    def model():
        return chain(nn.Linear(shape[-1], widths[0]), nn.Tanh(), nn.Linear(*widths))

    bench = Bench(model, shape, sizes, training={"batch_size": batch_size})
    with patch.object(product._Product, "backward", side_effect=product._Product.backward) as backward:
        clients = compared(bench, lambda client: client.fit(correction=proximal(client.weights, 0.1)))
    assert backward.call_count >= 3 * steps_of(clients)


def test_that_product_has_second_derivatives_too():
    factors = [torch.linspace(-1, 1, 24).double().view(2, -1, 4).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradgradcheck(product.matmul, factors)


@given(
    side=st.tuples(st.integers(3, 6), st.integers(3, 6)),
    width=st.integers(2, 5),
    activation=st.sampled_from([nn.ReLU, nn.GELU, nn.Identity]),
    averages=st.booleans(),
    sizes=sizes(9),
)
def test_a_gradient_is_copied_into_its_images_layout(side, width, activation, averages, sizes):
    def model():
        return chain(nn.Conv2d(2, width, 2), activation(), *[nn.AdaptiveAvgPool2d(1)] * averages)

    with patch.object(gradient_layout, "as_channels", side_effect=layers.as_channels) as copy:
        clients = compared(Bench(model, (2, *side), sizes))
    assert copy.call_count >= steps_of(clients)


def test_clients_that_start_from_different_weights_share_no_history():
    def method(client):
        client.fit(epochs=1)
        client.fit(epochs=1)

    with watching(HistoryLinear, "step") as history, watching(FusedLinear, "step") as fused:
        clients = compared(Bench(lambda: chain(nn.Linear(60, 60)), (60,)), method)
    assert (history.call_count, fused.call_count) == (steps_of(clients) / 2, steps_of(clients) * 3 / 2)


@given(
    sizes=sizes(9),
    batch_size=st.integers(1, 5),
    momentum=momenta,
    apart=st.booleans(),
    weights=st.lists(st.sampled_from([None, 0.5, 3]), min_size=4, max_size=4).filter(lambda w: w[0]),
)
def test_a_sum_taken_in_the_stacks(sizes, batch_size, momentum, apart, weights):
    """A client with no weight stands for one that diverged, and is left out."""

    def method(client):
        client.load({n: w + client.index / 10 for n, w in client.weights.items()} if apart else {})
        client.fit()
        client.send_weights(weight=weights[client.index] or 1)

    training = {"batch_size": batch_size, "momentum": momentum, "weight_decay": 0.1}
    bench, totals = Bench(lambda: chain(nn.Linear(60, 60), nn.Tanh()), (60,), sizes, training=training), {}
    for engine in ("cohort", "loop"):
        totals[engine] = Totals()
        with watching(HistoryLinear, "member") as member:
            for client in bench.run(engine, method):
                assert bool(client.uploads["weights"].stacks) == (engine == "cohort")
                if weights[client.index]:
                    totals[engine].add(client.index, "weights", client.uploads["weights"])
            totals[engine].settle()
        assert not member.called
    torch.testing.assert_close(*(total.results(bench.start) for total in totals.values()))


@given(
    side=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    channels=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    kernel=st.sampled_from([(3, 3), (3, 4), (5, 3)]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    spare=st.integers(0, 2),
    bias=st.booleans(),
    sizes=sizes(9),
)
def test_a_convolution_on_a_small_map(side, channels, kernel, stride, dilation, spare, bias, sizes):
    padding = tuple(dilation * (length // 2) + spare for length in kernel)

    def model():
        return chain(
            nn.Conv2d(2, channels[0], 1), nn.Conv2d(*channels, kernel, stride, padding, dilation, bias=bias)
        )

    with patch.object(layers, "map_is_small", return_value=True), watching(layers, "as_linear") as shortcut:
        clients = compared(Bench(model, (2, *side), sizes))
    assert shortcut.call_count >= 2 * steps_of(clients)


@pytest.mark.parametrize(
    ("side", "kernel", "is_small"), [(1, 3, True), (2, 3, True), (3, 3, False), (4, 5, False)]
)
def test_a_map_is_small_only_while_its_matrix_is(side, kernel, is_small):
    layer = nn.Conv2d(1, 1, kernel, padding=kernel // 2)
    assert layers.map_is_small(layer, torch.zeros(1, 1, 1, side, side)) == is_small


def test_an_edit_in_place_reaches_the_sum_though_the_weight_was_a_history():
    def method(client):
        client.fit()
        client.weights["0.weight"].zero_()
        client.send_weights(weight=1)

    for client in Bench(lambda: chain(nn.Linear(60, 60)), (60,)).run("cohort", method):
        assert not client.uploads["weights"].formed()["0.weight"].any()


@pytest.mark.parametrize(
    ("side", "kernel", "stride", "padding", "dilation"),
    [((6, 1), (4, 1), 2, 3, 2), ((1, 1), 1, 2, (2, 1), 2), ((2, 2), 1, 3, (0, 1), 3)],
)
def test_a_convolution_on_a_map_narrower_than_its_dilation(side, kernel, stride, padding, dilation):
    model = partial(chain, nn.Conv2d(10, 4, kernel, stride, padding, dilation))
    Bench(model, (10, *side), dtype=torch.float32).agreed(tolerance=1e-4)


@given(
    side=st.tuples(st.integers(4, 7), st.integers(4, 7)),
    channels=st.tuples(st.integers(1, 10), st.integers(1, 4)),
    kernel=st.tuples(st.integers(2, 4), st.integers(2, 4)),
    padding=st.tuples(st.integers(0, 4), st.integers(0, 2)),
    bias=st.booleans(),
    trained=st.sampled_from([(), ("0",)]),
    sizes=sizes(9),
)
def test_groups_of_few_channels_in_the_cpus_own_kernels(
    side, channels, kernel, padding, bias, trained, sizes
):
    def model():
        return chain(nn.Conv2d(2, channels[0], 1), nn.Conv2d(*channels, kernel, padding=padding, bias=bias))

    bench = Bench(model, (2, *side), sizes, dtype=torch.float32, training={"lr": 0.01})
    bench.agreed(lambda client: client.fit(*trained), tolerance=1e-4)


@given(
    side=st.tuples(st.integers(4, 7), st.integers(4, 7)),
    outputs=st.integers(1, 8),
    kernel=st.tuples(st.integers(2, 3), st.integers(2, 4)),
    stride=st.integers(1, 2),
    padding=st.integers(0, 2),
    is_first=st.booleans(),
    sizes=sizes(9).map(lambda sizes: (*sizes, 2, 5)),  # the shortcut is for two or more clients at once
)
def test_a_fourth_channel_for_colour(side, outputs, kernel, stride, padding, is_first, sizes):
    def model():
        return chain(*[nn.Conv2d(3, 3, 1)][is_first:], nn.Conv2d(3, outputs, kernel, stride, padding))

    bench = Bench(model, (3, *side), sizes, training={"lr": 0.01})
    with (
        patch.object(colour_inputs, "PAYS_ON_THIS_CPU", True),
        patch.object(layers, "with_fourth_channel", side_effect=layers.with_fourth_channel) as shortcut,
    ):
        compared(bench)
    assert shortcut.called


@given(
    side=st.integers(5, 9),
    width=st.integers(1, 5),
    pool=st.sampled_from([(2,), (3, 2, 1), (2, 1), (2, 2, 0, 1, False, True)]),
    rectifies=st.booleans(),
    reused=st.booleans(),
    sizes=sizes(9),
)
def test_pooling_goes_before_the_bias_and_relu(side, width, pool, rectifies, reused, sizes):
    def forward(net, x):
        x = net.conv(x)
        pooled = net.pool(x.relu() if rectifies else x).flatten(1)
        return net.fc(pooled + x.mean((1, 2, 3))[:, None] if reused else pooled)

    def model():
        return Net(forward, conv=nn.Conv2d(2, width, 2), pool=nn.MaxPool2d(*pool), fc=nn.LazyLinear(3))

    with patch.object(early_pooling, "conv2d", side_effect=layers.conv2d) as without_bias:
        compared(Bench(model, (2, side, side), sizes))
    assert without_bias.called != reused


@given(
    side=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    outputs=st.integers(1, 17),
    kernel=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    size=st.integers(1, 9),
)
def test_one_client_with_one_channel_in_the_cpus_own_kernels(side, outputs, kernel, stride, dilation, size):
    padding = tuple(dilation * (length // 2) for length in kernel)

    def model():
        return chain(nn.Conv2d(1, 1, 1), nn.Conv2d(1, outputs, kernel, stride, padding, dilation))

    Bench(model, (1, *side), (size,), dtype=torch.float32, training={"lr": 0.01}).agreed(tolerance=1e-4)


def test_a_convolution_of_one_channel_gives_channels_last():
    out = torch.conv2d(layers.as_channels(torch.ones(1, 2, 1, 6, 6)), torch.ones(4, 1, 3, 3))
    assert out.is_contiguous(memory_format=torch.channels_last)


def with_and_without_the_cache(bench, engine, method):
    """How many fits used the cache. They must end as they do on the whole model."""
    with watching(engines, "with_cached_inputs") as fit_tail:
        clients = bench.run(engine, method)
    with patch.object(type(bench.network), "tail", return_value=None):
        assert_alike(clients, bench.run("loop", method))
    assert all(map(bench.changed, clients))
    return sum(len(call.args[-1]) for call in fit_tail.call_args_list)


@given(
    engine=st.sampled_from(["cohort", "loop"]),
    side=st.integers(2, 5),
    channels=st.integers(1, 4),
    deep_head=st.booleans(),
    sizes=sizes(12),
    batch_size=st.integers(2, 6),
    optimizer=st.sampled_from([{}, {"momentum": 0.9}, {"optimizer": "adam", "lr": 0.01}]),
    mu=st.sampled_from([0, 1]),
)
def test_a_frozen_body_runs_once(engine, side, channels, deep_head, sizes, batch_size, optimizer, mu):
    def model():
        body = nn.Sequential(nn.Conv2d(2, channels, 2), nn.BatchNorm2d(channels), nn.Dropout(), nn.Flatten())
        head = chain(nn.LazyLinear(4), nn.BatchNorm1d(4, eps=0.1)) if deep_head else nn.LazyLinear(3)
        return nn.Sequential(body, head)

    def method(client):
        client.load({"0.1.running_mean": torch.full((channels,), client.index / 2)})  # a body of its own
        client.fit("head", correction=proximal(client.weights, mu))

    training = {"batch_size": batch_size, "weight_decay": 0.1} | optimizer
    bench = Bench(model, (2, side, side), sizes, "1", training=training, context={"keeps_epochs": True})
    assert with_and_without_the_cache(bench, engine, method) == len(sizes)


def tied_to_the_body():
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    return module


def two_layers(function):
    return lambda: Net(function, a=nn.Linear(3, 3), fc=nn.Linear(3, 3))


class MeanOverSteps(nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(0)


@pytest.mark.parametrize("engine", ["cohort", "loop"])
@pytest.mark.parametrize(
    ("model", "head"),
    [
        (two_layers(lambda net, x: net.fc(net.a(x)) + x), "fc"),
        (two_layers(lambda net, x: net.fc(net.a(net.fc(x)))), "fc"),
        (tied_to_the_body, "2"),
        (lambda: Net(lambda net, x: net.fc(torch.stack([x, x * x])), fc=MeanOverSteps(3, 3)), "fc"),
    ],
    ids=["more after the head", "head runs twice", "tied", "samples along another axis"],
)
def test_there_is_no_cache_where_the_heads_input_does_not_settle_the_output(engine, model, head):
    bench = Bench(model, (3,), head=head)
    assert with_and_without_the_cache(bench, engine, lambda client: client.fit("head")) == 0

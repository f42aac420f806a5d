"""The cohort engine against the loop engine, on models of sequences and on clients of unequal size."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from rayfl.engine.cohort.layers import Pass, dropout
from rayfl.engine.cohort.program import Program, stacked
from rayfl.models.adapters import AdaptedBlock, Bottleneck, Lora, MatrixLora
from rayfl.models.network import EVALUATION, TRAINING
from tests.engine.sequence_models import (
    LENGTH,
    ON_IDS,
    SEQUENCE_MODELS,
    WIDTH,
    WORDS,
    attention,
    bench_of,
    dot_product,
    encoder_layer,
    headed,
    ids,
    recurrent,
    table,
)
from tests.engine.support import Bench, assert_alike, chain

VECTORS = LENGTH, WIDTH


@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_a_model_trains_as_on_the_loop_engine(name):
    # The third client has one sample.
    bench_of(name, sizes=(7, 13, 1, 10), training={"momentum": 0.9, "weight_decay": 0.1}).agreed()


@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_a_client_trains_in_float32_as_it_does_alone_beside_one_that_is_nan(name):
    bench = bench_of(name, dtype=torch.float32, training={"epochs": 1, "lr": 0.01})

    def method(client):
        if client.index == 1:
            client.load({name: t * torch.nan for name, t in client.weights.items() if t.is_floating_point()})
        client.fit()

    first, spoilt, *others = bench.run("cohort", method)
    assert any(tensor.isnan().any() for tensor in spoilt.weights.values())
    assert_alike([first, *others], bench.run("loop", only=[0, 2, 3]), 1e-4)


@pytest.mark.parametrize("name", ["LSTM from given states", "GRU from given states", "padding_idx"])
def test_a_loss_may_take_a_second_derivative(name):
    def loss(step):
        value = step.task_loss(step.forward().logits)
        gradients = torch.autograd.grad(value, list(step.weights.values()), create_graph=True)
        return value + sum(gradient.square().sum() for gradient in gradients)

    bench_of(name, training={"epochs": 1}).agreed(lambda client: client.fit(loss=loss))


def test_the_row_of_padding_idx_gets_no_gradient():
    for client in (bench := bench_of("padding_idx")).agreed():
        moved = client.weights["words.weight"] != bench.start["words.weight"]
        assert not moved[0].any()
        assert moved[1:].any()


@pytest.mark.parametrize("wrong", [WORDS, -1])
def test_an_id_outside_the_table_fails_and_does_not_read_another_clients_row(wrong):
    bench = bench_of("embedding")
    bench.federation.x[bench.federation.train.of(3)[0], 0] = wrong  # a client in the middle of the stack
    with pytest.raises(IndexError, match="out of range"):
        bench.run("cohort")


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(WIDTH, 3, batch_first=True, bidirectional=True),
        lambda: nn.GRU(WIDTH, 3, batch_first=True),
        attention(),
        lambda: nn.Conv1d(LENGTH, 3, 2),
    ],
    ids=["LSTM", "GRU", "attention", "Conv1d"],
)
def test_a_layer_takes_a_single_sample_whose_batch_axis_was_squeezed_away(layer):
    def features(net, x):
        x = x.squeeze()
        if isinstance(net.layer, nn.Conv1d):
            return net.layer(x).flatten(-2)
        return net.layer(*[x] * (1 if isinstance(net.layer, nn.RNNBase) else 3))[0].flatten(-2)

    bench = Bench(headed(features, layer=layer), VECTORS, training={"epochs": 1, "batch_size": 1})
    assert bench.network.survey.smallest_batch == 1
    bench.agreed()


def adapted_encoder():
    encoder = nn.TransformerEncoder(encoder_layer(), 2)
    encoder.layers[0].linear1 = Lora(encoder.layers[0].linear1, 2, 1.0)
    encoder.layers[1] = AdaptedBlock(encoder.layers[1], Bottleneck(WIDTH, 2))
    return encoder


def test_adapters_inside_torchs_encoder_train():
    bench = Bench(headed(lambda net, x: net.encoder(x)[:, 0], encoder=adapted_encoder), VECTORS)
    adapters = {name for name in bench.start if "lora" in name or "adapter" in name}
    assert adapters
    assert adapters <= bench.changed(bench.agreed()[0])


def last_state(net, x):
    return net.layer(x)[0][:, -1]


def attended(net, x):
    return net.layer(x, x, x, need_weights=False)[0][:, 0]


WITH_MATRIX_LORA = {
    "LSTM": (lambda: nn.LSTM(WIDTH, 3, 2, batch_first=True, bidirectional=True), last_state),
    "GRU": (lambda: nn.GRU(WIDTH, 3, batch_first=True), last_state),
    "attention": (attention(), attended),
}


@pytest.mark.parametrize("name", WITH_MATRIX_LORA)
def test_lora_on_a_layers_matrices_trains(name):
    make, function = WITH_MATRIX_LORA[name]
    bench = Bench(headed(function, layer=lambda: MatrixLora(make(), 2, 3.0)), VECTORS)
    assert "layer.lora" in " ".join(bench.changed(bench.agreed()[0]))


DROPPING = {
    "LSTM": recurrent(nn.LSTM, num_layers=2, dropout=0.5),
    "attention": headed(lambda net, x: net.a(x, x, x)[0].flatten(1), a=attention(dropout=0.5)),
    "encoder layer": headed(lambda net, x: net.a(x).flatten(1), a=lambda: encoder_layer(dropout=0.5)),
    "Dropout1d": lambda: chain(nn.Conv1d(LENGTH, 8, 1), nn.Dropout1d(0.5)),
}


def logits_of_two(bench, mode, seeds):
    network, x = bench.network, bench.examples
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    with bench.typed():
        run = Pass(stacked(network.tensors(), 2), [len(x)] * 2, generators)
        return Program(network, mode)(run, x.expand(2, *x.shape)).logits


@pytest.mark.parametrize("name", DROPPING)
def test_dropout_inside_a_layer_draws_from_each_clients_generator_and_only_in_training(name):
    bench = Bench(DROPPING[name], VECTORS)
    assert bench.unsupported_reason() is None
    (first, second), (_, again) = (logits_of_two(bench, TRAINING, seeds) for seeds in [(0, 1), (2, 0)])
    assert not torch.allclose(first, second)
    torch.testing.assert_close(again, first)
    torch.testing.assert_close(*logits_of_two(bench, EVALUATION, (0, 1)))
    assert not Program(bench.network, EVALUATION).varies_with_batches


def test_a_dot_product_with_dropout_for_good_varies_in_evaluation_too():
    bench = Bench(dot_product(dropout_p=lambda x: 0.5), VECTORS)
    assert bench.unsupported_reason() is None
    assert not torch.allclose(*logits_of_two(bench, EVALUATION, (0, 1)))
    assert Program(bench.network, EVALUATION).varies_with_batches


def test_dropout_reaches_every_position_when_positions_come_first_and_are_as_many_as_the_samples():
    run = Pass({}, [2, 4], [torch.Generator().manual_seed(seed) for seed in (0, 1)])
    rates = (dropout(run, torch.ones(2, 4, 4, 200), 0.3, True) == 0).float().mean((2, 3))
    torch.testing.assert_close(rates, torch.full((2, 4), 0.3), atol=0.06, rtol=0)


def packed(net, x):
    lengths = (x != 0).sum(1)
    states = net.words(x.long())
    sequences = nn.utils.rnn.pack_padded_sequence(states, lengths, batch_first=True, enforce_sorted=False)
    return net.rnn(sequences)[1][-1]


def looked_up(**options):
    return headed(lambda net, x: net.words(x.long()).mean(1), words=table(**options))


def attending(make):
    return headed(lambda net, x: net.a(*[net.words(x.long())] * 3)[0].mean(1), words=table(), a=make)


def with_adapted_projection():
    layer = attention()()
    layer.out_proj = Lora(layer.out_proj, 2, 1.0)
    return layer


def running(make):
    return headed(lambda net, x: net.rnn(net.words(x.long()))[0][:, -1], words=table(), rnn=make)


class Warming(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return functional.relu(x) * min(1, 100 / self.steps)


FALLBACKS = {
    "max_norm": (looked_up(max_norm=1.0), "layer words (Embedding) rescales its rows in place"),
    "frequencies": (looked_up(scale_grad_by_freq=True), "scales its gradient by counts over the batch"),
    "sparse": (looked_up(sparse=True), "has a sparse gradient"),
    "learned key": (attending(attention(add_bias_kv=True)), "appends a learned key"),
    "key of zeros": (attending(attention(add_zero_attn=True)), "appends a key of zeros"),
    "adapted out_proj": (attending(with_adapted_projection), "has an out_proj with layers of its own"),
    "projection": (running(lambda: nn.LSTM(WIDTH, 3, proj_size=2)), "projects its hidden state"),
    "RNN": (running(lambda: nn.RNN(WIDTH, 3, batch_first=True)), "layer rnn (RNN) has no cohort rule"),
    "samples as positions": (running(lambda: nn.GRU(WIDTH, 3, bidirectional=True)), "rest of the batch"),
    "samples as positions, forwards": (running(lambda: nn.LSTM(WIDTH, 3)), "a batch in another order"),
    "packed": (headed(packed, words=table(), rnn=lambda: nn.GRU(WIDTH, 3)), "its forward pass cannot be"),
    "memory inside an encoder layer": (
        headed(
            lambda net, x: net.a(net.words(x.long())).mean(1),
            words=table(),
            a=lambda: encoder_layer(activation=Warming()),
        ),
        "changes the Python value a.activation.steps",
    ),
    "padding that the fast path zeroes": (
        headed(
            lambda net, x: net.encoder(net.words(x.long()), src_key_padding_mask=x == 0).mean(1),
            words=table(),
            encoder=lambda: nn.TransformerEncoder(encoder_layer(), 1),
        ),
        "PyTorch's fast path",
    ),
}


@pytest.mark.parametrize(("model", "reason"), FALLBACKS.values(), ids=FALLBACKS)
def test_what_has_no_rule_falls_back_with_its_reason(model, reason):
    assert reason in Bench(model, inputs=ids).unsupported_reason()


def test_a_row_wise_function_runs_once_for_the_whole_cohort_and_once_for_a_shared_batch():
    bench = Bench(ON_IDS["row-wise mask"], inputs=ids)
    network, x, shapes = bench.network, bench.examples, []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to and args[1] is torch.bool:
                shapes.append(tuple(args[0].shape))
            return func(*args, **(kwargs or {}))

    program = Program(network, EVALUATION)
    with Watching():
        own, shared = (
            program(Pass(stacked(network.tensors(), 3), [len(x)] * 3, ()), batches).logits
            for batches in (torch.stack([x] * 3), x.expand(3, *x.shape))
        )
    assert shapes == [(3 * len(x), LENGTH), (len(x), LENGTH)]
    torch.testing.assert_close(own, shared)

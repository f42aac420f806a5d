import random
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rayfl
from rayfl.engine.choice import EngineSettings, choose_engine
from tests.engine.support import Bench, Net, chain, mlp


def choose(bench, settings="auto", algorithm=None, participants=10, clients=100):
    with bench.typed():
        return choose_engine(
            EngineSettings.model_validate(settings),
            algorithm or rayfl.FedAvg(),
            bench.network,
            bench.federation,
            participants,
            clients,
            4,
        )


def two_layers(function, **parts):
    return lambda: Net(function, a=nn.Linear(5, 5), b=nn.Linear(5, 3), **parts)


def hooked():
    module = chain(nn.Linear(5, 5))
    module[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return module


def without_gradients(net, x):
    with torch.no_grad():
        x = net.a(x)
    return net.b(x)


def without_gradients_in_training(net, x):
    with torch.set_grad_enabled(not net.training):
        x = net.a(x)
    return net.b(net.drop(x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def rectified_in_passing(net, x):
    x = net.a(x)
    net.relu(x)
    return net.b(x)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += self.training
        return super().forward(x)


def sequence(layer):
    return lambda: chain(nn.Unflatten(1, (1, 5)), layer())


DEPENDS_ON_THE_BATCH = "its output for a sample depends on the rest of the batch"
DRAWS_IN_VMAP = r"its forward pass cannot be stacked \(vmap: called random operation.*\)"
DRAWS_OUTSIDE_DROPOUT = "it draws random numbers outside dropout"
SHARES_A_WRITE = "it changes a tensor in place that is also used elsewhere"
STOPS_GRADIENTS = "it stops gradients in a way that tracing does not see"

# Each model, and a pattern for the whole of its reason.
FALLBACKS = {
    "transposed": (
        sequence(lambda: nn.ConvTranspose1d(1, 2, 3)),
        r"layer 1 \(ConvTranspose1d\) has no cohort rule",
    ),
    "prelu": (lambda: chain(nn.Linear(5, 5), nn.PReLU()), r"layer 1 \(PReLU\) has no cohort rule"),
    "recurrent": (
        lambda: Net(lambda net, x: net.fc(net.rnn(x[None])[0][0]), rnn=nn.RNN(5, 4), fc=nn.Linear(4, 3)),
        r"layer rnn \(RNN\) has no cohort rule",
    ),
    "reflection": (
        lambda: chain(
            nn.Unflatten(1, (1, 1, 5)), nn.Conv2d(1, 1, (1, 3), padding=(0, 1), padding_mode="reflect")
        ),
        r"layer 1 \(Conv2d\) pads with reflect",
    ),
    "cumulative": (
        lambda: chain(nn.BatchNorm1d(5, momentum=None)),
        r"layer 0 \(BatchNorm1d\) keeps a cumulative average",
    ),
    "hook": (hooked, "0 has hooks"),
    "parametrized": (
        lambda: chain(nn.utils.parametrizations.weight_norm(nn.Linear(5, 5))),
        r"layer 0 \(ParametrizedLinear\) has no cohort rule",
    ),
    "control flow": (
        two_layers(lambda net, x: net.b(net.a(x) if x.sum() > 0 else x)),
        r"its forward pass cannot be traced \(.*control flow.*\)",
    ),
    "in place": (
        two_layers(lambda net, x: net.b(net.a(x).mul_(2))),
        "the model changes a tensor in place, with mul_",
    ),
    "in place, by a function": (
        two_layers(lambda net, x: net.b(torch.relu_(net.a(x)))),
        "the model changes a tensor in place, with relu_",
    ),
    "across the batch": (two_layers(lambda net, x: net.b(net.a(x - x.mean(0)))), DEPENDS_ON_THE_BATCH),
    "batch size": (
        two_layers(lambda net, x: net.b(net.a(x)) / x.size(0)),
        "in a trial, .* differed from the loop engine's",
    ),
    "noise": (two_layers(lambda net, x: net.b(net.a(x) + torch.randn_like(x))), DRAWS_IN_VMAP),
    "noise of a shape": (
        two_layers(lambda net, x: net.b(net.a(x) + torch.randn(x.shape))),
        DRAWS_OUTSIDE_DROPOUT,
    ),
    "coin": (
        two_layers(lambda net, x: net.b(net.a(x) if random.random() < 0.999 else x)),
        DRAWS_OUTSIDE_DROPOUT,
    ),
    "other dropout": (lambda: chain(nn.Linear(5, 5), nn.AlphaDropout()), DRAWS_IN_VMAP),
    "side effect": (two_layers(rectified_in_passing, relu=nn.ReLU(inplace=True)), SHARES_A_WRITE),
    "counter": (Counting, "its forward pass changes the tensor calls"),
    "no_grad": (two_layers(without_gradients), STOPS_GRADIENTS),
    "no_grad with dropout": (two_layers(without_gradients_in_training, drop=nn.Dropout()), STOPS_GRADIENTS),
    "own backward": (
        two_layers(lambda net, x: net.b(Reversed.apply(net.a(x)))),
        r"it has a backward pass of its own, in a torch\.autograd\.Function",
    ),
}


@pytest.mark.parametrize(("model", "reason"), FALLBACKS.values(), ids=FALLBACKS)
def test_a_model_that_cohorts_would_get_wrong_trains_on_the_loop_engine(model, reason):
    bench = Bench(model, (5,))
    refusal = rf"^engine: cohort cannot run this model: {reason}\. Use auto or loop\.$"
    with pytest.raises(rayfl.InputError, match=refusal):
        choose(bench, "cohort")
    settings, why = choose(bench)
    assert (settings.name, settings.cohort_size) == ("loop", 1)
    assert re.fullmatch(f"the model cannot run in cohorts: {reason}", why), why
    assert all(map(bench.changed, bench.run("loop")))


def test_activation_checkpointing_runs_in_cohorts_with_the_same_gradients():
    Bench(two_layers(lambda net, x: net.b(checkpoint(net.a, x, use_reentrant=False).tanh())), (5,)).agreed()


def test_trying_the_model_changes_neither_it_nor_the_callers_generator():
    bench = Bench(lambda: chain(nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Dropout(0.4)), (5,))
    examples, state = bench.examples.clone(), torch.get_rng_state()
    assert choose(bench)[0].name == "cohort"
    torch.testing.assert_close(
        (bench.network.read(), bench.examples), (bench.start, examples), rtol=0, atol=0
    )
    assert (bench.network.module[1].inplace, bench.network.module[2].p) == (True, 0.4)
    assert torch.equal(state, torch.get_rng_state())


def test_an_algorithm_can_ask_for_the_loop_engine_and_the_experiment_can_overrule_it():
    class Handmade(rayfl.FedAvg):
        needs_loop = "it has its own batch loop"

    bench = Bench(mlp)
    settings, reason = choose(bench, algorithm=Handmade(name="handmade"))
    assert (settings.name, reason) == (
        "loop",
        "handmade gains nothing from the other engines: it has its own batch loop",
    )
    settings, reason = choose(bench, "cohort", Handmade())
    assert (settings.name, reason) == ("cohort", "as the experiment asks")


@pytest.mark.parametrize(("participants", "size"), [(1, 1), (15, 8), (64, 32), (100, 25)])
def test_the_cohort_size_cuts_a_round_into_a_power_of_two(participants, size):
    assert choose(Bench(mlp), participants=participants)[0].cohort_size == size


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [({}, (2, 25)), ({"cohort_size": 9}, (9, 9)), ({"personal_cohort_size": 9}, (2, 9)), ("loop", (1, 1))],
)
def test_personal_cohorts_are_cut_from_all_the_clients_unless_a_size_is_given(settings, sizes):
    chosen, _ = choose(Bench(mlp), settings, participants=4, clients=100)
    assert (chosen.cohort_size, chosen.personal_cohort_size) == sizes


def test_a_large_model_gets_small_cohorts_unless_the_size_is_given():
    bench = Bench(lambda: chain(nn.Linear(5, 1200), nn.Linear(1200, 1200)), (5,))
    assert choose(bench, participants=64)[0].cohort_size == 2
    assert choose(bench, {"cohort_size": 9}, participants=64)[0].cohort_size == 9

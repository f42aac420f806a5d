import pytest
import torch
from torch import nn

import rayfl
from rayfl.core.methods import Method
from rayfl.core.tensors import Role
from rayfl.models.building import prepare_method
from tests.engine.support import CLASSES, Bench, Net, assert_alike, chain, normed
from tests.support import assert_same_bits


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(5, 3)
        self.first = nn.Linear(5, 5).requires_grad_(False)
        self.batch, self.layer = nn.BatchNorm1d(5), nn.LayerNorm(5)
        self.register_buffer("table", torch.ones(5), persistent=False)
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.register_buffer("hidden", torch.tensor([0, 0, 0, 0, -torch.inf]))

    def forward(self, x):
        if self.training:
            self.seen += len(x)
        return self.last((self.layer(self.batch(self.first(x * self.table))) + self.hidden).exp())


def test_every_tensor_has_a_role_and_a_group():
    bench = Bench(Assorted, (5,))
    layout = bench.network.layout
    assert {role: {name for name in layout.roles if layout.roles[name] is role} for role in Role} == {
        Role.PARAMETER: {
            f"{part}.{kind}" for part in ("last", "batch", "layer") for kind in ("weight", "bias")
        },
        Role.STATISTIC: {"batch.running_mean", "batch.running_var", "seen"},
        Role.COUNTER: {"batch.num_batches_tracked"},
        Role.FROZEN: {"first.weight", "first.bias", "table", "hidden"},
    }
    assert layout.select("head") == ("last.weight", "last.bias")  # the last to run, not the last declared
    assert set(layout.select("body")) == set(layout.select()) - set(layout.select("head"))
    assert layout.select("batchnorm") == layout.select("batch")
    assert layout.select("norm") == layout.select("batch", "layer")


def test_building_leaves_the_buffers_as_the_model_made_them():
    start, fresh = Bench(Assorted, (5,), dtype=torch.float32).start, dict(Assorted().named_buffers())
    assert all(torch.equal(start[name], fresh[name]) for name in start.keys() & fresh.keys())


def test_a_buffer_outside_the_state_dict_does_not_leak_from_client_to_client():
    assert [client.weights["seen"] for client in Bench(Assorted, (5,)).run("loop")] == [14, 26, 4, 20]


def one_layer(function):
    return lambda: Net(function, fc=nn.Linear(5, 3))


@pytest.mark.parametrize(
    ("model", "head", "message"),
    [
        (lambda: nn.Linear(4, 3), None, r"does not fit the data.*shape \(5,\).*RuntimeError: mat1"),
        (one_layer(lambda net, x: net.fc(x[:, :2])), None, r"RuntimeError at .*test_building.py, line \d+"),
        (lambda: nn.Linear(5, 7), None, r"logits of shape \(9, 3\), but it returned shape \(9, 7\)"),
        (one_layer(lambda net, x: (net.fc(x), x)), None, "but it returned tuple"),
        (one_layer(lambda net, x: (x, x) if net.training else net.fc(x)), None, "training mode it returns a"),
        (lambda: nn.Linear(5, 3).requires_grad_(False), None, "has no parameter to train"),
        (lambda: nn.Embedding(4, 3), None, r"as integers only if all its values are whole"),
        (lambda: nn.Bilinear(5, 5, 3), None, "takes input1, input2 in forward, but the data's inputs are x"),
        (lambda: chain(torch.jit.script(nn.Linear(5, 5))), None, "is or holds a TorchScript module"),
        (Assorted, "lats", "model.head: .* no submodule 'lats' .* Did you mean 'last'"),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_that_does_not_fit_is_refused(model, head, message):
    with pytest.raises(rayfl.InputError, match=message):
        Bench(model, (5,), head=head)


def test_a_slip_in_the_models_code_is_not_blamed_on_the_data():
    with pytest.raises(AttributeError, match="cf"):
        Bench(one_layer(lambda net, x: net.cf(x)), (5,))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_traced_layer_trains_as_the_plain_one_does():
    traced = Bench(lambda: chain(torch.jit.trace(nn.Linear(5, 4), torch.ones(2, 5))), (5,))
    assert_alike(traced.run("loop"), Bench(lambda: chain(nn.Linear(5, 4)), (5,)).run("loop"))


def prepare(bench, change):
    """Apply a method's `prepare` to the bench's network. Returns the method, and each tensor's new name."""

    class Changing(Method):
        _noted: object = None

        def prepare(self, model):
            self._noted = change(model)

    with bench.typed():
        method, bench.network, names = prepare_method(Changing(), bench.network, bench.examples, CLASSES, 0)
    bench.start = bench.network.read()
    return method, names


def add_neck(model):
    neck = nn.Sequential(nn.Linear(model.features, model.features), nn.BatchNorm1d(model.features))
    model.before_head(neck)
    model.group("neck", neck)
    return model.features


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.gain = layer.requires_grad_(False), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.layer(x) * self.gain


def adapt(model):
    layer = Adapted(model.module.get_submodule("0"))
    model.replace("0", layer)
    model.group("gains", layer.gain)


def test_a_layer_before_the_head_is_a_group_of_its_own_and_the_old_tensors_keep_their_values():
    bench = Bench(normed)
    original, start = bench.network, bench.start
    method, names = prepare(bench, add_neck)

    assert method._noted == 48
    assert_same_bits(original.read(), start)
    assert_same_bits({old: bench.start[new] for old, new in names.items()}, start)
    layout = bench.network.layout
    assert layout.select("head") == (names["4.weight"], names["4.bias"]) == ("4.head.weight", "4.head.bias")
    assert layout.select("body") == original.layout.select("body")
    assert layout.select("neck") == layout.select("4.neck")
    for client in bench.agreed(lambda client: client.fit("neck", update_statistics=False)):
        assert bench.changed(client) == set(layout.parameters("neck"))


def test_the_features_are_the_necks_output():
    bench = Bench(lambda: nn.Linear(5, 3), (5,))  # the whole model is its head
    prepare(bench, lambda model: model.before_head(nn.ReLU()))
    assert torch.equal(bench.network.forward(bench.examples).features, bench.examples.relu())


def test_a_replaced_layer_can_be_frozen_and_a_second_method_keeps_the_firsts_groups():
    bench = Bench(normed)
    prepare(bench, add_neck)
    bench.run("loop", lambda client: client.fit("head"))  # which must not leave the rest frozen
    _, names = prepare(bench, adapt)

    layout = bench.network.layout
    assert layout.roles[names["0.weight"]] is Role.FROZEN
    assert layout.select("gains") == ("0.gain",)
    assert layout.parameters("body") == ("1.weight", "1.bias")
    assert layout.select("neck") == layout.select("4.neck")
    assert all(bench.changed(client) >= {"0.gain", "4.neck.0.weight"} for client in bench.agreed())


def test_new_tensors_follow_the_seed():
    first, second = Bench(normed), Bench(normed)
    prepare(first, add_neck)
    torch.rand(1)
    prepare(second, add_neck)
    assert_same_bits(first.start, second.start)


def test_a_method_that_needs_a_vector_of_features_says_so():
    bench = Bench(lambda: nn.Sequential(nn.Conv2d(2, 3, 6), nn.Flatten()))
    with pytest.raises(rayfl.InputError, match=r"'0' takes the shape \(2, 6, 6\). It needs a classifier"):
        prepare(bench, add_neck)


def test_a_group_must_be_in_the_model():
    with pytest.raises(rayfl.RunError, match="part of the group 'stray' is not in the model"):
        prepare(Bench(chain), lambda model: model.group("stray", nn.Linear(1, 1)))

"""The cohort engine against the loop engine, model by model, on clients of unequal size."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from rayfl.models import MODELS
from tests.engine.support import IMAGE, Bench, Net, assert_alike, chain

OPTIONS = {
    "mlp": [{"hidden": [8, 6], "norm": norm} for norm in (None, "batch", "layer")] + [{"hidden": []}],
    "cnn": [{"channels": [3, 4], "hidden": [6], "norm": norm} for norm in (None, "batch", "group")],
    "resnet8": [{"width": 4}, {"width": 4, "norm": "group", "stem": "cifar"}],
    "resnet10": [{"width": 4, "stem": "cifar"}],
    "resnet18": [{"width": 2, "stem": "cifar"}],
    "timm": [],  # another library's models
    "torchvision": [],
    "lstm": [],  # these two take token ids, and have tests of their own
    "transformer": [],
    "hf": [],  # it runs on the loop engine
}
BUILT_IN = [{"name": name, **options} for name in MODELS.entries for options in OPTIONS.get(name, [{}])]


@pytest.mark.parametrize("model", BUILT_IN, ids=lambda model: "-".join(map(str, model.values())))
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 1e-3)])
def test_built_in_models(model, dtype, tolerance):
    training = {"epochs": 1, "batch_size": 8, "lr": 0.01}
    bench = Bench(MODELS.parse(model), (2, 12, 12), (7, 13, 16), dtype=dtype, training=training)
    bench.agreed(tolerance=tolerance)


def tied():
    first, second = nn.Linear(5, 5), nn.Linear(5, 5)
    second.weight = first.weight
    return chain(first, nn.Tanh(), second)


def reused():
    layer, norm = nn.Linear(5, 5), nn.BatchNorm1d(5)
    return chain(layer, norm, nn.Tanh(), layer, norm)


def with_buffer(function, value, persistent=True):
    net = Net(function, a=nn.Linear(5, 5), b=nn.Linear(5, 3))
    net.register_buffer("value", value, persistent)
    return net


def residual(net, x):
    inner = net.norm(net.conv(x))
    inner += x
    return net.fc(functional.relu(inner, inplace=True).mean((2, 3)))


def functional_forms(net, x):
    x = functional.max_pool2d(functional.relu(functional.conv2d(x, net.kernel, padding=1)), 2)
    x = functional.adaptive_avg_pool2d(functional.avg_pool2d(functional.gelu(x), 2, 1), 2)
    return functional.log_softmax(net.fc(functional.layer_norm(torch.flatten(x, 1), (12,))), dim=1)


def attention(net, x):
    query, key, value = net.qkv(x).chunk(3, dim=-1)
    mixed = torch.softmax(query @ key.transpose(1, 2) / x.shape[-1] ** 0.5, -1) @ value
    return net.fc(net.norm(x + mixed + net.position)[:, 0])


def unused_branch(net, x):
    net.aside(x)
    return net.fc(x)


IMAGES = {
    "strided": lambda: chain(nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=(1, 0))),
    "grouped": lambda: chain(
        nn.Conv2d(2, 4, 3, groups=2), nn.ELU(), nn.Conv2d(4, 4, 3, groups=4, bias=False)
    ),
    "dilated": lambda: chain(nn.Conv2d(2, 3, 3, dilation=2, padding="same")),
    "one channel": lambda: chain(nn.Conv2d(2, 1, 1), nn.BatchNorm2d(1), nn.Tanh(), nn.Conv2d(1, 2, 6)),
    "batchnorm first": lambda: chain(nn.BatchNorm2d(2, momentum=0.3, eps=0.1), nn.Conv2d(2, 2, 3)),
    "bare batchnorm": lambda: chain(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, affine=False)),
    "untracked batchnorm": lambda: chain(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, track_running_stats=False)),
    "groupnorm": lambda: chain(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.GroupNorm(1, 4, affine=False)),
    "layernorm": lambda: chain(nn.Conv2d(2, 3, 3), nn.LayerNorm((3, 4, 4)), nn.LayerNorm(4, bias=False)),
    "instancenorm": lambda: chain(nn.Conv2d(2, 3, 3), nn.InstanceNorm2d(3)),
    "max pools": lambda: chain(
        nn.Conv2d(2, 3, 1), nn.ReLU(True), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveMaxPool2d((3, 2))
    ),
    "mean pools": lambda: chain(
        nn.Conv2d(2, 3, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AdaptiveAvgPool2d((2, 1))
    ),
    "residual": lambda: Net(
        residual, conv=nn.Conv2d(2, 2, 3, padding=1), norm=nn.BatchNorm2d(2), fc=nn.Linear(2, 3)
    ),
    "concatenated": lambda: Net(
        lambda net, x: net.fc(torch.cat([net.conv(x).sigmoid(), x], 1).flatten(1)),
        conv=nn.Conv2d(2, 1, 1),
        fc=nn.Linear(108, 3),
    ),
    "functional": lambda: Net(
        functional_forms, kernel=nn.Parameter(torch.randn(3, 2, 3, 3)), fc=nn.Linear(12, 3)
    ),
    "view and size": lambda: Net(
        lambda net, x: net.fc(net.conv(x).view(x.size(0), -1).view(-1, 48).reshape(x.shape[0], x.dim() * 12)),
        conv=nn.Conv2d(2, 3, 3),
        fc=nn.Linear(48, 3),
    ),
    "convolution as head": lambda: nn.Sequential(nn.Conv2d(2, 3, 6), nn.Flatten()),
}
VECTORS = {
    "one layer": lambda: nn.Linear(5, 3),
    "batchnorm": lambda: chain(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.LeakyReLU(0.2)),
    "groupnorm": lambda: chain(nn.Linear(5, 6, bias=False), nn.GroupNorm(2, 6), nn.SiLU()),
    "tied": tied,
    "reused": reused,
    "frozen": lambda: chain(nn.Linear(5, 4), nn.Linear(4, 4).requires_grad_(False), nn.Tanh()),
    "weight read directly": lambda: Net(
        lambda net, x: net.fc(net.a(x).tanh() @ net.a.weight), a=nn.Linear(5, 4), fc=nn.Linear(5, 3)
    ),
    "learned scale": lambda: Net(
        lambda net, x: net.fc(x) * net.scale.exp() / 2,
        scale=nn.Parameter(torch.tensor(0.5)),
        fc=nn.Linear(5, 3),
    ),
    "detached": lambda: Net(lambda net, x: net.b(net.a(x).detach()), a=nn.Linear(5, 4), b=nn.Linear(4, 3)),
    "unused branch": lambda: Net(unused_branch, aside=nn.Linear(5, 2), fc=nn.Linear(5, 3)),
    "constant": lambda: Net(lambda net, x: net.fc(x * torch.arange(5)), fc=nn.Linear(5, 3)),
    "buffer": lambda: with_buffer(lambda net, x: net.b(net.a(x) - net.value), torch.randn(5)),
    "unsaved buffer": lambda: with_buffer(lambda net, x: net.b(net.a(x) * net.value), torch.randn(5), False),
    "boolean buffer": lambda: with_buffer(
        lambda net, x: net.b(net.a(x).masked_fill(net.value, 0)), torch.arange(5) < 2
    ),
    "branch on the mode": lambda: Net(
        lambda net, x: net.fc(2 * x if net.training else x), fc=nn.Linear(5, 3)
    ),
}
SEQUENCES = {
    "linear": lambda: chain(nn.Linear(5, 6), nn.GELU(), nn.LayerNorm(6)),
    "batchnorm": lambda: chain(nn.Linear(5, 6), nn.BatchNorm1d(4)),
    "attention": lambda: Net(
        attention,
        qkv=nn.Linear(5, 15),
        position=nn.Parameter(torch.randn(4, 5)),
        norm=nn.LayerNorm(5),
        fc=nn.Linear(5, 3),
    ),
    "folded into the batch": lambda: Net(
        lambda net, x: net.fc(net.wide(net.a(x.reshape(-1, 5))).tanh().view(x.size(0), -1)),
        a=nn.Linear(5, 64),
        wide=nn.Linear(64, 64),
        fc=nn.Linear(256, 3),
    ),
}
WRITTEN = [
    pytest.param(model, shape, id=f"{len(shape)}d {name}")
    for shape, models in {IMAGE: IMAGES, (5,): VECTORS, (4, 5): SEQUENCES}.items()
    for name, model in models.items()
]


@pytest.mark.parametrize(("model", "shape"), WRITTEN)
@pytest.mark.parametrize("training", [{"weight_decay": 0.1}, {"momentum": 0.9, "weight_decay": 0.1}], ids=len)
def test_written_models(model, shape, training):
    Bench(model, shape, training=training).agreed()


@pytest.mark.parametrize(("model", "shape"), WRITTEN)
def test_a_client_trains_in_float32_as_it_does_alone_beside_one_that_is_nan(model, shape):
    bench = Bench(model, shape, dtype=torch.float32, training={"epochs": 1, "lr": 0.01})
    bench.federation.x[bench.federation.train.of(1)] = float("nan")
    first, spoilt, *others = bench.run("cohort")
    assert any(tensor.isnan().any() for tensor in spoilt.weights.values())
    assert_alike([first, *others], bench.run("loop", only=[0, 2, 3]), 1e-4)


def test_frozen_weights_stay_out_of_a_clients_weights_and_never_change():
    bench = Bench(VECTORS["frozen"], (5,), training={"weight_decay": 0.1})
    frozen = bench.network.module[1].weight.clone()
    for client in bench.agreed():
        assert client.weights.keys() == bench.changed(client) == {"0.weight", "0.bias", "4.weight", "4.bias"}
    assert torch.equal(bench.network.module[1].weight, frozen)


def test_tied_weights_are_one_tensor():
    for client in Bench(tied, (5,)).agreed():
        assert "2.weight" not in client.weights


def features_under(dropout, engine, shape=(500,), only=None, train=True):
    """For each client, what `dropout` makes of a batch of ones, in each of two steps."""
    bench = Bench(
        lambda: Net(lambda net, x: net.fc(net.drop(x).flatten(1)), drop=dropout, fc=nn.LazyLinear(3)),
        shape,
        sizes=(6, 8, 5),
        training={"batch_size": 8},
    )
    assert bench.unsupported_reason() is None

    def method(client):
        def loss(step):
            output = step.forward(torch.ones_like(step.x), train=train)
            seen.append(output.features)
            return step.task_loss(output.logits)

        seen = []
        client.fit(loss=loss)
        client.state["seen"] = torch.stack(seen)

    return [client.state["seen"] for client in bench.run(engine, method, only)]


DROPOUTS = [nn.Dropout(0.3), Net(lambda net, x: functional.dropout(x, 0.3, training=net.training))]


@pytest.mark.parametrize("engine", ["cohort", "loop"])
@pytest.mark.parametrize("dropout", DROPOUTS, ids=["layer", "function"])
def test_dropout_has_its_rate_and_is_independent_across_clients_steps_and_samples(dropout, engine):
    clients = features_under(dropout, engine)
    for seen in clients:
        assert seen.unique().tolist() == pytest.approx([0, 1 / 0.7])
        assert float((seen == 0).double().mean()) == pytest.approx(0.3, abs=0.03)
    rows = torch.cat([seen.flatten(0, 1) for seen in clients])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.2
    assert all((seen == 1).all() for seen in features_under(dropout, engine, train=False))


@pytest.mark.parametrize("engine", ["cohort", "loop"])
def test_a_clients_dropout_does_not_depend_on_its_mates(engine):
    [alone] = features_under(nn.Dropout(0.3), engine, only=[2])
    assert torch.equal(alone, features_under(nn.Dropout(0.3), engine)[2])


def test_dropout2d_drops_whole_channels():
    channels = features_under(nn.Dropout2d(0.5), "cohort", shape=(100, 2, 2))[0].view(-1, 4)
    assert (channels == channels[:, :1]).all()
    assert float((channels == 0).double().mean()) == pytest.approx(0.5, abs=0.05)


def test_dropout_does_not_turn_padding_into_zeros_that_a_model_divides_by():
    def forward(net, x):
        x = net.drop(net.a(x))
        return net.b(x / x.norm(dim=1, keepdim=True))

    bench = Bench(lambda: Net(forward, a=nn.Linear(5, 40), drop=nn.Dropout(0.1), b=nn.Linear(40, 3)), (5,))
    assert bench.unsupported_reason() is None
    assert all(tensor.isfinite().all() for c in bench.run("cohort") for tensor in c.weights.values())

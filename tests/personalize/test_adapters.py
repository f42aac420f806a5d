"""LoRA, Adapter and adapt."""

import pytest
import torch
from torch import nn

import rayfl
from rayfl.models.adapters import Lora
from rayfl.models.building import prepare_method
from rayfl.personalize import PERSONALIZERS
from tests.engine.support import CLASSES, Bench, Net, chain
from tests.support import Simulation, assert_close, small

VIT = {
    "model": {"name": "timm", "backbone": "test_vit", "pretrained": False, "size": 160},
    "data.source.samples": 80,
    "data.partition": {"name": "iid", "clients": 5},
    "engine.name": "loop",
}


def changed(client, start):
    return {name for name, weight in client.weights.items() if not torch.equal(weight, start[name])}


@pytest.mark.parametrize(("name", "group"), [("lora", "lora"), ("adapter", "adapters")])
def test_only_the_added_tensors_and_the_head_train(name, group, personalized):
    client, start = personalized({"name": name})
    assert changed(client, start) == set(client.layout.select(group, "head"))


def test_lora_adds_a_low_rank_matrix_to_a_flattened_kernel():
    torch.manual_seed(0)
    layer, x = Lora(nn.Conv2d(3, 5, 3, stride=2, padding=1), rank=2, scale=0.5), torch.randn(2, 3, 7, 7)
    down, up = layer.lora[0]
    nn.init.normal_(up.weight)
    weight = layer.base.weight + 0.5 * (up.weight.flatten(1) @ down.weight.flatten(1)).view(5, 3, 3, 3)
    assert_close(layer(x), nn.functional.conv2d(x, weight, layer.base.bias, 2, 1))


def test_lora_leaves_the_keys_of_a_fused_projection_alone():
    layer, x = Lora(nn.Linear(4, 12), rank=2, scale=1, qkv=True), torch.ones(1, 4)
    for _, up in layer.lora:
        nn.init.ones_(up.weight)
    assert (layer(x) != layer.base(x))[0].tolist() == [True] * 4 + [False] * 4 + [True] * 4


def test_a_transformer_gets_lora_in_its_attention_and_an_adapter_after_each_block():
    stages = Simulation.of(small(VIT, personalize=["lora", "adapter"])).job.personalizations
    blocks = [f"body.1.blocks.{n}" for n in range(len(stages["lora"].network.module.body[1].blocks))]
    lora, adapters = (
        stages[a].network.layout.select(b) for a, b in (("lora", "lora"), ("adapter", "adapters"))
    )
    assert {name.partition(".lora.")[0] for name in lora} == {f"{block}.attn.qkv" for block in blocks}
    assert {name.partition(".adapter.")[0] for name in adapters} == set(blocks)


def encoder(batch_first=True):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first)


def padded(net, x):
    return net.encoder(x, src_key_padding_mask=(torch.arange(5) > 3).expand(len(x), 5))[:, 0]


def stacked_convolutions():
    layers = nn.Sequential(nn.Conv1d(5, 4, 3), nn.Tanh(), nn.Conv1d(4, 4, 3, padding="same"))
    return Net(lambda net, x: net.layers(x), layers=layers)


FEED_FORWARD = {"0.encoder.layers.0.linear1", "0.encoder.layers.0.linear2"}
# For samples of shape (5, 8): a body, the layers that lora changes, and where the adapter goes.
BODIES = {
    "transformer": (
        lambda: Net(lambda net, x: net.encoder(x), encoder=encoder()),
        FEED_FORWARD,
        "0.encoder.layers.0.adapter",
    ),
    "padding mask": (lambda: Net(padded, encoder=encoder()), FEED_FORWARD, "0.encoder.layers.0.adapter"),
    "tokens first": (
        lambda: Net(lambda net, x: net.encoder(x.transpose(0, 1)).mean(0), encoder=encoder(False)),
        FEED_FORWARD | {"0.encoder.layers.0.self_attn.out_proj"},
        "2.neck",
    ),
    "conv1d": (stacked_convolutions, {"0.layers.0", "0.layers.2"}, "2.neck"),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 4, 3)), {"0"}, "2.neck"),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("name", "group"), [("lora", "lora"), ("adapter", "adapters")])
@pytest.mark.parametrize("body", BODIES)
def test_the_added_tensors_start_as_no_change_and_then_count_in_evaluation(body, name, group):
    build, layers, place = BODIES[body]
    bench = Bench(lambda: chain(build()), (5, 8), dtype=torch.float32)
    x, before = bench.examples, bench.network.module.eval()(bench.examples)
    _, network, _ = prepare_method(PERSONALIZERS.parse(name), bench.network, x, CLASSES, 0)
    bench.network, bench.start, added = network, network.read(), network.layout.select(group)
    if name == "lora":
        assert {tensor.partition(".lora.")[0] for tensor in added} == layers
    else:
        assert {tensor.rsplit(".", 2)[0] for tensor in added} == {place}
    assert_close(network.module.eval()(x), before)

    [client] = bench.run("loop", lambda client: client.fit(group), only=[1])
    assert bench.changed(client) == set(added)
    network.load(client.weights)
    with torch.no_grad():  # torch's transformer then takes a fast path, which calls none of its layers
        scored = network.module.eval()(x)
    assert_close(scored, network.module.train()(x))
    assert not scored.allclose(before, atol=1e-3)


def test_both_personalize_torchs_own_transformer(tmp_path, run):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(classes):\n"
        "    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)\n"
        "    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(40, classes))\n"
    )
    methods = [{"name": name, "epochs": 2} for name in ("lora", "adapter", "lp")]
    changes = {"data.source.features": [5, 8], "model": f"{tmp_path}/net.py:net"}
    results = run(small(changes, rounds=1, personalize=methods)).results
    assert len({scores["test"]["loss"] for scores in results.values()}) == 4


def test_lora_says_which_layers_it_takes():
    bench = Bench(lambda: chain(nn.Conv1d(5, 5, 3, groups=5)), (5, 8), dtype=torch.float32)
    with pytest.raises(rayfl.InputError, match="a Linear layer or an ungrouped Conv1d, Conv2d or Conv3d"):
        prepare_method(PERSONALIZERS.parse("lora"), bench.network, bench.examples, CLASSES, 0)


def test_lora_names_a_layer_that_is_not_there():
    with pytest.raises(rayfl.InputError, match=r"'body.55' that lora can change. Did you mean 'body.5'"):
        Simulation.of(small(personalize={"name": "lora", "layers": "body.55"}))


@pytest.mark.parametrize(
    ("algorithm", "group"), [("fedpft", "prompts"), ("fedper", "head"), ("fedbn", "batchnorm")]
)
def test_adapt_trains_just_the_private_part(algorithm, group, personalized):
    client, start = personalized({"name": "adapt"}, {"algorithm": algorithm})
    assert changed(client, start) == set(client.layout.select(group))

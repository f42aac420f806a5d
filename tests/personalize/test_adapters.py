"""LoRA, Adapter and adapt."""

import pytest
import torch
from torch import nn

import rayfl
from rayfl.models.adapters import Lora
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


def test_lora_names_a_layer_that_is_not_there():
    with pytest.raises(rayfl.InputError, match=r"no linear or conv layer 'body.55'. Did you mean 'body.5'"):
        Simulation.of(small(personalize={"name": "lora", "layers": "body.55"}))


@pytest.mark.parametrize(
    ("algorithm", "group"), [("fedpft", "prompts"), ("fedper", "head"), ("fedbn", "batchnorm")]
)
def test_adapt_trains_just_the_private_part(algorithm, group, personalized):
    client, start = personalized({"name": "adapt"}, {"algorithm": algorithm})
    assert changed(client, start) == set(client.layout.select(group))

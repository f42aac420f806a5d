import pytest
import torch

import rayfl
from rayfl.models import MODELS
from rayfl.models.building import build_network


def network(model, shape, seed=0):
    return build_network(MODELS.parse(model), torch.ones(3, *shape), 10, seed)


@pytest.mark.parametrize(
    ("name", "shape", "body", "head"),
    [
        ("resnet8", (3, 32, 32), 1_232_704, 2_570),
        ("resnet10", (3, 32, 32), 4_905_792, 5_130),
        ("resnet18", (3, 32, 32), 11_176_512, 5_130),
        ("lenet", (1, 28, 28), 60_856, 850),
        ("mlp", (1, 28, 28), 197_200, 2_010),
    ],
)
def test_parameter_counts(name, shape, body, head):
    built = network(name, shape)
    tensors = built.tensors()
    counts = [sum(tensors[n].numel() for n in built.layout.parameters(part)) for part in ("body", "head")]
    assert counts == [body, head]


@pytest.mark.parametrize("shape", [(1, 12, 12), (3, 13, 35), (2, 33, 32)])
@pytest.mark.parametrize("model", ["mlp", "lenet", "cnn", {"name": "resnet8", "width": 3, "norm": "group"}])
def test_models_follow_the_shape_of_the_data(model, shape):
    assert network(model, shape).forward(torch.ones(2, *shape)).logits.shape == (2, 10)


@pytest.mark.parametrize(("name", "shape"), [("lenet", (1, 8, 8)), ("cnn", (1, 3, 9)), ("resnet8", (32,))])
def test_a_model_says_which_images_it_needs(name, shape):
    with pytest.raises(rayfl.InputError, match=f"model: {name} needs images .* Try mlp"):
        network(name, shape)


def test_initial_weights_follow_the_seed_and_leave_the_callers_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (network("mlp", (4,), seed).read()["head.weight"] for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())

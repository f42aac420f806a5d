import pytest
import torch
from torch import nn
from torch.func import functional_call

import rayfl
from rayfl.models import MODELS
from rayfl.models.neurons import find_neurons
from tests.support import assert_close

SHAPE = (3, 8, 8)


def build(**options):
    torch.manual_seed(0)
    module = MODELS.parse(options).build(SHAPE, 4).eval()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.bias)
    return module


def masked(module, neurons, z, rows):
    masks = neurons.masks(z, rows)
    weights = {name: weight * masks[name] for name, weight in module.named_parameters() if name in masks}
    return functional_call(module, weights, torch.linspace(-3, 3, 384).sin().view(2, *SHAPE))


@pytest.mark.parametrize("rows", [True, False])
@pytest.mark.parametrize("norm", [None, "batch"])
def test_a_masked_cnn_is_the_smaller_one_with_the_neurons_cut_out(norm, rows):
    module, smaller = (
        build(name="cnn", channels=c, hidden=h, norm=norm) for c, h in (([4, 6], [5]), ([2, 3], [4]))
    )
    neurons, z = find_neurons(module, SHAPE), torch.tensor([1.0, 0, 0, 1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 1])
    first, second, hidden = (part.bool() for part in z.split([4, 6, 5]))
    outputs = {2: first, 3: second}
    cut = {}
    for name, tensor in module.state_dict().items():
        target = smaller.state_dict()[name].shape
        if name.startswith("head"):
            cut[name] = tensor[:, hidden] if tensor.dim() == 2 else tensor
        elif tensor.dim():
            tensor = tensor[outputs.get(target[0], hidden)]
            columns = {4: first, 24: second.repeat_interleave(4)}
            cut[name] = tensor[:, columns[tensor.shape[1]]] if tensor.shape != target else tensor
    smaller.load_state_dict(cut, strict=False)
    assert_close(
        masked(module, neurons, z, rows), smaller(torch.linspace(-3, 3, 384).sin().view(2, *SHAPE)), 1e-6
    )


def test_gating_weights_gives_2z_times_the_gradient_of_gating_activations():
    module = build(name="mlp", hidden=[6, 5])
    neurons, z = (
        find_neurons(module, SHAPE),
        torch.tensor([1.0, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1], requires_grad=True),
    )
    by_weights, by_activations = (
        torch.autograd.grad(masked(module, neurons, z, rows).square().sum(), z)[0] for rows in (True, False)
    )
    assert_close(by_weights, 2 * z * by_activations)
    assert by_activations[z == 0].any()
    assert neurons.is_plain


def test_the_papers_cnn():
    module = MODELS.parse({"name": "cnn", "channels": [32, 64, 128], "hidden": []}).build((3, 32, 32), 20)
    assert sum(parameter.numel() for parameter in module.parameters()) == 134_228
    assert find_neurons(module, (3, 32, 32)).sizes == [32, 64, 128]


def test_a_residual_network_masks_only_inside_its_blocks():
    neurons = find_neurons(build(name="resnet8", width=4), SHAPE)
    assert [(layer.writers, layer.readers) for layer in neurons.layers] == [
        ([f"body.{block}.conv1", f"body.{block}.norm1"], [f"body.{block}.conv2"]) for block in (4, 5, 6)
    ]
    assert not neurons.is_plain


def test_a_stream_has_one_mask_for_all_that_touch_it():
    neurons = find_neurons(build(name="resnet8", width=4), SHAPE, streams=True)
    first, _, last = (layer for layer in neurons.layers if layer.is_stream)
    assert set(first.writers) == {"body.0", "body.1", "body.4.conv2", "body.4.norm2"}
    assert set(first.readers) == {"body.4.conv1", "body.5.conv1", "body.5.shortcut.0"}
    assert last.readers == ["head"]


def test_under_groupnorm_a_whole_group_is_one_neuron():
    neurons = find_neurons(build(name="cnn", channels=[6], hidden=[], norm="group"), SHAPE)
    assert neurons.masks(torch.tensor([1, 0]))["body.1.weight"].tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("middle", "message", "dense"),
    [
        (nn.Conv2d(4, 4, 1, groups=2), r"layer 1 \(Conv2d\) has no mask rule.*dense: \[1\]", "1"),
        (nn.LayerNorm(8), r"layer 1 \(LayerNorm\) has no mask rule", "1"),
        (nn.Softmax(1), r"layer 0 have no mask rule, since they pass through Softmax.*dense: \[0\]", "0"),
    ],
)
def test_a_layer_with_no_rule_is_refused_by_name_unless_marked_dense(middle, message, dense):
    module = nn.Sequential(
        nn.Conv2d(3, 4, 1),
        middle,
        nn.Flatten(),
        nn.Linear(256, 7),
        nn.ReLU(),
        nn.Linear(7, 4),
        nn.LogSoftmax(1),
    )
    with pytest.raises(rayfl.InputError, match=message):
        find_neurons(module, SHAPE)
    assert find_neurons(module, SHAPE, dense=[dense]).sizes == [7]


def test_a_model_with_no_hidden_layer_is_refused():
    with pytest.raises(rayfl.InputError, match="no hidden neurons"):
        find_neurons(build(name="mlp", hidden=[]), SHAPE)

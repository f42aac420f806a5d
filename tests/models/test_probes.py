"""A likely slip in the user's own model gets a caution, and an ordinary model gets none."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import rayfl
from rayfl.models.probes import likely_slips
from tests.engine.support import CLASSES, Bench, Net, chain
from tests.support import assert_same_bits, small

SEQUENCE = (5, 4)


def slips(model, shape=SEQUENCE, **options):
    """The cautions. Looking for them must leave the model and the random numbers as they were."""
    bench = Bench(model, shape, dtype=torch.float32, **options)
    state = torch.get_rng_state()
    found = likely_slips(bench.network, bench.examples)
    assert_same_bits(bench.network.read(), bench.start)
    assert_same_bits(torch.get_rng_state(), state)
    return found


def ending(function, outputs=CLASSES, **parts):
    return lambda: Net(lambda net, x: function(net, net.fc(x.flatten(1))), fc=nn.Linear(20, outputs), **parts)


def recurrent(batch_first):
    lstm = nn.LSTM(4, 6, 2, dropout=0.2, batch_first=batch_first)
    return Net(lambda net, x: net.fc(net.lstm(x)[0][:, -1]), lstm=lstm, fc=nn.Linear(6, CLASSES))


def transformer(batch_first):
    return chain(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first), 1))


def zeroed(module):
    nn.init.zeros_(module.fc.weight)
    return module


def counting(net, h):
    net.steps += 1
    return h * min(net.steps, 10)


def keeping(net, h):
    net.last_output = h
    return h


SLIPS = {
    "softmax": (
        lambda: nn.Sequential(chain(), nn.Softmax(1)),
        "ends in a softmax, but the loss takes logits",
    ),
    "softmax by hand": (ending(lambda _, h: h.exp() / h.exp().sum(1, keepdim=True)), "ends in a softmax"),
    "softmax, then log_softmax": (ending(lambda _, h: h.softmax(1).log_softmax(1)), "ends in a softmax"),
    "softmax in evaluation": (
        ending(lambda net, h: h if net.training else h.softmax(1)),
        "In evaluation mode the model ends in a softmax",
    ),
    "sigmoid": (ending(lambda _, h: h.sigmoid().squeeze()), "ends in a sigmoid"),
    "relu": (ending(lambda _, h: h.relu()), "ends in a ReLU"),
    "log_softmax over the batch": (ending(lambda _, h: h.log_softmax(0)), "across the first axis"),
    "lstm": (partial(recurrent, False), "does the layer lstm need batch_first=True"),
    "lstm behind a zero head": (
        lambda: zeroed(recurrent(False)),
        "does the layer lstm need batch_first=True",
    ),
    "transformer": (partial(transformer, False), "layers.0.self_attn need batch_first=True"),
    "batch statistics": (
        lambda: chain(nn.BatchNorm1d(5, track_running_stats=False)),
        "BatchNorm layer 0 uses the batch's own statistics",
    ),
    "dropout that stays on": (
        ending(lambda _, h: functional.dropout(h)),
        "random numbers in evaluation mode",
    ),
    "layers in a list": (
        ending(lambda net, h: net.extra[0](h), extra=[nn.Linear(CLASSES, CLASSES)]),
        "extra holds weights that PyTorch does not know of",
    ),
    "a skipped layer": (ending(lambda _, h: h, spare=nn.Linear(2, 2)), "reached the model's spare.weight"),
    "a step counter": (ending(counting, steps=10), "changes the Python value steps"),
}
ORDINARY = {
    "logits": chain,
    "log_softmax": lambda: nn.Sequential(chain(), nn.LogSoftmax(1)),
    "log of a softmax": ending(lambda _, h: h.softmax(1).log()),
    "a zero head": lambda: zeroed(ending(lambda _, h: h)()),
    "lstm": partial(recurrent, True),
    "transformer": partial(transformer, True),
    "tokens first": lambda: chain(
        Net(lambda net, x: net.gru(x.transpose(0, 1))[1][-1], gru=nn.GRU(4, 6)), nn.Dropout()
    ),
    "batch norm": lambda: chain(nn.BatchNorm1d(5), nn.ReLU(inplace=True)),
    "spectral norm": lambda: chain(nn.utils.spectral_norm(nn.Linear(4, 4))),
    "a frozen layer": lambda: chain(nn.Linear(4, 4).requires_grad_(False)),
    "a kept activation": ending(keeping),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_gets_one_caution_that_names_it(name):
    model, message = SLIPS[name]
    [caution] = slips(model)
    assert message in caution


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_model_gets_no_caution(name):
    assert slips(ORDINARY[name]) == []


@pytest.mark.slow
def test_torchvisions_models_get_no_caution():
    from torchvision import models

    vit = partial(models.VisionTransformer, 32, 8, 2, 2, 16, 32)
    for model in (models.resnet18, models.efficientnet_b0, models.squeezenet1_1, vit):
        assert slips(partial(model, num_classes=CLASSES), (3, 32, 32)) == []


def test_a_regression_may_not_end_in_an_activation():
    [caution] = slips(ending(lambda _, h: h.relu(), outputs=1), task=rayfl.Regression())
    assert "ends in a ReLU, which limits its output" in caution
    assert slips(ending(lambda _, h: h.squeeze(), outputs=1), task=rayfl.Regression()) == []


def test_a_loss_that_takes_probabilities_may_get_them():
    class OnProbabilities(rayfl.Classification):
        def losses(self, output, y):
            return functional.nll_loss(output.log(), y, reduction="none")

    assert slips(SLIPS["softmax"][0], task=OnProbabilities()) == []


def test_a_hook_for_all_modules_gets_a_caution():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        [caution] = slips(chain)
    assert "not on Ray's actors" in caution


def test_the_caution_reaches_the_result(tmp_path, run):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(36, classes), nn.Softmax(1))\n"
    )
    [caution] = run(small(model=f"{tmp_path}/net.py:net", rounds=1)).summary["cautions"]
    assert "ends in a softmax" in caution

"""FedBABU and FedETF, whose classifiers never train in the rounds."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

import rayfl
from rayfl.core.penalties import log_counts
from tests.algorithms.support import CLASSES, ByHand, assert_apart, part
from tests.support import Simulation, assert_close, assert_same_bits, simulate, small


@pytest.mark.parametrize("server", [None, "adam"])
@pytest.mark.parametrize(("name", "fixed"), [("fedbabu", "head"), ("fedetf", "frame")])
def test_the_classifier_never_changes(name, fixed, server):
    simulation = simulate({"train.weight_decay": 0.1}, algorithm={"name": name, "server": server})
    names = simulation.job.network.layout.select(fixed)
    assert_same_bits(part(simulation.weights, names), part(simulation.job.initial, names))


def test_fedbabu_trains_the_body_alone():
    hand = ByHand("fedbabu")
    assert_close(hand.play(), expected := hand.round(hand.initial, names=hand.group("body")))
    assert_apart(part(expected, hand.group("body")), hand.round(hand.initial))


def test_fedbabu_needs_a_body():
    with pytest.raises(rayfl.InputError, match="the body has nothing to train"):
        Simulation.of(small(algorithm="fedbabu", model={"name": "mlp", "hidden": []}))


def test_the_frame_is_an_equiangular_simplex():
    frame = ByHand("fedetf").initial["head.frame"]
    assert_close(frame.T @ frame, torch.full((CLASSES, CLASSES), -1 / (CLASSES - 1)).fill_diagonal_(1))


def balanced(hand):
    def loss(weights, client):
        projected = hand.forward(weights, client).features @ weights["head.projection.weight"].T
        projected = projected + weights["head.projection.bias"]
        logits = (
            weights["head.scale"] * projected / projected.norm(dim=1, keepdim=True) @ weights["head.frame"]
        )
        return cross_entropy(logits + hand.counts[client].log(), hand.data[client][1])

    return loss


def test_fedetf_trains_the_body_projection_and_scale_on_the_balanced_softmax():
    hand = ByHand("fedetf")
    names = hand.group("body", "head")
    assert_close(hand.play(), expected := hand.round(hand.initial, balanced(hand), names=names))
    assert_apart(expected, hand.round(hand.initial, names=names))


def test_the_balanced_softmax_is_cross_entropy_for_equal_counts_and_ignores_an_absent_class():
    logits, y = torch.arange(6.0).view(2, 3).cos(), torch.tensor([1, 0])
    equal, lacking = (log_counts(SimpleNamespace(class_counts=torch.tensor([7.0, 7, n]))) for n in (7, 0))
    assert_close(cross_entropy(logits + equal, y), cross_entropy(logits, y))
    assert_close(cross_entropy(logits + lacking, y), cross_entropy(logits[:, :2], y))


def test_etf_ft_alternates_between_the_frame_and_the_projection():
    stage = {"name": "etf_ft", "epochs": 2, "alternations": 2, "lr": 0.05, "frame_lr": 0.3, "momentum": 0}
    hand = ByHand("fedetf", {"personalize": stage})
    expected = hand.descend(hand.play(), 1, balanced(hand), hand.group("body", "head"), lr=0.05)
    for _ in range(2):
        expected = hand.descend(expected, 1, names=hand.group("frame"), lr=0.3)
        expected = hand.descend(expected, 1, names=hand.group("head"), lr=0.05)
    assert_close(hand.scored("etf_ft")[1], expected)


@pytest.mark.parametrize("name", ["fedbabu", "fedpac", "ccvr", "fedfa"])
def test_a_head_that_is_tied_to_the_body_is_refused(name, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    net = nn.Sequential(nn.Flatten(), nn.Linear(36, 4), nn.Linear(4, 4), nn.Linear(4, 4))\n"
        "    net[3].weight = net[2].weight\n"
        "    return net\n"
    )
    with pytest.raises(rayfl.InputError, match=r"shares a weight with 2\.weight"):
        Simulation.of(small(algorithm=name, model=f"{tmp_path}/net.py:build"))

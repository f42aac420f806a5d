import torch

from rayfl.algorithms.ccvr import Ccvr, draw, gaussian_of
from rayfl.core.randomness import seeded_torch
from rayfl.simulation.devices import repeatable
from rayfl.simulation.rounds import conclude
from tests.algorithms.support import CLASSES, CLIENTS, ByHand, assert_apart, part
from tests.support import assert_close, assert_same_bits


def calibrated(hand):
    with repeatable(hand.run.job):
        conclude(hand.run.job, hand.run.state, hand.run.executor)
    return hand.run.weights


def test_the_pooled_statistics_are_those_of_all_the_features(monkeypatch):
    received = {}
    monkeypatch.setattr(Ccvr, "conclude_server", lambda self, server: received.update(server.received))
    hand = ByHand("ccvr")
    weights = hand.play()
    calibrated(hand)
    features = torch.cat([hand.forward(weights, client).features for client in CLIENTS]).double()
    y = torch.cat([y for _, y in hand.data])
    for k in range(CLASSES):
        expected = features[y == k].mean(0), features[y == k].T.cov()
        assert_close(gaussian_of(received["moments"][str(k)]), expected, 1e-6)


def test_one_sample_has_no_spread():
    row = torch.tensor([2.0, -3, 1])
    assert_close(gaussian_of(row.outer(row)), (row[:2], torch.zeros(2, 2)))


def test_draws_have_the_mean_and_covariance_though_rounding_left_it_indefinite():
    mean, covariance = torch.tensor([1.0, -2]), torch.tensor([[1, 2], [2, 4 - 1e-5]])
    with seeded_torch(0):
        x = draw(mean, covariance, 20_000)
    torch.testing.assert_close((x.mean(0), x.T.cov()), (mean, covariance), atol=0.15, rtol=0)


def test_the_head_alone_is_retrained_on_each_class_equally():
    hand = ByHand("ccvr", virtual_samples=20_000, head_batch_size=10**6, head_lr=0.5)
    before = hand.play()
    assert_same_bits(before, ByHand("fedavg").play())
    after, head = calibrated(hand), hand.group("head")
    assert_same_bits(part(after, hand.group("body")), part(before, hand.group("body")))

    # For so flat a head, the loss on a Gaussian is nearly that on the features whose moments it has.
    y = torch.cat([y for _, y in hand.data])

    def loss(weights, _):
        logits = torch.cat([hand.forward(weights, client).logits for client in CLIENTS])
        return -(logits.log_softmax(1)[range(len(y)), y] / y.bincount()[y]).sum() / CLASSES

    expected = hand.descend(before, 0, loss, head, steps=1, lr=0.5)
    step, error = (max((expected[n] - other[n]).abs().max() for n in head) for other in (before, after))
    assert error < 0.1 * step
    assert_apart(after, before)

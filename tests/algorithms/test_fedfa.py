import torch
from torch.nn.functional import cross_entropy, linear

from rayfl.algorithms.fedfa import _MovingAnchors
from tests.algorithms.support import CLASSES, CLIENTS, EPOCHS, ByHand, assert_apart
from tests.support import assert_close


def by_hand(hand, weights, anchors, client, alignment, calibration_lr):
    y = hand.data[client][1]
    held, own = y.unique().tolist(), anchors.clone()
    head = [weights[name].clone().requires_grad_() for name in ("head.weight", "head.bias")]
    adam = torch.optim.Adam(head, calibration_lr)

    def loss(weights, client):
        features = hand.forward(weights, client).features
        distances = [(features[y == k] - anchors[k]).square().sum(1).mean() for k in held]
        return hand.loss(weights, client) + alignment * sum(distances) / CLASSES

    for _ in range(EPOCHS):
        for k in held:
            own[k] = (own[k] + hand.forward(weights, client).features[y == k].mean(0)) / 2
        weights = hand.descend(weights, client, loss, steps=1)
        head[0].data, head[1].data = weights["head.weight"], weights["head.bias"]
        adam.zero_grad()
        cross_entropy(linear(anchors, *head), torch.arange(CLASSES)).backward()
        adam.step()
    return weights | {"anchors": own}


def test_two_rounds_of_alignment_calibration_and_moving_anchors():
    hand = ByHand("fedfa", alignment=0.2, calibration_lr=0.01)
    weights, anchors = hand.initial, torch.eye(CLASSES, 12)
    for _ in range(2):
        expected, unaligned, uncalibrated = (
            hand.average([by_hand(hand, weights, anchors, client, *terms) for client in CLIENTS])
            for terms in ((0.2, 0.01), (0, 0.01), (0.2, 0))
        )
        weights, anchors = hand.play(), hand.run.state.broadcast.extras["anchors"]
        assert_close(weights | {"anchors": anchors}, expected)
        assert_apart(expected, unaligned)
        assert_apart(expected, uncalibrated)


def test_a_classs_mean_counts_only_the_batches_that_hold_it():
    moving = _MovingAnchors(torch.tensor([[0.0], [0], [5]]), samples=4)
    moving.observe(torch.tensor([[2.0], [8]]), torch.tensor([0, 1]))
    assert moving.anchors.flatten().tolist() == [0, 0, 5]
    moving.observe(torch.tensor([[3.0], [5]]), torch.tensor([0, 0]))
    assert moving.anchors.flatten().tolist() == [1.5, 4, 5]


def test_with_more_classes_than_features_the_anchors_are_distinct_unit_vectors():
    anchors = ByHand("fedfa", {"model.hidden": [3]}).run.state.broadcast.extras["anchors"]
    assert_close(anchors.norm(dim=1), torch.ones(CLASSES))
    assert len(anchors.unique(dim=0)) == CLASSES

"""FedFN, SphereFed and FedDr+."""

import torch
from torch.nn.functional import cosine_similarity, mse_loss, normalize, one_hot

from tests.algorithms.support import CLASSES, CLIENTS, ByHand, assert_apart
from tests.support import assert_close


def test_fedfns_logits_ignore_the_scale_of_the_features():
    hand = ByHand("fedfn")
    scaled = hand.initial | {name: 7 * hand.initial[name] for name in hand.group("body")}
    assert_close(hand.forward(scaled, 0).logits, hand.forward(hand.initial, 0).logits)


def test_spherefed_regresses_on_an_orthonormal_head_and_then_solves_for_it():
    hand = ByHand("spherefed", ridge=0.1)
    [name] = hand.group("head")
    head = hand.initial[name]
    assert_close(head @ head.T, torch.eye(CLASSES))

    def loss(weights, client):
        z = normalize(hand.forward(weights, client).features)
        return mse_loss(z @ head.T, one_hot(hand.data[client][1], CLASSES).float())

    assert_close(final := hand.play(), hand.round(hand.initial, loss, names=hand.group("body")))
    z = normalize(torch.cat([hand.forward(final, client).features for client in CLIENTS])).double()
    targets = one_hot(torch.cat([y for _, y in hand.data]), CLASSES).double()
    ridge = torch.linalg.inv(z.T @ z + 0.1 * torch.eye(z.shape[1])) @ z.T @ targets
    assert_close(hand.concluded()[name], ridge.T.float(), 1e-4)


def test_feddr_plus_aligns_with_a_simplex_and_distils():
    hand = ByHand("feddr_plus", alignment=0.3)
    [name] = hand.group("head")
    head, body = hand.initial[name], hand.group("body")
    assert_close(head @ head.T, (CLASSES * torch.eye(CLASSES) - 1) / (CLASSES - 1))

    def loss(weights, client, distillation=0.7):
        own, taught = (hand.forward(w, client).features for w in (weights, hand.initial))
        regression = (cosine_similarity(own, head[hand.data[client][1]]) - 1).square().mean() / 2
        return 0.3 * regression + distillation * mse_loss(own, taught)

    assert_close(hand.play(), expected := hand.round(hand.initial, loss, names=body))
    assert_apart(expected, hand.initial)

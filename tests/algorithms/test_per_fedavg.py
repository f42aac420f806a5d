import pytest
import torch

import rayfl
from tests.algorithms.support import CLIENTS, EPOCHS, LR, ByHand, assert_apart, moved
from tests.support import MLP, assert_close, simulate, small


def meta_round(hand, gradient):
    def train(client, weights=hand.initial):
        for _ in range(EPOCHS):
            weights = moved(weights, gradient(weights, client), -0.5 * LR)
        return weights

    return hand.average([train(client) for client in CLIENTS], [1, 1, 1])


def first_order(hand):
    return meta_round(hand, lambda w, client: hand.gradient(hand.descend(w, client, steps=1), client))


def test_the_gradient_is_taken_after_a_step_and_clients_are_scored_after_adapting():
    hand = ByHand("per_fedavg", meta_rate=0.5)
    assert_close(weights := hand.play(), first_order(hand))
    assert_apart(weights, meta_round(hand, hand.gradient))
    assert_close(hand.scored(), [hand.descend(weights, client, steps=1) for client in CLIENTS])


def test_with_hessian_it_follows_the_exact_meta_gradient():
    hand = ByHand("per_fedavg", {"model.hidden": []}, meta_rate=0.5, hessian=True, delta=0.01)  # no kinks

    def after_a_step(weights, client):
        slopes = torch.autograd.grad(hand.loss(weights, client), list(weights.values()), create_graph=True)
        return hand.loss(moved(weights, dict(zip(weights, slopes, strict=True)), -LR), client)

    expected = meta_round(hand, lambda weights, client: hand.gradient(weights, client, after_a_step))
    assert_close(hand.play(), expected, 5e-5)
    assert_apart(expected, first_order(hand))


def test_running_statistics_move_once_a_step():
    ours, fedavg = (
        simulate(algorithm=algorithm, rounds=1).weights["body.1.num_batches_tracked"]
        for algorithm in ({"name": "per_fedavg", "hessian": True}, {"name": "fedavg", "weighting": "uniform"})
    )
    assert ours == fedavg > 1


def test_an_adaptation_that_diverges_is_reported(run):
    changes = MLP, {"algorithm": {"name": "per_fedavg", "adapt_epochs": 3}, "rounds": 0, "train.lr": 1e30}
    with pytest.raises(rayfl.DivergenceError, match="diverged under per_fedavg"):
        run(small(*changes))
    notices = run(small(*changes, on_divergence="exclude")).summary["notices"]
    assert (
        "7 clients diverged under per_fedavg, and keep their starting model: 0, 1, 2, 3, 4 and 2 more."
        in notices
    )

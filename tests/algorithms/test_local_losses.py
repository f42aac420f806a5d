"""MOON, FedDecorr and pFedSD: FedAvg with a further term in the loss."""

import math

import pytest
import torch

from rayfl.algorithms.feddecorr import correlation_penalty
from rayfl.algorithms.moon import model_contrast
from tests.algorithms.support import CLIENTS, ByHand, assert_apart
from tests.support import RANDOM, assert_close, assert_same_bits, simulate


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
def test_without_their_terms_they_give_fedavgs_bits_and_ditto_always_does(engine):
    expected = simulate(RANDOM, engine=engine).weights
    for algorithm in (
        {"name": "moon", "mu": 0},
        {"name": "feddecorr", "decorrelation": 0},
        {"name": "pfedsd", "distillation": 0},
        {"name": "ditto", "pull": 3},
    ):
        assert_same_bits(simulate(RANDOM, algorithm=algorithm, engine=engine).weights, expected)


def test_moon_contrasts_the_global_model_with_the_clients_previous_one():
    hand = ByHand("moon", mu=2, temperature=0.3)
    previous = [hand.descend(hand.initial, client) for client in CLIENTS]
    assert_close(start := hand.play(), hand.average(previous))

    def loss(weights, client):
        own, *others = (hand.forward(w, client).features for w in (weights, start, previous[client]))
        near, far = ((torch.cosine_similarity(own, other) / 0.3).exp() for other in others)
        return hand.loss(weights, client) - 2 * (near / (near + far)).log().mean()

    assert_close(hand.play(), expected := hand.round(start, loss))
    assert_apart(expected, hand.round(start))


def test_moons_term_is_ln_2_when_the_two_models_agree():
    own, other = torch.eye(3), torch.ones(3, 3).triu()
    assert model_contrast(own, other, other, 0.5) == pytest.approx(math.log(2))


def test_feddecorr_adds_its_penalty():
    hand = ByHand("feddecorr", decorrelation=0.05)

    def loss(weights, client):
        features = hand.forward(weights, client).features
        z = (features - features.mean(0)) / (features.var(0) + 1e-8).sqrt()
        off_diagonal = (z.T @ z)[~torch.eye(z.shape[1], dtype=torch.bool)]
        return hand.loss(weights, client) + 0.05 * off_diagonal.square().mean() / len(z)

    assert_close(hand.play(), expected := hand.round(hand.initial, loss))
    assert_apart(expected, hand.round(hand.initial))


def test_feddecorrs_penalty_on_known_features():
    rising = torch.arange(5.0)[:, None]
    assert correlation_penalty(rising * torch.tensor([1, -2, 3])) == pytest.approx(4**2 / 5)
    uncorrelated = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1], [0, 0]])  # variance 1: no rounding
    assert correlation_penalty(uncorrelated) == 0
    assert correlation_penalty(rising) == correlation_penalty(rising.T) == 0


def test_pfedsd_distils_the_previous_local_model_and_is_scored_with_the_new_one():
    hand = ByHand("pfedsd", distillation=1.5, temperature=2)
    teachers = [hand.descend(hand.initial, client) for client in CLIENTS]
    start = hand.play()

    def loss(weights, client):
        p, q = ((hand.forward(w, client).logits / 2).softmax(1) for w in (teachers[client], weights))
        return hand.loss(weights, client) + 1.5 * 4 * (p * (p / q).log()).sum(1).mean()

    students = [hand.descend(start, client, loss) for client in CLIENTS]
    assert_close(hand.play(), hand.average(students))
    assert_close(hand.scored(), students)
    assert_apart(students[0], hand.descend(start, 0))

"""FedRoD, FedPAC and GPFL."""

import pytest
import torch
from torch.nn.functional import cross_entropy, layer_norm, linear

from rayfl.algorithms.fedpac import head_shares
from rayfl.core.tensors import size_in_bytes
from tests.algorithms.support import CLASSES, CLIENTS, ByHand, assert_apart, part
from tests.support import assert_close, simulate


def layer(weights, name, x):
    return linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


@pytest.mark.parametrize(
    ("name", "prefixes"), [("fedrod", "head.personal."), ("gpfl", ("head.head.", "head.condition"))]
)
def test_no_private_tensor_is_uploaded(name, prefixes):
    simulation = simulate(algorithm=name, rounds=1)
    private = {tensor for tensor in simulation.job.initial if tensor.startswith(prefixes)}
    assert private
    assert simulation.weights.keys() == simulation.job.initial.keys() - private
    assert simulation.log[0]["bytes_up"] == 5 * size_in_bytes(simulation.weights)


def test_fedrod_trains_a_balanced_generic_model_and_a_private_correction():
    hand = ByHand("fedrod")
    private = hand.group("personal_head")
    shared = [name for name in hand.group() if name not in private]

    def generic(weights, client):
        logits = layer(weights, "head.generic", hand.forward(weights, client).features)
        return cross_entropy(logits + hand.counts[client].log(), hand.data[client][1])

    def train(client, weights=hand.initial):
        for _ in range(2):
            head = part(hand.descend(weights, client, names=private, steps=1), private)
            weights = hand.descend(weights, client, generic, shared, steps=1) | head
        return weights

    assert not any(hand.initial[name].any() for name in private)
    ends = [train(client) for client in CLIENTS]
    assert_close(weights := hand.play(), part(hand.average(ends), shared))
    assert_close(hand.scored(), [weights | part(end, private) for end in ends])
    assert_apart(weights, hand.round(hand.initial, names=shared))
    assert_apart(part(ends[0], private), hand.initial)


def test_fedpacs_shares_are_the_minimum_on_the_simplex():
    random = torch.Generator().manual_seed(0)
    summaries, variances = torch.randn(6, 4, generator=random), torch.rand(6, generator=random)
    shares = head_shares(summaries, variances)
    assert (shares >= 0).all()
    assert (shares == 0).any()
    assert_close(shares.sum(1), torch.ones(6))
    for own, alpha in zip(summaries, shares, strict=True):
        slopes = (variances.diag() + (own - summaries) @ (own - summaries).T) @ alpha
        assert_close(slopes[alpha > 0].max(), slopes.min())


def test_fedpacs_shares_among_like_clients_are_inverse_to_their_variances():
    variances = torch.tensor([1.0, 2, 4])
    assert_close(head_shares(torch.ones(3, 8), variances), torch.tensor([[4, 2, 1]] * 3) / 7)


def test_two_rounds_of_fedpac():
    hand = ByHand("fedpac", alignment=3, head_lr=0.3)
    body, head = hand.group("body"), hand.group("head")
    models, centroids = [hand.initial] * 3, None

    def by_class(weights, client, power=1):
        features, y = hand.forward(weights, client).features, hand.data[client][1]
        return torch.stack([(features[y == k] ** power).mean(0) for k in range(CLASSES)]).nan_to_num()

    def train(client, alignment=3):
        targets = (by_class(models[client], client) if centroids is None else centroids)[hand.data[client][1]]

        def loss(w, client):
            return (
                hand.loss(w, client)
                + alignment * (hand.forward(w, client).features - targets).square().mean()
            )

        return hand.descend(
            hand.descend(models[client], client, names=head, steps=1, lr=0.3), client, loss, body
        )

    for _ in range(2):
        mixes = [counts[:, None] / counts.sum() for counts in hand.counts]
        summaries = torch.stack([(mixes[c] * by_class(models[c], c)).flatten() for c in CLIENTS])
        squares = torch.stack([(mixes[c] * by_class(models[c], c, 2)).sum() for c in CLIENTS])
        shares = head_shares(summaries, (squares - summaries.square().sum(1)) / torch.tensor(hand.sizes))
        ends = [train(client) for client in CLIENTS]
        assert_apart(ends[0], train(0, alignment=0))
        centroids = sum(by_class(ends[c], c) * hand.counts[c][:, None] for c in CLIENTS)
        centroids /= sum(hand.counts)[:, None]
        heads = [part(hand.average(ends, row.where(row > 1e-3, 0).tolist()), head) for row in shares]
        models = [hand.average(ends) | own for own in heads]
        assert_apart(heads[0], ends[0])

        hand.play()
        assert_close(hand.scored(), models)
        assert_close(hand.run.state.broadcast.extras["centroids/means"], centroids)


def test_fedpac_keeps_the_centroid_of_a_class_that_no_participant_has():
    changes = {"data.partition": {"name": "classes", "clients": 4, "classes_per_client": 1}}
    simulation = simulate(changes, algorithm="fedpac", clients_per_round=1, rounds=1)
    first = dict(simulation.state.broadcast.extras)
    known = first["centroids/known"].flatten()
    assert known.sum() == 1
    while simulation.state.visits.max() == simulation.state.visits.sum():  # until another client has come
        first = dict(simulation.state.broadcast.extras)
        simulation.play()
    later = simulation.state.broadcast.extras
    assert later["centroids/known"].sum() == 2
    assert torch.equal(later["centroids/means"][known], first["centroids/means"][known])


def test_gpfls_loss_and_the_condition_that_a_client_is_scored_with():
    hand = ByHand("gpfl", magnitude=0.02, decay=0.05)
    fixed, mixes = hand.initial["head.embeddings"], [counts / counts.sum() for counts in hand.counts]

    def gate(w, features, condition):
        scale, shift = (
            layer_norm(
                layer(w, f"{name}.0", condition).relu(), (12,), w[f"{name}.2.weight"], w[f"{name}.2.bias"]
            )
            for name in ("head.gate.scale", "head.gate.shift")
        )
        return ((1 + scale) * features + shift).relu()

    def loss(w, client, terms=(1, 0.02, 0.05)):
        features, y = hand.forward(w, client).features, hand.data[client][1]
        personal, common = gate(w, features, mixes[client] @ fixed), gate(w, features, fixed.mean(0))
        return (
            cross_entropy(layer(w, "head.head", personal), y)
            + terms[0]
            * cross_entropy(torch.cosine_similarity(common[:, None], w["head.embeddings"], dim=2), y)
            + terms[1] * (common - fixed[y]).square().sum().sqrt()
            + terms[2] / 2 * sum(t.square().sum() for n, t in w.items() if "gate" in n or "embeddings" in n)
        )

    ends, weights = [hand.descend(hand.initial, client, loss) for client in CLIENTS], hand.play()
    assert_close(weights, part(hand.average(ends), weights))
    for terms in ((0, 0.02, 0.05), (1, 0, 0.05), (1, 0.02, 0)):
        assert_apart(ends[0], hand.descend(hand.initial, 0, lambda w, c, terms=terms: loss(w, c, terms)))
    condition = {"head.condition": mixes[2][None] @ weights["head.embeddings"]}
    assert_close(hand.scored()[2], ends[2] | weights | condition)

"""FedDyn, FedLC, FedUV, FedIIR and FedProto, by hand."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from rayfl.algorithms.fedlc import margins
from rayfl.algorithms.feduv import crowding, lack_of_variance
from tests.algorithms.support import CLASSES, CLIENTS, ByHand, assert_apart, part
from tests.support import MLP, RANDOM, assert_close, assert_same_bits, simulate, small


def test_without_their_terms_they_give_fedavgs_bits():
    expected = simulate(RANDOM).weights
    for algorithm in (
        {"name": "fedlc", "calibration": 0},
        {"name": "feduv", "uniformity": 0, "variance": 0},
        {"name": "fediir", "alignment": 0},
    ):
        assert_same_bits(simulate(RANDOM, algorithm=algorithm).weights, expected)


def test_feddyn_follows_its_rule():
    hand = ByHand("feddyn", alpha=0.5)
    w, drifts = hand.initial, [{name: 0 * t for name, t in hand.initial.items()} for _ in CLIENTS]
    for _ in range(2):

        def loss(weights, client, w=w, drifts=drifts):
            terms = ((weights[n] - w[n]).square() / 2 + weights[n] * drifts[client][n] for n in w)
            alpha = 0.5 * sum(hand.sizes) / 3 / hand.sizes[client]
            return hand.loss(weights, client) + alpha * sum(term.sum() for term in terms)

        trained = [hand.descend(w, client, loss) for client in CLIENTS]
        drifts = [{n: g[n] + own[n] - w[n] for n in w} for g, own in zip(drifts, trained, strict=True)]
        mean, drift = hand.average(trained, [1] * 3), hand.average(drifts, [1] * 3)
        w = {name: mean[name] + drift[name] for name in w}
        assert_close(hand.play(), w)
    assert_close(hand.concluded(), mean)


def test_feddyns_server_holds_the_mean_drift_of_all_clients_when_only_some_take_part():
    simulation = simulate(MLP, algorithm="feddyn", clients_per_round=2)
    drifts = [simulation.client_state(client)["drift"] for client in simulation.state.clients]
    for name in drifts[0]:
        held = next(
            t for key, t in simulation.state.server_tensors().items() if key.endswith(f"drift/{name}")
        )
        assert_close(held, sum(drift[name] for drift in drifts) / 7)


def test_fedlc_lowers_the_logits_of_rare_classes():
    assert margins(torch.tensor([16.0, 1, 0])).tolist() == pytest.approx([0.5, 1, 100])
    hand = ByHand("fedlc", calibration=2)

    def loss(weights, client):
        logits = hand.forward(weights, client).logits - 2 * (hand.counts[client] + 1e-8) ** -0.25
        return cross_entropy(logits, hand.data[client][1])

    assert_close(hand.play(), expected := hand.round(hand.initial, loss))
    assert_apart(expected, hand.round(hand.initial))


def test_feduv_follows_its_rule():
    assert crowding(torch.eye(5)).item() == pytest.approx(1 / math.e)
    assert lack_of_variance(torch.ones(6, 4)).item() == pytest.approx(0.5, abs=1e-5)
    hand = ByHand("feduv")

    def loss(weights, client):
        logits, features = hand.forward(weights, client)
        distances = torch.pdist(features).square()
        uniformity = (-distances / distances[distances > 0].median()).exp().mean()
        variance = (0.5 - logits.softmax(1).std(0)).relu().mean()
        return hand.loss(weights, client) + 0.5 * uniformity + 2.5 * variance

    assert_close(hand.play(), expected := hand.round(hand.initial, loss))
    assert_apart(expected, hand.round(hand.initial))


def test_fediir_aligns_the_heads_gradient_with_the_running_mean():
    hand = ByHand("fediir", alignment=0.5, decay=0.25)
    head, w = hand.group("head"), hand.initial
    mean = {name: 0 * w[name] for name in head}
    for _ in range(2):

        def loss(weights, client, mean=mean):
            value = hand.loss(weights, client)
            found = torch.autograd.grad(value, [weights[name] for name in head], create_graph=True)
            return value + 0.5 * sum((g - mean[n]).square().sum() for n, g in zip(head, found, strict=True))

        new = hand.average([hand.gradient(w, client, names=head) for client in CLIENTS])
        plain, w = hand.round(w), hand.round(w, loss)
        mean = {name: 0.25 * mean[name] + 0.75 * new[name] for name in head}
        assert_close(hand.play(), w)
        assert_apart(w, plain)


def test_fedproto_pulls_features_to_the_unweighted_class_means():
    hand = ByHand("fedproto", alignment=3)
    first = [hand.descend(hand.initial, client) for client in CLIENTS]
    features = [hand.forward(first[client], client).features.detach() for client in CLIENTS]
    held = [
        [f[y == k].mean(0) for f, (_, y) in zip(features, hand.data, strict=True) if k in y]
        for k in range(CLASSES)
    ]
    prototypes = torch.stack([torch.stack(means).mean(0) for means in held])

    def loss(weights, client):
        gaps = hand.forward(weights, client).features - prototypes[hand.data[client][1]]
        return hand.loss(weights, client) + 3 * gaps.square().mean()

    assert hand.play(2) == {}
    for client in CLIENTS:
        assert_close(hand.run.private_weights(client), expected := hand.descend(first[client], client, loss))
    assert_apart(part(expected, hand.group("body")), hand.descend(first[-1], CLIENTS[-1]))


def test_fedproto_without_its_term_is_local_training():
    ours, local = (simulate(RANDOM, algorithm=a) for a in ({"name": "fedproto", "alignment": 0}, "local"))
    assert_same_bits(ours.state.clients, local.state.clients)


def test_fedproto_can_predict_the_nearest_prototype(run):
    experiment = small(MLP, algorithm={"name": "fedproto", "predict": "prototypes"})
    simulation, model = simulate(MLP, algorithm="fedproto"), run(experiment).model(0)
    x, _ = simulation.job.federation.samples(simulation.job.federation.train.of(0))
    features = simulation.job.network.forward(x, simulation.private_weights(0)).features
    nearest = torch.cdist(features, simulation.state.broadcast.extras["prototypes/means"]).argmin(1)
    assert model(x).argmax(1).tolist() == nearest.tolist()


def test_feduv_counts_equal_samples_as_equal_although_rounding_has_parted_them():
    features = torch.tensor([[1.0, 2.0], [1.0, 2.0], [3.0, 1.0], [0.0, 5.0]])
    parted = features.clone()
    parted[1, 0] += 2e-7
    assert crowding(parted).item() == pytest.approx(crowding(features).item())

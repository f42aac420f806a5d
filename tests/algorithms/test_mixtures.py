"""APFL, LG-FedAvg, IFCA, FedEM and FedRC."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

import rayfl
from rayfl.algorithms.fedem import responsibilities
from rayfl.cli.exporting import export
from rayfl.core.tensors import unflatten
from tests.algorithms.support import CLASSES, CLIENTS, EPOCHS, LR, ByHand, moved, part
from tests.support import MLP, assert_close, simulate, small


def test_with_one_model_they_are_fedavg():
    for name, weighting in (("ifca", "uniform"), ("fedem", "samples"), ("fedrc", "samples")):
        ours = simulate(algorithm={"name": name, "models": 1}).weights
        theirs = simulate(algorithm={"name": "fedavg", "weighting": weighting}).weights
        assert_close({key.replace("head.head", "head"): t for key, t in ours.items()}, dict(theirs))


def test_lg_fedavg_averages_only_the_head():
    hand = ByHand("lg_fedavg")
    assert_close(hand.play(), part(hand.round(hand.initial), hand.group("head")))
    assert_close(hand.run.private_weights(1), part(hand.descend(hand.initial, 1), hand.group("body")))


def test_apfl_steps_both_models_and_their_mix():
    hand = ByHand("apfl", share=0.7)
    assert_close(final := hand.play(), hand.round(hand.initial))
    for client, scored in zip(CLIENTS, hand.scored(), strict=True):
        w, v, share = hand.initial, hand.initial, 0.7
        for _ in range(EPOCHS):
            g = hand.gradient({n: share * v[n] + (1 - share) * w[n] for n in w}, client)
            slope = sum(((v[n] - w[n]) * g[n]).sum() for n in w)
            v, share = moved(v, g, -LR * share), share - LR * slope
            w = hand.descend(w, client, steps=1)
        assert abs(share - 0.7) > 1e-4
        assert_close(hand.run.client_state(client)["share"], share)
        assert_close(scored, {n: share * v[n] + (1 - share) * final[n] for n in w})


def models_of(run):
    others = unflatten(run.state.broadcast.extras)
    return [dict(run.weights), *(own for key, own in others.items() if key.startswith("model"))]


def test_ifca_trains_each_clients_best_model():
    hand = ByHand("ifca", models=4)
    models = models_of(hand.run)
    chosen = [int(np.argmin([hand.loss(model, client).item() for model in models])) for client in CLIENTS]
    assert len(set(chosen)) > 1
    hand.play()
    for number, (before, after) in enumerate(zip(models, models_of(hand.run), strict=True)):
        trained = [hand.descend(before, client) for client in CLIENTS if chosen[client] == number]
        assert_close(after, hand.average(trained, [1] * len(trained)) if trained else before)
    assert hand.run.log[0]["bytes_down"] == 4 * hand.run.log[0]["bytes_up"]


def test_a_model_is_responsible_for_what_it_predicts_well():
    losses, equal = torch.tensor([[0, math.log(3)]]), torch.tensor([0.5, 0.5])
    assert responsibilities(equal, losses).tolist() == [pytest.approx([0.75, 0.25])]
    assert responsibilities(equal, losses + torch.tensor([0.3, 0.1]).log()).tolist() == [
        pytest.approx([0.5, 0.5])
    ]


@pytest.mark.parametrize("name", ["fedem", "fedrc"])
def test_each_model_trains_on_its_share_of_each_sample(name):
    hand = ByHand(name, models=2)
    models, shares, labels = models_of(hand.run), [torch.full([2], 0.5)] * 3, torch.ones(CLASSES, 2)

    def losses(weights, client):
        return cross_entropy(hand.forward(weights, client).logits, hand.data[client][1], reduction="none")

    for _ in range(2):
        q = []
        for client, (_, y) in enumerate(hand.data):
            odds = shares[client] * torch.stack([(-losses(m, client)).exp() for m in models], 1) / labels[y]
            q.append((odds / odds.sum(1, keepdim=True)).detach())
        shares = [own.mean(0) for own in q]
        if name == "fedrc":
            labels = sum(
                one_hot(y, CLASSES).T.float() @ own for (_, y), own in zip(hand.data, q, strict=True)
            )
            labels /= labels.sum(0)
        models = [
            hand.round(model, lambda w, client, k=k, q=q: (q[client][:, k] * losses(w, client)).mean())
            for k, model in enumerate(models)
        ]
        hand.play()
        assert_close(models_of(hand.run), models)
    assert_close(hand.run.client_state(2)["shares"], shares[2])


def test_fedem_is_scored_and_exported_as_the_mixture(run, tmp_path):
    simulation, result = simulate(MLP, algorithm="fedem"), run(small(MLP, algorithm="fedem"))
    federation, network = simulation.job.federation, simulation.job.network
    models = models_of(simulation)

    def chances(x):
        return torch.stack([network.logits(x, model).softmax(1) for model in models], 2)

    x, y = federation.samples(federation.train.of(0))
    odds = chances(x)[range(len(y)), y] * simulation.client_state(0)["shares"]
    shares = (odds / odds.sum(1, keepdim=True)).mean(0)
    x, y = federation.samples(federation.splits["test"].of(0))
    expected = (chances(x) @ shares).log()
    assert simulation.score().scores()["test"].loss[0] == pytest.approx(
        cross_entropy(expected, y).item(), rel=1e-4
    )
    export(result.path, tmp_path / "model.pt2", "0", None, {})
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), expected)


def test_a_personalizer_cannot_follow_a_mixture():
    with pytest.raises(rayfl.InputError, match="ft works on one model, but fedem predicts with a mixture"):
        simulate(algorithm="fedem", personalize="ft")


@pytest.mark.parametrize("name", ["ifca", "fedem", "fedpm"])
@pytest.mark.parametrize(
    "changes", [{"attack": "sign_flip"}, {"aggregation": "median"}, {"compression": "top_k"}]
)
def test_what_would_miss_most_of_an_upload_is_refused(name, changes):
    with pytest.raises(rayfl.InputError, match=f"{name}.*form of its own"):
        simulate(changes, algorithm=name)

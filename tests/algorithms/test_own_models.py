"""Ditto, pFedMe, FedALA and FedSelect, whose clients have whole models of their own."""

import pytest
import torch

import rayfl
from rayfl.algorithms.fedselect import FedSelect
from tests.algorithms.support import CLIENTS, EPOCHS, LR, ByHand, assert_apart, moved, part
from tests.support import MLP, Simulation, assert_close, assert_same_bits, simulate, small


def test_dittos_personal_model_is_pulled_towards_the_model_received():
    hand = ByHand("ditto", pull=2, personal_epochs=3)
    own, received = hand.initial, hand.initial

    def loss(weights, client):
        return hand.loss(weights, client) + sum((weights[n] - received[n]).square().sum() for n in weights)

    for _ in range(2):
        assert_apart(hand.descend(own, 1, loss, steps=3), hand.descend(own, 1, steps=3))
        own = hand.descend(own, 1, loss, steps=3)
        received = hand.play()
        assert_close(hand.scored()[1], own)


def test_a_client_that_has_never_taken_part_is_scored_with_the_global_model():
    hand = ByHand("ditto", {"clients_per_round": 1})
    weights = hand.play()
    for visits, model in zip(hand.run.state.visits, hand.scored(), strict=True):
        (assert_apart if visits else assert_same_bits)(model, weights)


def test_personalizers_start_from_the_clients_own_model():
    hand = ByHand("ditto", {"personalize": {"name": "ft", "epochs": 1, "lr": 0.1}})
    hand.play(2)
    assert_close(hand.scored("ft")[0], hand.descend(hand.scored()[0], 0, steps=1, lr=0.1))


def test_the_global_model_is_reported_and_exported_beside_the_personal_ones(run):
    ditto, fedavg = run(small(algorithm="ditto")), run(small())
    assert ditto.results["ditto.shared"] == fedavg.results["fedavg"] != ditto.results["ditto"]
    assert_same_bits(ditto.model().state_dict(), fedavg.model().state_dict())
    assert_apart(dict(ditto.model(0).state_dict()), fedavg.model().state_dict())


def test_pfedme_follows_its_proximal_points():
    options = {"pull": 3, "inner_steps": 3, "inner_lr": 0.1, "inner_decay": 0.2, "server": {"lr": 1.5}}
    hand = ByHand("pfedme", **options)

    def train(client):
        def loss(theta, client):
            penalties = (3 * (theta[n] - w[n]).square().sum() + 0.2 * theta[n].square().sum() for n in w)
            return hand.loss(theta, client) + sum(penalties) / 2

        w = theta = hand.initial
        for _ in range(EPOCHS):
            theta = hand.descend(theta, client, loss, steps=3, lr=0.1)
            w = moved(w, moved(w, theta, -1), -LR * 3)
        return w, theta

    copies, personal = zip(*map(train, CLIENTS), strict=True)
    expected = moved(hand.initial, moved(hand.average(copies), hand.initial, -1), 1.5)
    assert_close(hand.play(), expected)
    assert_close(hand.scored(), list(personal))
    assert_apart(personal[0], copies[0])


def test_fedala_learns_how_much_of_the_global_head_to_take():
    hand = ByHand("fedala", mixing_lr=40, data_share=1, tolerance=1e-9, max_epochs=3)
    head = hand.group("head")
    shares = [dict.fromkeys(head, 1.0) for _ in CLIENTS]

    def mixed(client, epochs):
        own, share = ends[client], shares[client]
        for epoch in range(epochs + 1):
            model = weights | {n: own[n] + share[n] * (weights[n] - own[n]) for n in head}
            for n, gradient in hand.gradient(model, client, names=head).items() if epoch < epochs else ():
                share[n] = (share[n] - 40 * gradient * (weights[n] - own[n])).clamp(0, 1)
        return model

    starts = [hand.initial] * 3
    for epochs in (3, 1, 1):
        ends = [hand.descend(starts[client], client) for client in CLIENTS]
        assert_close(weights := hand.play(), hand.average(ends))
        starts = [mixed(client, epochs) for client in CLIENTS]
        assert_close(hand.scored(), starts)
        assert_apart(starts[0], weights)


def test_fedalas_first_mixing_stops_once_ten_losses_agree_and_sees_a_share_of_the_data():
    seen = []

    class Counted(rayfl.algorithms.FedALA):
        def train(self, client):
            self.localize(client)
            seen.append(client.samples_seen / -(-client.samples // 2))
            client.state["top"] = part(client.weights, ["head.bias"])

    simulate(MLP, algorithm=Counted(data_share=0.5), clients_per_round=7)
    assert seen == [0] * 7 + [10] * 7 + [1] * 7


def test_fedala_without_learning_is_fedavg():
    assert_close(simulate(algorithm={"name": "fedala", "mixing_lr": 0}).weights, simulate().weights)


def test_fedala_cannot_mix_more_tensors_than_there_are():
    with pytest.raises(rayfl.InputError, match="the model trains only 4"):
        Simulation.of(small(MLP, algorithm={"name": "fedala", "tensors": 5}))


def test_fedselect_with_no_private_entry_is_the_unweighted_mean():
    assert_close(
        simulate(algorithm="fedselect").weights, simulate({"algorithm.weighting": "uniform"}).weights
    )


def test_fedselect_keeps_the_entries_that_moved_most_and_trains_them_in_a_pass_of_their_own():
    hand = ByHand("fedselect", grow_every=1, growth=0.5)
    firsts, start = [hand.descend(hand.initial, client) for client in CLIENTS], hand.play()
    masks = [{n: torch.zeros_like(t).bool() for n, t in start.items()} for _ in CLIENTS]

    def train(client):
        mask, first = masks[client], firsts[client]
        mask |= hand.run.client_state(client)["private"]
        for name in ("body.1.weight", "head.weight"):
            change = (first[name] - hand.initial[name]).abs()
            assert mask[name].float().mean() == 0.5
            assert change[mask[name]].min() >= change[~mask[name]].max() - 1e-6
        weights = {name: first[name].where(mask[name], start[name]) for name in start}
        for is_private in (True, False) * EPOCHS:
            gradient = hand.gradient(weights, client)
            weights = moved(weights, {n: g * (mask[n] == is_private) for n, g in gradient.items()}, -LR)
        return weights

    ends = [train(client) for client in CLIENTS]
    sharers = {name: sum(~mask[name] * 1 for mask in masks) for name in start}
    sums = {name: sum(ends[c][name] * ~masks[c][name] for c in CLIENTS) for name in start}
    assert_close(hand.play(), {n: (sums[n] / sharers[n]).where(sharers[n] > 0, start[n]) for n in start})
    assert_close(hand.scored(), ends)
    assert_apart(ends[0], hand.descend(start, 0))


def test_fedselects_masks_only_grow_and_stop_past_the_limit():
    method, mask, counts = FedSelect(growth=0.25, limit=0.5), None, []
    for seed in range(5):
        grown = method.grown(mask, torch.rand(8, 8, generator=torch.Generator().manual_seed(seed)))
        assert mask is None or grown[mask].all()
        counts.append(int((mask := grown).sum()))
    assert counts == [16, 28, 37, 37, 37]

import math

import pytest

import rayfl
from tests.algorithms.support import CLIENTS, ByHand, assert_apart, moved
from tests.support import Simulation, assert_close, simulate, small


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_updates_are_divided_by_their_length(momentum):
    changes = {"train.batch_size": 4, "train.momentum": momentum, "train.epochs": 1, "train.lr": 0.05}
    hand, local = ByHand("fednova", changes), ByHand("local", changes)
    local.play()
    steps = [math.ceil((size - 1) / 4) for size in hand.sizes]
    lengths = [(t - momentum * (1 - momentum**t) / (1 - momentum)) / (1 - momentum) for t in steps]
    ends = [local.run.private_weights(client) for client in CLIENTS]
    updates = [
        {name: (end[name] - hand.initial[name]) / length for name in end}
        for end, length in zip(ends, lengths, strict=True)
    ]
    effective = sum(map(math.prod, zip(lengths, hand.sizes, strict=True))) / sum(hand.sizes)

    assert_close(hand.play(), expected := moved(hand.initial, hand.average(updates), effective))
    assert_apart(expected, hand.average(ends))


def test_with_equal_steps_it_is_fedavg_running_statistics_and_all():
    changes = {"train.batch_size": 1000, "train.epochs": 3, "train.momentum": 0.9}
    assert_close(simulate(changes, algorithm="fednova").weights, simulate(changes).weights)


def test_adam_is_refused():
    with pytest.raises(rayfl.InputError, match="normalizes the steps of SGD"):
        Simulation.of(small({"train.optimizer": "adam"}, algorithm="fednova"))

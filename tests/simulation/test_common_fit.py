"""The fast path for a fit that all clients share has the bits of the usual path."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import rayfl
from rayfl.algorithms.feddyn import FedDyn
from rayfl.algorithms.scaffold import Scaffold
from rayfl.core.methods import common_hook, has_common_fit
from rayfl.simulation import training
from tests.support import MLP, Simulation, small

WIDE = {"data.source.features": 190, "model.hidden": [180, 7]}  # its first layer is kept as a history
QUICK = {
    "a history": WIDE,
    "a history with a pull and momentum": WIDE | {"algorithm": "fedprox", "train.momentum": 0.9},
    "two epochs of Adam": {"train": {"optimizer": "adam", "epochs": 2, "batch_size": 7, "lr": 0.01}},
    "dropout and equal weights": {"model.dropout": 0.3, "algorithm.weighting": "uniform"},
    "a convolution, clipped": {"model": {"name": "cnn", "channels": [4]}, "train.max_grad_norm": 0.1},
    "a server optimizer and a schedule": {"algorithm.server": "adam", "train.schedule": "cosine"},
    "central privacy": {"privacy": {"clip": 0.1, "noise_multiplier": 0.5}},
    "an adaptive clip": {"aggregation": {"name": "clipped_mean", "first_clip": 0.1}},
    "states and a sum": {"algorithm": "scaffold", "train.schedule": "cosine", "train.epochs": 2},
    "states and a sum, with a history": WIDE | {"algorithm": {"name": "scaffold", "weighting": "samples"}},
    "clients of one size": {"data.partition": {"name": "iid", "clients": 20}, "clients_per_round": 20},
    "states, with some sums of equal weight": {
        "algorithm": {"name": "scaffold", "weighting": "samples"},
        "data.partition": {"name": "iid", "clients": 23},
        "clients_per_round": 21,
    },
    "states of a convolution": {"algorithm": "scaffold", "model": {"name": "cnn", "channels": [4]}},
    "a pull for each size of client": WIDE | {"algorithm": "feddyn", "train.momentum": 0.5},
    "states, clipped": {"algorithm": "feddyn", "train.max_grad_norm": 0.1, "train.weight_decay": 0.01},
}
USUAL = {
    "statistics": {"model.norm": "batch"},
    "augmentation": {"data.augment": ["flip"]},
    "private weights": {"algorithm": "fedper"},
    "states and an update step": {
        "algorithm": "feddyn",
        "aggregation": {"name": "clipped_mean", "clip": 0.1},
    },
    "batches of one": {"train.batch_size": 1},
    "stragglers": {"conditions.stragglers": 1.0},
    "compression": {"compression": "quantize"},
    "local privacy": {"privacy": {"mode": "local", "noise_multiplier": 0.01}},
}


def played(changes, is_allowed=True):
    """The fingerprint and the log; and whether the fast path gave any sum."""
    simulation, sums = Simulation.of(small(MLP, {"engine": "compiled"}, changes)), []
    real = training.sum_of_common_fit

    def noted(*arguments):
        sums.append(real(*arguments) if is_allowed else None)
        return sums[-1]

    with patch.object(training, "sum_of_common_fit", noted):
        simulation.play(3)
    return (simulation.state.fingerprint(), [row | {"seconds": 0} for row in simulation.log]), any(sums)


@pytest.mark.parametrize("case", QUICK | USUAL)
def test_it_changes_no_bit(case):
    changes = (QUICK | USUAL)[case]
    assert played(changes) == (played(changes, is_allowed=False)[0], case in QUICK)


class Replying(Scaffold):
    """Its server leaves something else in the clients' states."""

    is_a_model: bool = True

    def update(self, server):
        super().update(server)
        for client in server.participants:
            server.replies[client] = {"note": dict(server.weights) if self.is_a_model else 3}


class Broadcasting(Scaffold):
    """It also sends something that is not like the weights."""

    def start(self, server):
        server.broadcast["control"] = {name: torch.ones_like(w) / 9 for name, w in server.parameters.items()}
        server.broadcast["unread"] = torch.arange(3)


class InDoubles(FedDyn):
    def update(self, server):
        super().update(server)
        for client in range(server.clients):
            server.replies[client] = {"note": {name: w.double() for name, w in server.weights.items()}}


@pytest.mark.parametrize("algorithm", [Replying(), Replying(is_a_model=False), Broadcasting(), InDoubles()])
def test_it_changes_no_bit_of_a_method_with_its_own_server(algorithm):
    assert played({"algorithm": algorithm}) == (played({"algorithm": algorithm}, is_allowed=False)[0], True)


class Summing(rayfl.FedAvg):
    """It has every operation, and results that are no more than a copy."""

    factor: float = 0.3

    @common_hook
    def train(self, client):
        start = client.weights
        old = client.state.get("mix") or {name: torch.zeros_like(w) for name, w in start.items()}
        client.fit(correction=rayfl.GradientTerm(0.1, offset=old))
        mix = {name: (old[name] + 1.5).mul_(w) / 7 - 0.2 * start[name] for name, w in client.weights.items()}
        for name in mix:
            mix[name] /= client.samples
        client.send_sum("mix", mix)
        client.state |= {
            "mix": mix,
            "last": client.weights,
            "mix 2": {n: (mix[n] + 2) * self.factor for n in mix},
        }

    def update(self, server):
        super().update(server)
        server.state["mix"] = server.received["mix"]


def test_every_operation_of_a_formula_has_pytorchs_bits(monkeypatch):
    monkeypatch.setenv("RAYFL_CHECK_BOUNDS", "1")
    changes = WIDE | {"algorithm": Summing()}
    assert played(changes) == (played(changes, is_allowed=False)[0], True)


def test_a_state_that_is_not_finite_is_found_although_the_sums_are():
    simulation = Simulation.of(small(MLP, engine="compiled", algorithm=Summing(factor=3e38)))
    with pytest.raises(rayfl.DivergenceError, match="its saved tensor state/mix 2/"):
        simulation.play()


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "feddyn"])
def test_a_client_that_diverges_is_still_named(algorithm):
    simulation = Simulation.of(small(MLP, engine="compiled", clients_per_round=7, algorithm=algorithm))
    federation = simulation.job.federation
    federation.x[federation.train.of(4)] = np.nan
    with pytest.raises(rayfl.DivergenceError, match="client 4 diverged in round 1"):
        simulation.play()


def test_a_method_that_changes_the_clients_side_takes_the_usual_path():
    class OwnUpdate(rayfl.FedAvg):
        def update(self, server): ...

    class OwnTrain(rayfl.FedAvg):
        def train(self, client): ...

    class OwnWeight(rayfl.FedAvg):
        def weight(self, client): ...

    assert [has_common_fit(kind()) for kind in (OwnUpdate, OwnTrain, OwnWeight)] == [True, False, False]

"""The fast path for a fit that all clients share has the bits of the usual path."""

from unittest.mock import patch

import numpy as np
import pytest

import rayfl
from rayfl.core.methods import has_common_fit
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
}
USUAL = {
    "statistics": {"model.norm": "batch"},
    "augmentation": {"data.augment": ["flip"]},
    "private weights": {"algorithm": "fedper"},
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


def test_a_client_that_diverges_is_still_named():
    simulation = Simulation.of(small(MLP, engine="compiled", clients_per_round=7))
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

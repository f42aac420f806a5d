"""Small experiments, and quick ways to run them."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from rayfl.config.reading import read_experiment
from rayfl.core.tensors import unflatten
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.evaluation.scoring import Scoring
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import repeatable, uses_gpu_here
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.job import Job
from rayfl.simulation.rounds import first_state, run_round
from rayfl.storage.run_state import RunState

# As it was before the tests' own Ray added its token.
ENVIRONMENT = dict(os.environ)

# Clients of unequal size, and a model with BatchNorm.
SMALL = {
    "data": {
        "source": {"name": "synthetic", "samples": 240, "features": [1, 6, 6], "classes": 4},
        "partition": {"name": "dirichlet", "clients": 7, "alpha": 1.0},
    },
    "model": {"name": "cnn", "channels": [4], "hidden": [12], "norm": "batch"},
    "rounds": 3,
    "clients_per_round": 5,
    "train": {"batch_size": 8, "lr": 0.05},
    "engine": {"cohort_size": 2},
    "runtime": {"backend": "local", "gpus_per_actor": 0},
    "report": False,
}
# Overrides that add every source of randomness.
RANDOM = {"model.dropout": 0.2, "data.augment": ["flip", {"name": "crop", "padding": 1}]}
# Overrides for a model with no buffers.
MLP = {"model": {"name": "mlp", "hidden": [12]}}
# The algorithms that train a foundation model's adapters.
ON_ADAPTERS = ("fedit", "fedlora", "feddpa_f", "feddpa_t")

# For `SMALL`, by algorithm. Adaptive servers divide by nearly zero at first, which magnifies rounding.
SETTINGS = {
    name: {"algorithm.server": {"tau": 0.1, "lr": 0.5}} for name in ("fedadagrad", "fedadam", "fedyogi")
}
SETTINGS["fedpews"] = {"algorithm.warmup_rounds": 2}
SETTINGS["fedpews_fixed"] = {"algorithm.warmup_rounds": 2, "model.channels": [8]}
SETTINGS["per_fedavg"] = {"algorithm.meta_rate": 1}
SETTINGS["fedpft"] = SETTINGS["fedpft_moco"] = {"algorithm.align_epochs": 1}
SETTINGS["fedbabu"] = {"model.hidden": [32]}  # a fixed head needs room
SETTINGS["fedselect"] = {"algorithm.grow_every": 1}
SETTINGS["fedala"] = {"algorithm.max_epochs": 2}
SETTINGS["pfedme"] = {"algorithm.inner_steps": 2, "algorithm.inner_lr": 0.03}


def small(*overrides, **settings):
    """`SMALL`, changed by dicts of dotted keys and then by keywords."""
    experiment = read_experiment(SMALL)
    for changes in (*overrides, settings):
        experiment = read_experiment(experiment, changes)
    return experiment


@dataclass
class Simulation:
    """A federated stage in this process, with no folder."""

    job: Job
    state: RunState
    executor: LocalExecutor
    log: list

    @classmethod
    def of(cls, experiment):
        prepared = prepare(experiment)
        job, experiment = prepared.job, prepared.experiment
        return cls(
            job, first_state(job), LocalExecutor(job, uses_gpu_here(experiment.runtime.gpus_per_actor)), []
        )

    def play(self, rounds=1):
        with repeatable(self.job):
            self.log += [run_round(self.job, self.state, self.executor).row for _ in range(rounds)]
        return self

    @property
    def weights(self):
        return self.state.broadcast.weights

    def client_state(self, client):
        return unflatten(unflatten(self.state.clients.get(client, {})).get("state", {}))

    def private_weights(self, client):
        return unflatten(self.state.clients.get(client, {})).get("weights", {})

    def score(self, label=None, diagnostics=()):
        panel = torch.arange(len(self.job.scored)).numpy()
        scoring = Scoring(self.job, label, panel, [DIAGNOSTICS.parse(one) for one in diagnostics])
        with repeatable(self.job):
            list(scoring.advance(self.state, self.executor))
        return scoring


def simulate(*overrides, **settings):
    """`small(...)`, played to its last round."""
    simulation = Simulation.of(small(*overrides, **settings))
    return simulation.play(simulation.job.rounds)


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, rtol=10 * tolerance, atol=tolerance)


def assert_engines_agree(ours, loop, label=None):
    """Two simulations have the same weights, states and losses, to rounding."""
    assert_close(ours.state.server_tensors(), loop.state.server_tensors(), 1e-4)
    assert_close(ours.state.clients, loop.state.clients, 1e-4)
    assert [row["train_loss"] for row in ours.log] == pytest.approx(
        [row["train_loss"] for row in loop.log], rel=1e-4
    )
    losses = (simulation.score(label).scores()["test"].loss for simulation in (ours, loop))
    np.testing.assert_allclose(*losses, rtol=1e-3)


def outcome(result):
    return result.fingerprint, result.summary["fingerprints"], result.results


def command(*arguments, **options):
    """Starts `rayfl ARGUMENTS` as a user would, with stderr merged into stdout."""
    defaults = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # Tests that run as a background job ignore Ctrl-C, and the command would inherit that.
    defaults["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen([sys.executable, "-m", "rayfl", *map(str, arguments)], **defaults | options)


def contents(folder):
    """Every file under `folder`, to compare before and after."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

"""Small experiments, and quick ways to run them."""

import os
import subprocess
import sys
from dataclasses import dataclass

import torch

from rayfl.config.reading import read_experiment
from rayfl.core.tensors import unflatten
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.evaluation.scoring import Scoring
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import repeatable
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
        job = prepare(experiment).job
        return cls(job, first_state(job), LocalExecutor(job, use_gpu=False), [])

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
        panel = torch.arange(self.job.federation.clients).numpy()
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


def command(*arguments, **options):
    """Starts `rayfl ARGUMENTS` as a user would, with stderr merged into stdout."""
    return subprocess.Popen(
        [sys.executable, "-m", "rayfl", *map(str, arguments)],
        **{"env": ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        | options,
    )


def contents(folder):
    """Every file under `folder`, to compare before and after."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

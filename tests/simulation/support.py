"""Algorithms whose updates are known, and ways to read what the server made of them."""

import torch

import rayfl
from rayfl.core.tensors import as_vector
from tests.support import MLP, Simulation, small

UNIFORM = {"algorithm.weighting": "uniform"}
EVERYONE = {"clients_per_round": 7}


class Shifting(rayfl.FedAvg):
    """Client i adds `shifts[i]` to every parameter."""

    shifts: tuple[float, ...] = (0,) * 7

    def train(self, client):
        client.state["visits"] = client.state.get("visits", 0) + 1
        client.gradient()  # one pass, for the clock
        weights = client.weights
        client.load({name: weights[name] + self.shifts[client.index] for name in client.layout.parameters()})


def shifting(shifts=(0,) * 7):
    return {"algorithm": Shifting(shifts=shifts)}


def begun(*changes, **settings):
    return Simulation.of(small(MLP, {"engine": "loop"}, *changes, **settings))


def next_change(simulation):
    """Of the shared weights, in one more round."""
    before = simulation.weights
    after = simulation.play().weights
    return as_vector({name: after[name] - before[name] for name in before})


def next_shift(simulation):
    """The one number by which all the weights change in one more round."""
    change = next_change(simulation)
    torch.testing.assert_close(change, change.mean().expand_as(change), atol=1e-4, rtol=1e-5)
    return float(change.mean())


def column(simulation, name):
    return [row[name] for row in simulation.log]


def write_speeds(path, seconds, bandwidth=1e9):
    rows = [f"{client},{one},{bandwidth}" for client, one in enumerate(seconds)]
    path.write_text("\n".join(["client,sample_seconds,bandwidth_mb", *rows]))
    return str(path)

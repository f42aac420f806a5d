"""Runs a method on a few made-up clients, with nothing above the engine."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import nn

from rayfl.core.training import Training
from rayfl.data.federation import Federation, Rows
from rayfl.engine.choice import ENGINES
from rayfl.engine.client import EngineClient, RoundContext
from rayfl.engine.cohort.support import unsupported_reason
from rayfl.models.architecture import Architecture
from rayfl.models.building import build_network

CLASSES = 3
IMAGE = (2, 6, 6)


class Net(nn.Module):
    """A module from its forward function and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def chain(*layers):
    """The layers, and then a linear head."""
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(CLASSES))


def mlp():
    return chain(nn.Flatten(), nn.LazyLinear(8), nn.Tanh())


def normed():
    return chain(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh())


class Given(Architecture):
    factory: object
    head: str | None = None

    def build(self, shape, classes):
        return self.factory()

    def head_name(self):
        return self.head


class InDefaultType(Federation):
    def samples(self, *arguments):
        x, y = super().samples(*arguments)
        return x.to(torch.get_default_dtype()), y


@dataclass
class Bench:
    """Clients of `sizes` samples. In float64 the engines agree so closely that no mistake can hide."""

    model: object  # an `Architecture`, or a function that gives a module
    shape: tuple = IMAGE
    sizes: tuple = (7, 13, 2, 10)
    head: str | None = None
    dtype: torch.dtype = torch.float64
    training: dict = field(default_factory=dict)
    context: dict = field(default_factory=dict)
    task: object = None
    inputs: object = None  # a function of a generator and a count, in place of normal numbers of `shape`

    def __post_init__(self):
        random, total = np.random.default_rng(0), sum(self.sizes) + 9
        x, y = random.standard_normal((total, *self.shape), np.float32), random.integers(CLASSES, size=total)
        if self.inputs:
            x = self.inputs(random, total)
        rows = Rows(np.arange(sum(self.sizes)), np.cumsum([0, *self.sizes]))
        names = np.arange(len(self.sizes)).astype(str)
        self.federation = InDefaultType(x, y, {"train": rows}, names, ("a", "b", "c"))
        is_named = isinstance(self.model, Architecture)
        architecture = self.model if is_named else Given(name="net", factory=self.model, head=self.head)
        with self.typed():
            self.examples = self.federation.samples(np.arange(total - 9, total))[0]
            self.network = build_network(architecture, self.examples, CLASSES, 0, self.task)
        self.start = self.network.read()

    @contextmanager
    def typed(self):
        torch.set_default_dtype(self.dtype)
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            torch.set_default_dtype(torch.float32)

    def unsupported_reason(self):
        with self.typed():
            return unsupported_reason(self.network, self.federation)

    def data(self, client):
        with self.typed():
            return self.federation.samples(self.federation.train.of(client))

    def run(self, name, method=lambda client: client.fit(), only=None, device=None):
        """The clients, after `method`."""
        network, start = self.network, self.start
        if device:
            network = copy.deepcopy(network)
            network.module.to(device)
            start = {name: tensor.to(device) for name, tensor in start.items()}
        engine = ENGINES[name](network, self.federation, device or torch.device("cpu"))
        training = Training(**{"epochs": 2, "batch_size": 4, "lr": 0.1} | self.training)
        context = RoundContext(0, 1, 1, training, start, frozenset(), {}, **self.context)
        clients = [
            EngineClient(engine, context, index, self.federation.train.of(index), {})
            for index in only or range(len(self.sizes))
        ]

        def work(client, submit):
            client.begin(submit)
            method(client)
            client.finish()

        with self.typed():
            engine.run([partial(work, client) for client in clients])
        return clients

    def agreed(self, method=lambda client: client.fit(), tolerance=1e-8):
        """The cohort engine's clients, which must have trained, and to the same end as the loop engine's."""
        assert self.unsupported_reason() is None
        cohort, loop = self.run("cohort", method), self.run("loop", method)
        assert_alike(cohort, loop, tolerance)
        assert any(self.changed(client) for client in cohort)
        return cohort

    def changed(self, client):
        return {name for name, tensor in client.weights.items() if not torch.equal(tensor, self.start[name])}


def assert_alike(ours, theirs, tolerance=1e-8):
    def outcome(clients):
        return [
            {"weights": c.weights, "state": c.state, "loss": c.loss_sum, "epochs": c.epoch_weights}
            for c in clients
        ]

    torch.testing.assert_close(outcome(ours), outcome(theirs), rtol=tolerance, atol=tolerance)

"""Three clients that train on whole batches, so that a paper's rule can be followed by hand."""

import copy

import torch
from torch.nn.functional import cross_entropy

from rayfl.simulation.devices import repeatable
from rayfl.simulation.personalization import personalize
from rayfl.simulation.rounds import conclude
from tests.support import MLP, Simulation, small

CLIENTS, CLASSES, LR, EPOCHS = range(3), 4, 0.2, 2
WHOLE_BATCHES = {
    "data.partition": {"name": "dirichlet", "clients": 3, "alpha": 0.5},
    "data.source.samples": 90,
    "clients_per_round": 3,
    "train": {"batch_size": 1000, "lr": LR, "epochs": EPOCHS},
    "engine.cohort_size": 3,
}


class ByHand:
    def __init__(self, name, changes=None, **options):
        experiment = small(MLP, WHOLE_BATCHES, changes or {}, algorithm={"name": name} | options)
        self.run = Simulation.of(experiment)
        job = self.run.job
        self._network, self.initial = copy.deepcopy(job.network), job.initial
        self._network.module.eval()
        self.data = [job.federation.samples(job.federation.train.of(client)) for client in CLIENTS]
        self.sizes = [len(y) for _, y in self.data]
        self.counts = [y.bincount(minlength=CLASSES).float() for _, y in self.data]
        self.group = job.network.layout.parameters

    def play(self, rounds=1):
        """The global weights afterwards."""
        return dict(self.run.play(rounds).weights)

    def concluded(self):
        """The global weights after the closing phase."""
        with repeatable(self.run.job):
            conclude(self.run.job, self.run.state, self.run.executor)
        return dict(self.run.weights)

    def forward(self, weights, client):
        return self._network.forward(self.data[client][0], weights)

    def loss(self, weights, client):
        return cross_entropy(self.forward(weights, client).logits, self.data[client][1])

    def gradient(self, weights, client, loss=None, names=None):
        live = {name: weights[name].clone().requires_grad_() for name in names or self.group()}
        value = (loss or self.loss)(weights | live, client)
        return dict(zip(live, torch.autograd.grad(value, list(live.values())), strict=True))

    def descend(self, weights, client, loss=None, names=None, steps=EPOCHS, lr=LR):
        for _ in range(steps):
            weights = moved(weights, self.gradient(weights, client, loss, names), -lr)
        return weights

    def average(self, models, sizes=None):
        sizes = sizes or self.sizes
        return {
            n: sum(m[n] * size for m, size in zip(models, sizes, strict=True)) / sum(sizes) for n in models[0]
        }

    def round(self, weights, loss=None, **options):
        return self.average([self.descend(weights, client, loss, **options) for client in CLIENTS])

    def scored(self, label=None):
        """The weights that each client is scored with."""
        state = self.run.state

        def task(worker, broadcast):
            [made] = personalize(worker, broadcast, [tuple(CLIENTS)], state.saved_by(tuple(CLIENTS)), label)
            return [model.weights for model in made.models]

        with repeatable(self.run.job):
            [models] = self.run.executor.map([task], state.broadcast)
        return models


def moved(weights, direction, factor):
    return weights | {name: weights[name] + factor * change for name, change in direction.items()}


def part(weights, names):
    return {name: weights[name] for name in names}


def assert_apart(ours, theirs):
    """By far more than `assert_close` allows, so that a comparison can tell the two rules apart."""
    assert max(float((ours[name] - theirs[name]).abs().max()) for name in ours) > 1e-3

"""Ordinary code that works on the CPU works on a GPU too."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import rayfl
from tests.gpu.support import ON_GPU
from tests.support import MLP, assert_close, simulate

pytestmark = pytest.mark.gpu


def assert_agree(changes, label=None):
    gpu, cpu = simulate(changes, ON_GPU), simulate(changes)
    assert gpu.executor.devices() != ["cpu"]
    assert_close(gpu.state.server_tensors(), cpu.state.server_tensors(), 1e-4)
    assert_close(*(torch.tensor(one.score(label).scores()["test"].loss) for one in (gpu, cpu)), 1e-3)


class Anchored(rayfl.FedAvg):
    """It keeps tensors and a module from `prepare`, which the server uses too."""

    _kept: tuple = ()

    def prepare(self, model):
        self._kept = model.weights, [nn.Linear(4, 4)]

    def train(self, client):
        first, [mixer] = self._kept
        client.fit(
            loss=lambda step: step.task_loss(mixer(step.forward().logits)),
            correction=lambda name, weight: weight - first[name],
        )
        client.state["seen"] = (
            client.state.get("seen", torch.zeros(4, device=client.device)) + client.class_counts
        )

    def update(self, server):
        server.weights = {
            name: w.lerp(self._kept[0][name], 0.1) for name, w in server.received["weights"].items()
        }


class Recalling(rayfl.Personalizer):
    _scale: object = None

    def prepare(self, model):
        self._scale = torch.linspace(1, 2, model.classes)

    def personalize(self, client):
        client.fit(loss=lambda step: step.task_loss(step.forward().logits * self._scale))


class Balanced(rayfl.Classification):
    _weights: object = None

    def prepare(self, y):
        self._weights = len(y) / y.bincount()

    def losses(self, output, y):
        return functional.cross_entropy(output, y, self._weights, reduction="none")


def test_what_a_method_has_kept_is_on_the_device_for_clients_and_on_the_cpu_for_the_server():
    assert_agree({**MLP, "algorithm": Anchored(), "personalize": Recalling(epochs=1, label="own")}, "own")


@pytest.mark.parametrize("method", ["moon", "fedavg"])
def test_what_a_task_has_kept_serves_training_and_scoring(method):
    personalize = {"name": "lora", "epochs": 2}
    assert_agree({**MLP, "task": Balanced(), "algorithm": method, "personalize": personalize}, "lora")


class Noisy(rayfl.FedAvg):
    def train(self, client):
        client.fit(loss=lambda step: step.task_loss(step.forward(step.x + torch.randn_like(step.x)).logits))


def test_each_client_draws_its_own_numbers_from_the_devices_generator():
    cohort, loop = (simulate(MLP, ON_GPU, algorithm=Noisy(), engine=engine) for engine in ("cohort", "loop"))
    assert_close(cohort.weights, loop.weights, 1e-4)


class Pooling(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(1, 2, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(18, 4)
        )


@pytest.mark.parametrize("engine", ["cohort", "loop"])
def test_adaptive_pooling_trains(engine):
    assert_agree({"model": f"{__file__}:Pooling", "engine": engine})


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.cell = nn.Linear(6, 5), getattr(nn, kind)(5, 7, batch_first=True)
        self.head = nn.Linear(7, 4)

    def forward(self, x):
        return self.head(self.cell(self.embed(x.squeeze(1)))[0].mean(1))


@pytest.mark.parametrize(
    ("kind", "changes", "label"),
    [
        ("RNN", {"personalize": {"name": "lora", "epochs": 1}}, "lora"),
        ("RNN", {"personalize": {"name": "sparse_ft", "epochs": 1}}, "sparse_ft"),
        ("LSTM", {"algorithm": {"name": "per_fedavg", "hessian": True}}, None),
        ("GRU", {"algorithm": {"name": "fedala", "tensors": 8, "max_epochs": 1}}, None),
    ],
)
def test_a_recurrent_layer_has_a_gradient_in_evaluation_mode(kind, changes, label):
    assert_agree({"model": {"name": f"{__file__}:Recurrent", "kind": kind}, "rounds": 2} | changes, label)
    assert torch.backends.cudnn.enabled

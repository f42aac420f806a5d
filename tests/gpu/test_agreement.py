"""A GPU's cohorts give what the loop engine gives on the CPU, to rounding. The clients are unequal."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn import functional

import rayfl
from rayfl.algorithms.fedpews import FedPeWS
from rayfl.engine.choice import EngineSettings
from rayfl.engine.cohort.pure_losses import PureLosses
from rayfl.simulation.devices import computing, pick_device
from tests.gpu.support import ALGORITHM_CHANGES, ON_GPU, PERSONALIZER_CHANGES
from tests.support import MLP, assert_close, simulate

pytestmark = pytest.mark.gpu


def both(*changes):
    gpu = simulate({"data.augment": "flip", "engine": "cohort"}, ON_GPU, *changes)
    cpu = simulate({"data.augment": "flip", "engine": "loop"}, *changes)
    assert gpu.executor.devices() != ["cpu"]
    assert gpu.job.cohort_size == gpu.job.participants
    return gpu, cpu


def assert_agree(*changes, label=None):
    gpu, cpu = both(*changes)
    assert_close(gpu.state.server_tensors(), cpu.state.server_tensors(), 1e-4)
    assert_close(gpu.state.clients, cpu.state.clients, 1e-4)
    for column in ("train_loss", "bytes_up"):
        assert [row[column] for row in gpu.log] == pytest.approx([row[column] for row in cpu.log], rel=1e-4)
    np.testing.assert_allclose(*(one.score(label).scores()["test"].loss for one in (gpu, cpu)), rtol=1e-3)


@pytest.mark.parametrize("name", ALGORITHM_CHANGES)
def test_an_algorithm(name):
    assert_agree(ALGORITHM_CHANGES[name])


@pytest.mark.parametrize("name", PERSONALIZER_CHANGES)
def test_a_personalizer(name):
    assert_agree(PERSONALIZER_CHANGES[name], {"rounds": 1}, label=name)


WARMUP = {"name": "fedpews", "warmup_rounds": 2}
VARIANTS = {
    "clipping": {"train.max_grad_norm": 0.3},
    "a pull, clipped, under Adam": {
        **MLP,
        "algorithm": {"name": "fedprox", "mu": 1},
        "train": {"optimizer": "adam", "lr": 0.01, "max_grad_norm": 0.3, "batch_size": 8},
    },
    "two epochs with momentum, and stragglers": {
        "algorithm": "moon",
        "train": {"epochs": 2, "momentum": 0.5, "batch_size": 8},
        "conditions.stragglers": 0.5,
    },
    "changing masks with a pull and decay": {
        "algorithm": WARMUP | {"base": "fedprox"},
        "train.weight_decay": 0.1,
    },
    "masks by a threshold": {"algorithm": WARMUP | {"mask_threshold": 0.5}},
    "masks of one sparsity": {"algorithm": WARMUP | {"sparsity": 0.5}},
    "batches of one": {**MLP, "algorithm": "feddecorr", "train.batch_size": 1, "rounds": 1},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant(variant):
    assert_agree(VARIANTS[variant])


class OwnRule(FedPeWS):
    def draw(self, scores, random):
        return super().draw(scores + torch.rand((), generator=random), random)


def test_a_subclass_of_fedpews_still_gets_its_generator():
    assert_agree({"algorithm": OwnRule(warmup_rounds=2)})


class Pure(rayfl.FedAvg):
    """It uses all that a `Step` offers."""

    is_same_for_all: bool = True

    def train(self, client):
        scale = 1 if self.is_same_for_all else 1 + client.index

        def loss(step, own):
            logits, features = step.forward()
            value = step.task_loss(logits + own["drawn"])
            of_features, of_head = step.gradient(value, [features, step.weights["head.weight"]])
            doubled = step.forward(torch.cat([step.x, step.x + 1]), train=False).logits
            own["mean"] = own["mean"].lerp(features.detach().mean(0) + of_head.mean(), 0.5)
            pull = (features - own["mean"] - of_features).square().mean()
            return value + scale * 0.1 * pull + 0.01 * doubled.square().mean()

        own = {"mean": torch.zeros(12, device=client.device)}
        random = client.generator("noise")
        client.fit(loss=rayfl.PureLoss(loss, own, lambda: torch.randn(4, generator=random)))
        client.state["mean"] = own["mean"]


@pytest.mark.parametrize("is_same", [True, False])
def test_a_users_pure_loss_is_mapped_only_if_it_is_the_same_for_all(is_same):
    with patch.object(PureLosses, "compute", autospec=True, side_effect=PureLosses.compute) as compute:
        assert_agree({"algorithm": Pure(is_same_for_all=is_same)})
    assert compute.called == is_same


@pytest.mark.parametrize("slip", ["in place", "in one shape", "a Python value", "changed a Python"])
def test_a_pure_loss_that_breaks_its_rules_is_stopped(slip):
    class Slipping(rayfl.FedAvg):
        def train(self, client):
            steps = 0

            def loss(step, own):
                nonlocal steps
                if slip == "in place":
                    own["seen"].add_(1)
                elif slip == "in one shape":
                    own["seen"] = step.y.float()
                elif slip == "a Python value":
                    own["steps"] += 1
                else:
                    steps += 1
                return step.task_loss(step.forward().logits)

            client.fit(loss=rayfl.PureLoss(loss, {"seen": client.class_counts, "steps": 0}))

    with pytest.raises(rayfl.RunError, match=slip):
        simulate(ON_GPU, engine="cohort", algorithm=Slipping())


@pytest.mark.parametrize(("sides", "size"), [((4, 6), 2), ((5, 7), (3, 2)), ((1, 1), 7), ((4, 4), (None, 3))])
def test_adaptive_pooling_has_a_deterministic_gradient(sides, size):
    x = torch.randn(2, 3, *sides, generator=torch.Generator().manual_seed(0))

    def passes(x):
        pooled = functional.adaptive_avg_pool2d(x.requires_grad_(), size)
        return pooled.cpu(), torch.autograd.grad(pooled.square().sum(), x)[0].cpu()

    with computing(EngineSettings(), device := pick_device(use_gpu=True)):
        assert_close(passes(x.to(device)), passes(x))


NOISE = {"clip": 0.2, "noise_multiplier": 0.3}
ROUND_COMPONENTS = {
    "central privacy": MLP | {"privacy": NOISE | {"clip": "adaptive"}},
    "local privacy, quantized": MLP | {"privacy": NOISE | {"mode": "local"}, "compression.name": "quantize"},
    "top-k and a robust rule": {"compression": "top_k", "aggregation": "median", "attack": "noise"},
    "a sampler that asks for losses": {"sampler": "power_of_choice", "algorithm": "fedper", "attack": "ipm"},
    "fedasync": {"asynchronous": "fedasync"},
}


@pytest.mark.parametrize("name", ROUND_COMPONENTS)
def test_a_component_of_the_round(name):
    assert_agree(ROUND_COMPONENTS[name])

import math

import pytest
import torch

from rayfl.algorithms import ALGORITHMS
from rayfl.core.server import Server
from rayfl.core.tensors import Layout, Role
from tests.support import Simulation, assert_close, simulate, small


def steps(name, deltas, **options):
    """The server's weight after rounds whose mean updates are `deltas`."""
    algorithm = ALGORITHMS.parse({"name": name, "server": options})
    server = Server(Layout({"w": Role.PARAMETER}, {}), 1, {"w": torch.zeros((), dtype=torch.float64)})
    for delta in deltas:
        server.received = {"weights": {"w": server.weights["w"] + delta}}
        algorithm.update(server)
    return float(server.weights["w"])


@pytest.mark.parametrize("name", ["fedadam", "fedyogi"])
def test_the_first_adaptive_step(name):
    assert steps(name, [-2]) == pytest.approx(0.1 * 0.1 * -2 / (math.sqrt(0.001) * 2 + 1e-3))


@pytest.mark.parametrize(
    ("name", "options", "first_v", "second_v"),
    [("fedadagrad", {}, 4, 5), ("fedadam", {"beta2": 0.25}, 3, 1.5), ("fedyogi", {"beta2": 0.25}, 3, 2.25)],
)
def test_two_adaptive_steps(name, options, first_v, second_v):
    # Δ = 2, 1 and β₁ = ½ give m = 1, 1.
    expected = 1 / (math.sqrt(first_v) + 1) + 1 / (math.sqrt(second_v) + 1)
    assert steps(name, [2, 1], lr=1, beta1=0.5, tau=1, **options) == pytest.approx(expected)


def test_two_steps_with_momentum():
    assert steps("fedavgm", [2, 1], lr=0.5) == pytest.approx(0.5 * 2 + 0.5 * (0.9 * 2 + 1))


def test_fedavgm_without_momentum_is_fedavg():
    assert_close(
        simulate(algorithm={"name": "fedavgm", "server": {"momentum": 0}}).weights, simulate().weights
    )


def test_buffers_take_the_plain_mean_so_a_variance_stays_positive():
    adam = Simulation.of(small(algorithm={"name": "fedadam", "server": {"lr": 1}})).play()
    plain = simulate(rounds=1)
    for name in adam.job.network.layout.buffers():
        assert torch.equal(adam.weights[name], plain.weights[name])
    for _ in range(4):
        assert (adam.play().weights["body.1.running_var"] > 0).all()

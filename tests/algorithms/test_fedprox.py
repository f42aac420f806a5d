import numpy as np
import pytest
import torch

from rayfl.algorithms.fedprox import FedProx
from rayfl.core.penalties import proximal
from tests.support import MLP, Simulation, assert_close, simulate, small


class OnAQuadratic(FedProx):
    """The loss is ½‖w − 3‖² for the head's bias."""

    def train(self, client):
        def loss(step):
            return (step.weights["head.bias"] - 3).square().sum() / 2

        client.fit(loss=loss, correction=proximal(client.weights, self.mu))


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
def test_two_steps_on_a_quadratic(engine):
    train = {"lr": 0.1, "epochs": 2, "batch_size": 1000}
    simulation = Simulation.of(small(MLP, algorithm=OnAQuadratic(mu=2), train=train, engine=engine))
    simulation.weights["head.bias"].fill_(1)
    # 1 → 1 + 0.1·2 = 1.2 → 1.2 + 0.1·(1.8 − 2·0.2) = 1.34. An anchor that moved along would give 1.38.
    assert_close(simulation.play().weights["head.bias"], torch.full((4,), 1.34))


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
def test_mu_zero_is_fedavg(engine):
    fedprox = simulate(algorithm={"name": "fedprox", "mu": 0}, engine=engine)
    assert fedprox.state.fingerprint() == simulate(engine=engine).state.fingerprint()


def test_a_larger_mu_keeps_clients_nearer_the_start():
    def distance(mu):
        simulation = simulate(MLP, algorithm={"name": "fedprox", "mu": mu}, rounds=1)
        return sum(
            float((w - simulation.job.initial[name]).square().sum()) for name, w in simulation.weights.items()
        )

    assert (np.diff([distance(mu) for mu in (0, 1, 5)]) < 0).all()

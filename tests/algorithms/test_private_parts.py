"""FedPer, FedRep, FedBN and Local."""

import pytest
import torch

import rayfl
from rayfl.core.tensors import size_in_bytes
from tests.support import MLP, Simulation, assert_same_bits, simulate, small


@pytest.mark.parametrize(
    ("name", "prefix"), [("fedper", "head."), ("fedrep", "head."), ("fedbn", "body.1."), ("local", "")]
)
def test_private_tensors_never_reach_the_server(name, prefix):
    simulation = simulate(algorithm=name, rounds=1)
    private = {tensor for tensor in simulation.job.initial if tensor.startswith(prefix)}
    assert simulation.weights.keys() == simulation.job.initial.keys() - private
    assert simulation.log[0]["bytes_up"] == 5 * size_in_bytes(simulation.weights)
    assert [simulation.private_weights(client).keys() for client in simulation.state.clients] == [private] * 5


def test_private_tensors_survive_an_absence():
    simulation = simulate(algorithm="fedper", rounds=1, clients_per_round=3)
    before, visits = dict(simulation.state.clients), simulation.state.visits.copy()
    simulation.play()
    absent = [client for client in before if simulation.state.visits[client] == visits[client]]
    assert absent
    for client in absent:
        assert_same_bits(simulation.state.clients[client], before[client])


def test_fedrep_fits_the_head_to_the_frozen_body_first():
    class HeadOnly(rayfl.FedAvg):
        private = ("head",)

        def train(self, client):
            client.fit("head", epochs=3)

    fedrep = simulate(algorithm={"name": "fedrep", "head_epochs": 3}, rounds=1)
    heads = simulate(algorithm=HeadOnly(), rounds=1)
    assert_same_bits(fedrep.state.clients, heads.state.clients)
    assert not torch.allclose(fedrep.weights["body.0.weight"], heads.weights["body.0.weight"])


def test_fedbn_finds_layers_by_type():
    job = Simulation.of(small(algorithm="fedbn", model={"name": "resnet8", "width": 2})).job
    assert "body.5.shortcut.1.running_mean" in job.private
    assert "body.5.shortcut.0.weight" not in job.private


def test_fedbn_needs_batchnorm():
    with pytest.raises(rayfl.InputError, match=r"the model has none.*norm: batch"):
        Simulation.of(small(MLP, algorithm="fedbn"))

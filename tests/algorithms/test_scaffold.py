import pytest
import torch

import rayfl
from tests.support import MLP, Simulation, assert_close, simulate, small


def test_the_first_round_is_unweighted_fedavg_and_the_second_is_not():
    scaffold = simulate(algorithm="scaffold", rounds=1)
    fedavg = simulate({"algorithm.weighting": "uniform"}, rounds=1)
    assert_close(scaffold.weights, fedavg.weights)
    assert not torch.allclose(
        scaffold.play().weights["head.bias"], fedavg.play().weights["head.bias"], atol=1e-4
    )


@pytest.mark.parametrize("participants", [2, 7])
def test_the_servers_control_is_the_mean_of_all_the_clients(participants):
    simulation = Simulation.of(small(algorithm="scaffold", clients_per_round=participants))
    for _ in range(4):
        state = simulation.play().state
        controls = [simulation.client_state(client)["control"] for client in state.clients]
        mean = {f"control/{name}": sum(control[name] for control in controls) / 7 for name in controls[0]}
        assert_close(state.broadcast.extras, mean)


def test_with_full_batches_it_follows_the_mean_gradient_whatever_the_local_drift():
    # With one step, c_i is client i's last gradient and c their mean, so the corrections cancel in the mean.
    changes = MLP | {"train.batch_size": 1000, "clients_per_round": 7}
    plain = simulate(changes, {"algorithm.weighting": "uniform"})
    assert_close(simulate(changes, algorithm="scaffold").weights, plain.weights)


def test_traffic_is_twice_fedavgs():
    scaffold, fedavg = (simulate(MLP, algorithm=name, rounds=1).log[0] for name in ("scaffold", "fedavg"))
    assert (scaffold["bytes_up"], scaffold["bytes_down"]) == (
        2 * fedavg["bytes_up"],
        2 * fedavg["bytes_down"],
    )


@pytest.mark.parametrize("train", [{"momentum": 0.9}, {"optimizer": "adam"}])
def test_it_needs_plain_sgd(train):
    with pytest.raises(rayfl.InputError, match="scaffold needs plain SGD"):
        Simulation.of(small(algorithm="scaffold", train=train))

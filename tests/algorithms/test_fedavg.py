import copy

import numpy as np
import pytest
import torch

from rayfl.core.randomness import generator
from rayfl.engine.batching import epoch
from rayfl.simulation.participation import sample_participants
from tests.support import MLP, Simulation, assert_close, assert_same_bits, simulate, small


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
@pytest.mark.parametrize(
    ("train", "optimizer"),
    [
        ({"lr": 0.05}, torch.optim.SGD),
        ({"lr": 0.05, "weight_decay": 0.1}, torch.optim.SGD),
        ({"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}, torch.optim.SGD),
        ({"lr": 0.002, "weight_decay": 0.01}, torch.optim.Adam),
        ({"lr": 0.002, "weight_decay": 0.5}, torch.optim.AdamW),
    ],
)
def test_it_matches_a_plain_pytorch_loop(engine, train, optimizer):
    settings = {**train, "optimizer": optimizer.__name__.lower(), "epochs": 2, "batch_size": 8}
    simulation = Simulation.of(small(train=settings, engine={"name": engine, "cohort_size": 3}))
    data, server = simulation.job.federation, copy.deepcopy(simulation.job.network.module)

    # Only the choice of participants and batches comes from rayfl.
    for round in (1, 2, 3):
        models, sizes = [], []
        for client in sample_participants(np.arange(7), 5, 0, round):
            model, rows = copy.deepcopy(server).train(), data.train.of(client)
            step = optimizer(model.parameters(), **train)
            for number in range(2):
                for batch in epoch(rows, 8, 0, generator(0, round, client, "batches", "train", number)):
                    x, y = torch.tensor(data.x[batch.rows]), torch.tensor(data.y[batch.rows])
                    step.zero_grad()
                    torch.nn.functional.cross_entropy(model(x), y).backward()
                    step.step()
            models.append(model.state_dict())
            sizes.append(len(rows))
        for name, tensor in server.state_dict().items():
            mean = sum(model[name] * size for model, size in zip(models, sizes, strict=True)) / sum(sizes)
            tensor.copy_(mean if tensor.is_floating_point() else mean.round())

    assert_close(simulation.play(3).weights, dict(server.state_dict()), 1e-4)


def test_one_full_batch_step_on_everyone_is_a_centralized_step():
    changes = MLP | {"train.batch_size": 1000, "clients_per_round": None}
    assert_close(simulate(changes).weights, simulate(changes, algorithm="centralized").weights)


def test_with_one_client_it_is_local_training():
    changes = {"data.partition.clients": 1, "clients_per_round": 1}
    assert_close(simulate(changes).weights, simulate(changes, algorithm="local").private_weights(0))


def test_uniform_weighting_is_the_plain_mean_of_the_clients_models():
    local = simulate(MLP, algorithm="local", rounds=1)
    models = [local.private_weights(client) for client in local.state.clients]
    mean = {name: torch.stack([model[name] for model in models]).mean(0) for name in models[0]}
    assert_close(simulate(MLP, {"algorithm.weighting": "uniform"}, rounds=1).weights, mean)


def test_a_schedule_sets_the_rate_of_each_round():
    scheduled = simulate({"train.schedule": {"name": "steps", "after": [1], "decay": 0.5}}, rounds=2)
    by_hand, first = Simulation.of(small({"train.lr": 0.025})), simulate(rounds=1)
    by_hand.state = first.state
    assert_same_bits(scheduled.weights, by_hand.play().weights)

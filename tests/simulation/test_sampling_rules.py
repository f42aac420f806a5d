from typing import Any

import numpy as np
import pytest
import torch
from scipy.stats import binom

import rayfl
from rayfl.core.errors import InputError
from tests.simulation.support import begun, column, shifting

MODEL_BYTES = 1984


def selections(simulation, rounds):
    """Whether each client is chosen in each round, with no training."""
    chosen = np.zeros((rounds, 7), bool)
    for simulation.state.round in range(rounds):
        chosen[simulation.state.round, simulation.job.sampler.select(simulation.state, None).participants] = (
            True
        )
    return chosen


def test_under_poisson_sampling_each_client_joins_by_itself():
    chosen = selections(begun(sampler="poisson", clients_per_round=2), 4000)
    np.testing.assert_allclose(chosen.mean(0), 2 / 7, atol=0.025)
    np.testing.assert_allclose(np.corrcoef(chosen.T), np.eye(7), atol=0.06)
    counts = np.bincount(chosen.sum(1), minlength=8) / 4000
    np.testing.assert_allclose(counts, binom.pmf(range(8), 7, 2 / 7), atol=0.025)


def test_the_chance_of_joining_does_not_rise_when_few_are_online():
    chosen = selections(begun({"conditions.availability": 0.4}, sampler="poisson", clients_per_round=2), 2000)
    assert chosen.sum(1).mean() == pytest.approx(3 * 2 / 7, abs=0.06)


def test_power_of_choice_with_no_spare_candidate_samples_by_size():
    simulation = begun(sampler={"name": "power_of_choice", "candidates": 1}, clients_per_round=1)
    sizes = simulation.job.federation.train.sizes()
    assert sizes.max() > 2 * sizes.min()
    np.testing.assert_allclose(selections(simulation, 4000).mean(0), sizes / sizes.sum(), atol=0.02)


def losses_by_hand(simulation):
    job, losses = simulation.job, []
    for client in range(7):
        job.network.load(job.initial | simulation.weights | simulation.private_weights(client))
        x, y = job.federation.samples(job.federation.train.of(client))
        losses.append(torch.nn.functional.cross_entropy(job.network.module.eval()(x), y).item())
    return np.array(losses)


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
@pytest.mark.parametrize("algorithm", ["fedavg", "fedper"])
def test_power_of_choice_among_all_takes_the_highest_losses(algorithm, engine):
    sampler = {"name": "power_of_choice", "candidates": 7}
    simulation = begun(
        {"train.lr": 0.5}, sampler=sampler, clients_per_round=2, algorithm=algorithm, engine=engine
    )
    for round in range(1, 5):
        highest = losses_by_hand(simulation).argsort()[-2:]
        assert set(np.flatnonzero(simulation.play().state.last_visit == round)) == set(highest)
    assert 2 * simulation.log[0]["bytes_down"] == 7 * simulation.log[0]["bytes_up"]
    assert simulation.job.algorithm.weighting == "uniform"


def test_the_clock_waits_for_the_candidates_losses():
    sampler = {"name": "power_of_choice", "candidates": 7, "samples": 3}
    clock = {"sample_seconds": 1, "bandwidth_mb": MODEL_BYTES / 1e7, "spread": 0}
    simulation = begun(sampler=sampler, clients_per_round=1, clock=clock).play()
    [samples] = simulation.job.federation.train.sizes()[simulation.state.visits > 0]
    assert column(simulation, "simulated_seconds") == [pytest.approx((10 + 1) + (samples + 10))]


class LongestAbsent(rayfl.SamplingRule):
    def choose(self, pool):
        return pool.clients[np.argsort(pool.last_visit[pool.clients], kind="stable")[: pool.count]]


def test_a_rule_of_ones_own_sees_the_visits():
    simulation = begun(shifting(), sampler=LongestAbsent(), clients_per_round=3).play(3)
    assert simulation.state.last_visit.tolist() == [3, 3, 1, 2, 2, 2, 3]


class Fixed(rayfl.SamplingRule):
    chosen: Any

    def choose(self, pool):
        if self.chosen == "offline":
            return np.setdiff1d(range(7), pool.clients)
        if self.chosen == "writes":
            pool.visits[0] = 5
        return self.chosen


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ([1, 7], "client 7, which is not in pool.clients"),
        ([-1], "client -1, which is not"),
        ("offline", "which is not in pool.clients"),
        ([True, False], "not a list of clients' indices"),
        (None, "not a list of clients' indices"),
        ("writes", "read-only"),
    ],
)
def test_a_wrong_choice_is_named(chosen, message):
    conditions = {"availability": 0.5} if chosen == "offline" else {}
    with pytest.raises(ValueError, match=message):
        begun(sampler=Fixed(chosen=chosen), conditions=conditions).play()


def test_a_rule_may_choose_no_one_but_no_one_twice():
    assert column(begun(sampler=Fixed(chosen=[])).play(), "participants") == [0]
    with pytest.raises(InputError, match="a client twice"):
        begun(sampler=Fixed(chosen=[2, 2])).play()


@pytest.mark.parametrize("candidates", [4, 8])
def test_candidates_lie_between_a_round_and_the_population(candidates):
    with pytest.raises(InputError, match="between the 5 clients of a round and the 7"):
        begun(sampler={"name": "power_of_choice", "candidates": candidates})

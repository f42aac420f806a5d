import math
import re

import numpy as np
import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.core.errors import InputError
from rayfl.simulation.accounting import epsilon_of
from rayfl.simulation.privacy import Privacy
from tests.simulation.support import EVERYONE, UNIFORM, begun, column, next_change, next_shift, shifting
from tests.support import MLP, assert_close, assert_same_bits, simulate, small

WIDE = {"model.hidden": [1000]}  # 41,004 parameters, so a measured deviation is within about 0.4%
SIZE = 496  # of the usual model


def private(**keys):
    return {"privacy": {"noise_multiplier": 1.0} | keys}


@pytest.mark.parametrize("algorithm", ["fedavg", "fedper", "fedavgm", "ditto"])
def test_without_noise_or_clipping_and_with_everyone_it_is_unweighted_fedavg(algorithm):
    ours = begun(EVERYONE, private(noise_multiplier=0, clip=1e30), algorithm=algorithm).play(3)
    plain = begun(EVERYONE, {"algorithm": algorithm}, UNIFORM).play(3)
    assert_close(ours.weights, plain.weights)
    assert_close(ours.state.clients, plain.state.clients)
    assert column(ours, "bytes_up") == column(plain, "bytes_up")
    assert "epsilon" not in ours.log[0]


def test_the_noise_has_its_deviation_whoever_came():
    simulation = begun(
        WIDE, shifting(), private(noise_multiplier=1.5, clip=0.2), clients_per_round=2, rounds=25
    )
    changes = [next_change(simulation) for _ in range(25)]
    assert {0, 1, 2, 3} <= set(column(simulation, "participants"))
    for change in changes:
        assert float(change.std()) == pytest.approx(1.5 * 0.2 / 2, rel=0.02)
        assert abs(float(change.mean())) < 0.004
    assert abs(np.corrcoef(changes[0], changes[1])[0, 1]) < 0.03


def test_the_denominator_is_the_expected_count():
    simulation = begun(shifting([1] * 7), private(noise_multiplier=0, clip=1e9), clients_per_round=3)
    shifts = [next_shift(simulation) for _ in range(8)]
    assert len(set(counts := column(simulation, "participants"))) > 2
    assert shifts == pytest.approx([count / 3 for count in counts], abs=1e-5)


@pytest.mark.parametrize("shift", [1e-3, 1, -1e6])
def test_one_client_moves_the_sum_by_at_most_the_clip(shift):
    others = [0.5, -0.01, 0.002, 3, 0, 1]
    with_it, without = (
        next_change(begun(EVERYONE, shifting([own, *others]), private(clip=0.3))) for own in (shift, 0)
    )
    assert float(7 * (with_it - without).norm()) == pytest.approx(min(0.3, abs(shift) * SIZE**0.5), rel=1e-3)


@pytest.mark.parametrize("others", [1, math.nan])
def test_an_update_that_diverges_counts_as_zero(others):
    simulation = begun(EVERYONE, shifting([1] * 7), private(), on_divergence="exclude")
    vars(simulation.job.algorithm)["shifts"] = (math.nan, *[others] * 6)
    zero = begun(EVERYONE, shifting([0, *[np.nan_to_num(others)] * 6]), private())
    assert_close(simulation.play().weights, zero.play().weights)


def test_only_what_is_uploaded_gets_noise():
    simulation = begun(private(), algorithm="fedbabu", clients_per_round=1).play(3)
    initial = simulation.job.initial
    changed = {name for name, tensor in simulation.weights.items() if not tensor.equal(initial[name])}
    assert changed == set(simulation.job.network.layout.parameters("body"))


def test_an_adaptive_clip_takes_its_share_of_the_noise():
    privacy = Privacy(clip="adaptive", noise_multiplier=1)
    clipping, noise = privacy.central_steps(None, seed=0, rounds=1, expected=100, clients=1000)
    assert (noise.added, noise.multiplier, clipping.count_noise) == (pytest.approx(1.00504, abs=1e-5), 1, 5)
    with pytest.raises(InputError, match="at least 11 clients in a round"):
        privacy.central_steps(None, seed=0, rounds=1, expected=10, clients=1000)


@pytest.mark.parametrize(("shift", "exponent"), [(1, 0.1), (0, -0.1)])
def test_without_noise_the_clip_moves_by_a_fixed_factor(shift, exponent):
    simulation = begun(EVERYONE, shifting([shift] * 7), private(noise_multiplier=0, clip="adaptive"))
    norms = [float(next_change(simulation).norm()) for _ in range(3)]
    bounds = [0.1 * math.exp(exponent * round) for round in range(3)]
    assert column(simulation, "privacy_clip") == pytest.approx(bounds)
    assert norms == pytest.approx([shift * bound for bound in bounds], rel=1e-4)


def test_both_noises_of_an_adaptive_clip_have_their_deviations():
    simulation = begun(WIDE, EVERYONE, shifting(), private(noise_multiplier=0.5, clip="adaptive"), rounds=150)
    deviations = np.array([float(next_change(simulation).std()) for _ in range(20)])
    bounds = np.array(column(simulation.play(130), "privacy_clip"))
    on_updates = (0.5**-2 - (2 * 7 / 20) ** -2) ** -0.5
    np.testing.assert_allclose(deviations, on_updates * bounds[:20] / 7, rtol=0.02)
    shares = 0.5 - np.diff(np.log(bounds)) / 0.2
    assert (shares.mean(), shares.std()) == (pytest.approx(1, abs=0.015), pytest.approx(1 / 20, rel=0.2))


def test_a_noise_cohort_has_the_epsilon_and_the_noise_of_the_larger_deployment():
    privacy = private(noise_multiplier=0.8, noise_cohort=1000, population=10**6, delta=1e-7)
    simulation = begun(WIDE, shifting(), privacy)
    assert float(next_change(simulation).std()) == pytest.approx(0.8 / 1000, rel=0.02)
    assert simulation.log[0]["epsilon"] == epsilon_of(0.8, 1e-3, 1, 1e-7)


def test_local_noise_hides_two_clips_and_is_accounted_by_visits():
    privacy = private(mode="local", noise_multiplier=2, clip=0.25)
    simulation = begun(WIDE, shifting(), privacy, clients_per_round=2, rounds=6)
    for _ in range(6):
        assert float(next_change(simulation).std()) == pytest.approx(2 * 2 * 0.25 / 2**0.5, rel=0.02)
        most = int(simulation.state.visits.max())
        assert simulation.log[-1]["epsilon"] == epsilon_of(2, 1, most, 1e-5)
    assert 1 < most < 6


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"privacy.mode": "local"},
        {"privacy.mode": "local", "asynchronous": {"buffer": 4}, "compression": "quantize"},
        {"privacy.mode": "local", "clock.over_select": 1.4, "aggregation": "median"},
    ],
)
def test_a_target_is_spent_by_the_last_round(changes, run):
    result = run(small(MLP, {"privacy": {"epsilon": 3, "clip": 0.01}}, changes, rounds=6))
    spent = result.rounds["epsilon"].to_pylist()
    assert spent == sorted(spent)
    assert 0 < spent[0] < 2.98 < spent[-1] == result.summary["training"]["epsilon"] <= 3
    assert any("protects no real data" in notice for notice in result.summary["notices"])


def test_rounds_may_grow_under_a_fixed_noise_but_not_under_a_target(run):
    target = run(small(MLP, {"privacy.epsilon": 3}))
    with pytest.raises(InputError, match=r"rounds: 3 -> 5 .*privacy\.epsilon"):
        run(small(MLP, {"privacy.epsilon": 3}, rounds=5), out=target.path)
    longer = run(small(MLP, private(), rounds=5), out=run(small(MLP, private())).path)
    fresh = run(small(MLP, private(), rounds=5))
    assert (longer.fingerprint, longer.rounds["epsilon"]) == (fresh.fingerprint, fresh.rounds["epsilon"])


def test_private_parts_and_personalizers_cost_nothing(run):
    experiments = (
        small(MLP, private()),
        small(MLP, private(), algorithm="fedper", personalize={"name": "ft", "epochs": 1}),
        small(private(), algorithm="fedbn"),
    )
    spent = {run(experiment).summary["training"]["epsilon"] for experiment in experiments}
    assert spent == {epsilon_of(1.0, 5 / 7, 3, 1e-5)}


class BySamples(rayfl.Algorithm):
    def train(self, client):
        client.fit()


class ByLoss(rayfl.SamplingRule):
    def choose(self, pool):
        return pool.clients[pool.losses(pool.clients) > 0]


REFUSED = [
    ({"model.norm": "batch"}, "statistics describe their data.*fedbn"),
    ({"algorithm": "scaffold"}, "also uploads 'control'.*such as fedavg"),
    ({"algorithm": "fednova"}, "also uploads 'update' and 'steps'"),
    ({"algorithm": "fedpac"}, "also uploads 'classes'"),
    ({"algorithm": "ccvr"}, "upload again after the last round"),
    ({"algorithm": "fedselect"}, "uploads a mask"),
    ({"algorithm": "centralized"}, "pools the data"),
    ({"algorithm.weighting": "samples"}, "by its samples.*algorithm.weighting: uniform"),
    ({"algorithm": BySamples()}, "by its samples.*method `weight`"),
    ({"sampler": "power_of_choice"}, "by the clients' losses.*poisson"),
    ({"sampler": ByLoss(), "privacy.mode": "local"}, "asks for the clients' losses"),
    ({"sampler": "uniform"}, "joins a round by itself.*sampler: poisson"),
    ({"aggregation": "median"}, "sized for a sum"),
    ({"aggregation": "clipped_mean"}, "adapts to the updates with no noise"),
    ({"compression": "top_k"}, "after it was clipped.*mode: local"),
    ({"attack": "alie"}, "reads the honest clients' updates"),
    ({"clock.over_select": 1.3}, "push another out"),
    ({"asynchronous": "fedbuff"}, "needs Poisson sampling"),
    ({"privacy": {"clip": 1}}, "either epsilon or noise_multiplier"),
    ({"privacy.clip": "auto"}, "above 0, or adaptive"),
    ({"privacy.quantile": 0.9}, "quantile does nothing"),
    ({"privacy.clip": "adaptive", "privacy.mode": "local"}, "no local noise"),
    ({"privacy.noise_cohort": 50}, "Give both"),
    ({"privacy.noise_cohort": 2, "privacy.population": 100}, "own rounds have 5"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[re.sub(r"\W+", " ", m) for _, m in REFUSED])
def test_a_leak_is_refused_with_the_reason_and_the_way_out(changes, message):
    with pytest.raises(InputError, match=message):
        begun(private(), changes)


def test_an_upload_that_begins_in_a_later_round_is_refused_then():
    class Late(rayfl.FedAvg):
        def train(self, client):
            if client.round == 2:
                client.send_sum("sizes", {"own": client.samples})

    simulation = begun(EVERYONE, private(), algorithm=Late()).play()
    with pytest.raises(InputError, match="in round 2 the algorithm uploads 'sizes'"):
        simulation.play()


WITH_A_CONSTANT = """
import torch

class Net(torch.nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.head = torch.nn.Linear(36, 4)
        self.register_buffer("offsets", torch.linspace(0, 1, 36), persistent)

    def forward(self, x):
        return self.head(x.flatten(1) + self.offsets)

def build(persistent=True):
    return Net(persistent)
"""


@pytest.fixture
def with_a_constant(tmp_path):
    (tmp_path / "constant.py").write_text(WITH_A_CONSTANT)
    return {"model": {"name": f"{tmp_path}/constant.py:build"}}


@pytest.mark.parametrize("engine", ["cohort", "loop"])
@pytest.mark.parametrize("mode", ["central", "local"])
def test_a_constant_buffer_is_allowed_and_stays_as_it_is(mode, engine, with_a_constant):
    saved, unsaved = (
        simulate(with_a_constant, {"model.persistent": one}, private(mode=mode), engine=engine)
        for one in (True, False)
    )
    assert_same_bits(saved.weights, dict(unsaved.weights) | {"offsets": saved.job.initial["offsets"]})


def test_a_buffer_that_changes_in_a_later_round_is_refused_then(with_a_constant):
    class Late(rayfl.FedAvg):
        def train(self, client):
            if client.round == 2:
                client.load({"offsets": client.weights["offsets"] + client.samples})

    simulation = simulate(with_a_constant, EVERYONE, private(), algorithm=Late(), rounds=1)
    with pytest.raises(InputError, match="the clients share offsets"):
        simulation.play()


def test_initial_weights_are_said_to_be_outside_epsilon(run):
    notices = run(small(MLP, private(), init=str(run(small(MLP)).path))).summary["notices"]
    assert "ε does not cover the data that the weights of init were trained on." in notices


def test_a_closing_phase_adds_no_noise(run):
    class Closing(rayfl.FedAvg):
        def conclude(self, client):
            client.state["closed"] = 1

    closing, plain = (run(small(MLP, private(), algorithm=one)).weights() for one in (Closing(), "fedavg"))
    assert_close(closing, plain, 1e-6)


def test_the_defaults_that_follow_privacy_go_with_it():
    with_it = read_experiment({}, private())
    assert (with_it.sampler.name, with_it.algorithm.weighting) == ("poisson", "uniform")
    assert read_experiment(with_it.to_dict()) == with_it
    assert read_experiment(with_it, {"privacy": None}).to_dict() == read_experiment({}).to_dict()
    target = read_experiment(with_it, {"privacy.epsilon": 2}).privacy
    assert (target.epsilon, target.noise_multiplier) == (2, None)


def test_a_delta_that_protects_no_one_gets_a_caution(run):
    [caution] = run(small(MLP, private(delta=0.2))).summary["cautions"]
    assert caution.startswith("privacy.delta is 0.2")

import numpy as np
import pytest
import torch

from rayfl.core.errors import InputError
from rayfl.runner.footprint import Footprint, require_room
from rayfl.runner.preparation import prepare
from rayfl.simulation.attacks import LittleIsEnough
from rayfl.simulation.robust_rules import AGGREGATION_RULES
from tests.simulation.support import EVERYONE, UNIFORM, begun, column, next_change, next_shift, shifting
from tests.support import MLP, assert_close, simulate, small

VALUES = np.array([8, 0, 100, 3, 10, 1, 7.0])
SIZE = 496


def combined(rule, rows):
    return AGGREGATION_RULES.parse(rule).combine(torch.tensor(rows).float().view(len(rows), -1)).tolist()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("median", 7),
        ({"name": "trimmed_mean", "faulty": 2}, 6),
        ("trimmed_mean", 5.8),  # a fifth of 7 is 1
        ({"name": "krum", "faulty": 2}, 7),
        ({"name": "multi_krum", "faulty": 2}, 3.8),
        ("geometric_median", 7),
        # Mixing gives 3.8, 3.8, 3.8, 5.8, 5.8, 5.8 and 25.6.
        ({"name": "trimmed_mean", "faulty": 2, "mixing": True}, (3.8 + 5.8 + 5.8) / 3),
        ({"name": "clipped_mean", "clip": 5 * SIZE**0.5}, (0 + 1 + 3 + 4 * 5) / 7),
    ],
)
def test_a_round_gives_the_value_that_is_computed_by_hand(rule, expected):
    assert next_shift(begun(EVERYONE, shifting(VALUES), aggregation=rule)) == pytest.approx(
        expected, abs=1e-3
    )


def test_the_median_of_an_even_count_is_the_mean_of_the_middle_two():
    assert combined("median", [[1, 40], [2, 10], [9, 30], [4, 0]]) == [3, 20]


def test_the_geometric_median_of_seven_points():
    points = [(0, 0), (1, 0), (0, 2), (3, 3), (4, 3), (5, 4.5), (40, -20)]
    assert combined("geometric_median", points) == pytest.approx([3.042, 2.553], abs=1e-3)


def test_krum_breaks_a_tie_towards_the_first_client():
    assert (combined("krum", [5, 6, 0, 1]), combined("krum", [1, 0, 6, 5])) == ([5], [1])


@pytest.mark.parametrize("name", ["median", "trimmed_mean", "krum", "multi_krum", "geometric_median"])
def test_a_rule_takes_any_count_and_any_size_of_block(name, monkeypatch):
    rule = {"name": name, "faulty": 3, "mixing": True}
    assert combined(rule, [[4, 2]]) == [4, 2]
    assert combined(rule, [[4, 2], [2, 0]]) == [3, 1]
    rows = np.random.default_rng(0).normal(size=(9, 50)).tolist()
    whole = combined(rule, rows)
    monkeypatch.setattr("rayfl.simulation.robust_rules._BLOCK_NUMBERS", 63)
    assert combined(rule, rows) == pytest.approx(whole, abs=1e-6)


def test_an_adaptive_norm_settles_at_its_quantile():
    simulation = begun(EVERYONE, shifting(np.arange(1, 8) / SIZE**0.5), aggregation="clipped_mean").play(150)
    assert column(simulation, "aggregation_clip")[-1] == pytest.approx(6, abs=0.15)


def test_statistics_take_the_plain_mean_under_any_rule_and_attack():
    plain, robust = simulate(UNIFORM, rounds=1), simulate(rounds=1, aggregation="krum", attack="noise")
    for name in plain.job.network.layout.buffers():
        assert_close(robust.weights[name], plain.weights[name])


def attacked(attack, **settings):
    simulation = begun(EVERYONE, shifting(VALUES), UNIFORM, attack=attack, **settings)
    return simulation, VALUES[simulation.job.faulty], np.delete(VALUES, simulation.job.faulty)


def test_a_sign_flip_reverses_the_faulty_clients_own_updates():
    simulation, faulty, honest = attacked({"name": "sign_flip", "share": 0.3, "scale": 3})
    assert len(faulty) == 2
    assert next_shift(simulation) == pytest.approx((honest.sum() - 3 * faulty.sum()) / 7)


def test_noise_has_its_mean_and_deviation():
    noise = {"name": "noise", "share": 0.3, "mean": 3.5, "std": 2}
    change = next_change(begun(EVERYONE, shifting(), UNIFORM, {"model.hidden": [1000]}, attack=noise))
    assert (float(change.mean()), float(change.std())) == pytest.approx((1, 2 * 2**0.5 / 7), rel=0.02)


def test_ipm_can_cancel_the_plain_mean():
    simulation, _, honest = attacked({"name": "ipm", "share": 0.3, "scale": 5 / 2})
    assert honest.mean() > 1
    assert next_shift(simulation) == pytest.approx(0, abs=1e-4)


def test_a_forged_update_is_clipped_like_any_other():
    simulation, _, honest = attacked(
        {"name": "ipm", "share": 0.3, "scale": 100}, aggregation={"name": "clipped_mean", "clip": SIZE**0.5}
    )
    assert next_shift(simulation) == pytest.approx((honest.clip(max=1).sum() - 2) / 7, abs=1e-4)


def test_an_informed_attack_keeps_the_algorithms_weights():
    simulation = begun(EVERYONE, shifting(VALUES), attack={"name": "ipm", "share": 0.3})
    sent, faulty = VALUES.copy(), simulation.job.faulty
    sent[faulty] = -2 * np.delete(VALUES, faulty).mean()
    expected = np.average(sent, weights=simulation.job.federation.train.sizes())
    assert next_shift(simulation) == pytest.approx(expected, abs=1e-4)


def test_alie_hides_within_the_honest_deviation():
    assert LittleIsEnough.usual_z(25, 5) == pytest.approx(0.2533, abs=1e-4)
    simulation, _, honest = attacked({"name": "alie", "share": 0.3})
    forged = honest.mean() - 0.2533 * honest.std(ddof=1)  # 3 of the 5 honest clients, as 12 of 20
    assert next_shift(simulation) == pytest.approx((honest.sum() + 2 * forged) / 7, abs=2e-3)


@pytest.mark.parametrize("attack", ["ipm", "alie"])
def test_an_informed_attack_survives_rounds_with_few_honest_clients(attack):
    simulation = begun(shifting(VALUES), clients_per_round=2, attack={"name": attack, "share": 0.6})
    shifts = [next_shift(simulation) for _ in range(12)]
    assert 0 in shifts  # no one was honest
    assert len(set(shifts)) > 2


def test_a_label_flip_changes_only_the_faulty_clients_training_labels():
    plain, job = begun().job.federation, begun(attack={"name": "label_flip", "share": 0.3}).job
    rows, expected = plain.train.of_clients(job.faulty).numbers, plain.y.copy()
    expected[rows] = 3 - expected[rows]
    assert len(rows)
    assert job.federation.y.tolist() == expected.tolist()


def test_a_share_of_zero_is_no_attack():
    assert_close(simulate(attack={"name": "sign_flip", "share": 0}).weights, simulate().weights)


def test_a_label_flip_needs_classes():
    numbers = {"data.source": {"x": np.eye(140, 3), "y": np.arange(140) / 3}}
    numbers["data.partition"] = {"name": "iid", "clients": 7}
    with pytest.raises(InputError, match="label_flip needs one class for each sample"):
        begun(numbers, task="regression", attack="label_flip")


def test_faulty_clients_are_fixed_and_are_left_out_of_every_score(run):
    changes = MLP, {"attack": {"name": "sign_flip", "share": 0.3}, "personalize": {"name": "ft", "epochs": 1}}
    job = prepare(small(*changes)).job
    assert job.faulty.tolist() == prepare(small(*changes, seed=5)).job.faulty.tolist()
    honest = set(np.delete(job.federation.names, job.faulty).tolist())
    result = run(small(*changes))
    rows = [row for row in result.clients.to_pylist() if (row["method"], row["split"]) == ("ft", "test")]
    assert {row["client"] for row in rows} == set(result.table("matrix")["other"].to_pylist()) == honest
    assert result.results["ft"]["test"]["local"] == pytest.approx(np.mean([row["score"] for row in rows]))
    assert (len(honest), result.summary["faulty_clients"]) == (5, 2)


def test_the_memory_of_a_rule_is_told_and_checked_before_the_run(monkeypatch, tmp_path):
    plain, median = (prepare(small(MLP, aggregation=rule)) for rule in ("mean", "median"))
    assert "median needs every update at once. For 5 clients, that takes about 19.8 kB" in median.notices[-1]
    usual = Footprint.of(plain)
    assert Footprint.of(median).driver - usual.driver == 2 * 5 * 4 * SIZE
    room = usual.data + usual.driver + usual.training
    monkeypatch.setattr("rayfl.runner.footprint.usable_memory", lambda: room)
    require_room(plain, tmp_path)
    with pytest.raises(InputError, match=r"19\.8 kB of the driver's is for the updates"):
        require_room(median, tmp_path)


def test_further_uploads_get_a_caution(run):
    [caution] = run(small(MLP, algorithm="scaffold", aggregation="median")).summary["cautions"]
    assert caution.startswith("scaffold also uploads 'control'")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"aggregation": {"name": "krum", "faulty": 2}}, "at least 7 clients in a round"),
        ({"aggregation": {"name": "trimmed_mean", "faulty": 3}}, "at least 7 clients in a round"),
        ({"aggregation": {"name": "median", "faulty": 1}}, "faulty does nothing"),
        ({"attack": {"name": "noise", "share": 0.01}}, "0 of the 7 clients"),
        ({"attack": {"name": "noise", "share": 0.99}}, "7 of the 7 clients"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        begun(changes)

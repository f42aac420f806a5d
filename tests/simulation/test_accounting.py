import subprocess
import sys

import pytest

from rayfl.core.errors import InputError
from rayfl.simulation import accounting
from rayfl.simulation.accounting import Spending, epsilon_of, noise_for


@pytest.mark.parametrize(
    ("rate", "noise", "rounds", "delta", "expected"),
    [
        (1, 1, 1, 1e-5, 4.3772),
        (0.1, 1, 100, 1e-5, 7.0466),
        (0.01, 1.1, 1000, 1e-5, 1.5154),
        (0.05, 2, 500, 1e-6, 2.8726),
        (120 / 3383, 1.2, 100, 1e-5, 1.7075),
        (1, 5, 100, 1e-5, 9.997),
        (1, 0.5, 1, 1e-5, 9.997),
    ],
)
def test_epsilon_is_just_above_that_of_googles_accountant(rate, noise, rounds, delta, expected):
    assert expected <= epsilon_of(noise, rate, rounds, delta) <= expected + 1e-2


@pytest.mark.parametrize(
    ("epsilon", "rate", "rounds", "delta", "expected"),
    [(2, 1e-3, 1500, 1e-6, 0.616), (1, 1, 1, 1e-5, 3.7306)],
)
def test_the_noise_for_a_target_spends_nearly_all_of_it(epsilon, rate, rounds, delta, expected):
    noise = noise_for(epsilon, rate, rounds, delta)
    assert noise == pytest.approx(expected, rel=5e-3)
    assert 0.995 * epsilon < epsilon_of(noise, rate, rounds, delta) <= epsilon


@pytest.mark.parametrize(("noise", "rate"), [(1, 0.1), (0.6, 0.001), (8, 1)])
def test_the_rounds_in_between_are_within_a_percent(noise, rate):
    spending = Spending.of(noise, rate, 60, 1e-5)
    assert (spending.after(0), spending.after(60)) == (0, epsilon_of(noise, rate, 60, 1e-5))
    for rounds in (5, 9, 19, 38, 53, 90):
        assert spending.after(rounds) == pytest.approx(epsilon_of(noise, rate, rounds, 1e-5), rel=1e-2)


@pytest.mark.parametrize(("noise", "rounds", "delta"), [(1e-3, 100, 1e-5), (1, 10**7, 1e-5), (1, 100, 1e-30)])
def test_extremes_still_get_a_bound(noise, rounds, delta):
    assert 7.05 < epsilon_of(noise, 0.1, rounds, delta) < float("inf")


def test_a_target_out_of_reach_is_refused():
    with pytest.raises(InputError, match="almost no noise"):
        noise_for(1e9, 1, 1, 1e-5)
    with pytest.raises(InputError, match="no noise can be shown"):
        noise_for(1e-9, 1, 10**6, 1e-20)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus.accountants.analysis", None)
    with pytest.raises(InputError, match=r"rayfl\[privacy\]"):
        accounting._opacus.__wrapped__()


@pytest.mark.slow
def test_the_library_leaves_the_programs_logging_alone():
    script = """
import logging
from rayfl.simulation.accounting import epsilon_of
epsilon_of(1, 1, 1, 1e-5)
assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

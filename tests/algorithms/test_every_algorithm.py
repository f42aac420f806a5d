"""What holds for every algorithm in the table."""

import numpy as np
import pytest

from rayfl.algorithms import ALGORITHMS
from rayfl.core.errors import InputError
from tests.support import ON_ADAPTERS, RANDOM, SETTINGS, assert_engines_agree, outcome, simulate, small

# Those on adapters need another model and have no cohorts: test_feddpa.py has the same tests for them.
pytestmark = pytest.mark.parametrize("name", [name for name in ALGORITHMS.entries if name not in ON_ADAPTERS])


def overrides(name):
    return {"algorithm": name} | SETTINGS.get(name, {})


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
def test_one_fingerprint_in_process_on_actors_and_after_a_resume(name, engine, run, two_actors):
    changes = (RANDOM, overrides(name), {"engine.name": engine, "personalize": {"name": "ft", "epochs": 1}})
    expected = outcome(run(small(*changes)))

    assert outcome(run(small(*changes), on=two_actors)) == expected

    begun = run(small(*changes, rounds=2, personalize=[]), on=two_actors)
    assert begun.fingerprint != expected[0]
    resumed = run(small(*changes, {"eval.every": 1}), out=begun.path)
    assert outcome(resumed) == expected
    assert resumed.rounds["round"].to_pylist() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("fast", ["compiled", "cohort"])
def test_the_engines_agree_to_rounding(name, fast):
    changes = {"data.augment": "flip"} | overrides(name)
    ours, loop = (simulate(changes, engine={"name": engine, "cohort_size": 3}) for engine in (fast, "loop"))
    assert_engines_agree(ours, loop)


@pytest.mark.slow
def test_it_learns(name):
    rounds = 30 if name == "moon" else 10
    simulation = simulate(overrides(name), {"data.source.separation": 12, "train.epochs": 2}, rounds=rounds)
    assert simulation.score().scores()["test"].metrics()["pooled"] > 0.8


def test_clients_of_one_sample_and_stragglers_take_part(name):
    changes = {"data.source.samples": 14, "data.partition": {"name": "iid", "clients": 7}}
    changes |= {"data.split": {"val": 0, "test": 0.5}, "conditions.stragglers": 0.5}
    simulation = simulate(overrides(name), changes, rounds=2)
    assert set(simulation.job.federation.train.sizes()) == {1}
    assert np.isfinite(simulation.score().scores()["test"].loss).all()


def test_it_runs_a_regression_or_says_that_it_needs_classes(name, tmp_path):
    x = np.random.default_rng(0).normal(size=(70, 1, 6, 6))
    np.savez(tmp_path / "data.npz", x=x, y=x.sum((1, 2, 3)))
    data = {"source": str(tmp_path / "data.npz"), "partition": {"name": "iid", "clients": 7}}
    changes = overrides(name), {"data": data, "task": "regression", "rounds": 2, "train.lr": 0.01}
    if name in ("ccvr", "fedetf", "fedfa", "fedrod", "fedpac", "gpfl", "pfedsd"):
        with pytest.raises(InputError, match=f"{name} is a method for classification"):
            simulate(*changes)
    else:
        assert np.isfinite(simulate(*changes).score().scores()["test"].loss).all()

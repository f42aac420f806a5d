"""What holds for every algorithm in the table."""

import pytest

from rayfl.algorithms import ALGORITHMS
from tests.support import ON_ADAPTERS, RANDOM, assert_close, simulate, small

# Adaptive servers divide by nearly zero at first, which would magnify rounding.
SETTINGS = {
    name: {"algorithm.server": {"tau": 0.1, "lr": 0.5}} for name in ("fedadagrad", "fedadam", "fedyogi")
}
SETTINGS["fedpews"] = {"algorithm.warmup_rounds": 2}
SETTINGS["fedpews_fixed"] = {"algorithm.warmup_rounds": 2, "model.channels": [8]}

# Those on adapters need another model and have no cohorts: test_feddpa.py has the same tests for them.
pytestmark = pytest.mark.parametrize("name", [name for name in ALGORITHMS.entries if name not in ON_ADAPTERS])


def overrides(name):
    return {"algorithm": name} | SETTINGS.get(name, {})


def outcome(result):
    return result.fingerprint, result.summary["fingerprints"], result.results


@pytest.mark.parametrize("engine", ["cohort", "loop"])
def test_one_fingerprint_in_process_on_actors_and_after_a_resume(name, engine, run, two_actors):
    changes = (RANDOM, overrides(name), {"engine.name": engine, "personalize": {"name": "ft", "epochs": 1}})
    expected = outcome(run(small(*changes)))

    assert outcome(run(small(*changes), on=two_actors)) == expected

    begun = run(small(*changes, rounds=2, personalize=[]), on=two_actors)
    assert begun.fingerprint != expected[0]
    resumed = run(small(*changes, {"eval.every": 1}), out=begun.path)
    assert outcome(resumed) == expected
    assert resumed.rounds["round"].to_pylist() == [1, 2, 3]


def test_the_engines_agree_to_rounding(name):
    changes = {"data.augment": "flip"} | overrides(name)
    cohort, loop = (
        simulate(changes, engine={"name": engine, "cohort_size": 3}) for engine in ("cohort", "loop")
    )
    assert_close(cohort.state.server_tensors(), loop.state.server_tensors(), 1e-4)
    assert_close(cohort.state.clients, loop.state.clients, 1e-4)
    assert [row["train_loss"] for row in cohort.log] == pytest.approx(
        [row["train_loss"] for row in loop.log], rel=1e-4
    )


def test_it_learns(name):
    simulation = simulate(overrides(name), {"data.source.separation": 12, "train.epochs": 2}, rounds=10)
    assert simulation.score().scores()["test"].metrics()["pooled"] > 0.8

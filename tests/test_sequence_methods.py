"""Every built-in method and diagnostic runs on the LSTM, or is refused before round 1 for what it needs."""

import numpy as np
import pytest

from rayfl.algorithms import ALGORITHMS
from rayfl.core.errors import InputError
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.personalize import PERSONALIZERS
from rayfl.runner.preparation import prepare
from rayfl.simulation.client_losses import measure_losses
from tests.sequences import SEQUENCES, algorithm_changes, personalizer, refusals, running
from tests.support import assert_engines_agree, outcome, simulate, small

# The engine that each task's fingerprints are taken on.
ENGINES = {"classification": "cohort", "next_token": "loop"}


def cases(registry):
    return [(task, name) for task in SEQUENCES for name in running(registry, task)]


def assert_one_outcome(run, two_actors, *changes):
    """In-process, and on two actors with a resume. It gives the first result."""
    here = run(small(*changes, rounds=2))
    begun = run(small(*changes, rounds=1, personalize=[]), on=two_actors)
    assert begun.fingerprint != here.fingerprint
    assert outcome(run(small(*changes, rounds=2), out=begun.path, on=two_actors)) == outcome(here)
    return here


@pytest.mark.parametrize(("task", "name"), [(task, name) for task in SEQUENCES for name in refusals(task)])
def test_a_refusal_names_the_need(task, name):
    if name in DIAGNOSTICS.entries:
        changes = {"eval.diagnostics": name}
    else:
        changes = {"algorithm" if name in ALGORITHMS.entries else "personalize": name}
    with pytest.raises(InputError, match=refusals(task)[name]):
        prepare(small(SEQUENCES[task], changes))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "name"), cases(ALGORITHMS))
def test_an_algorithm_has_one_fingerprint_and_the_engines_agree(task, name, run, two_actors):
    changes = SEQUENCES[task], algorithm_changes(name)
    assert_one_outcome(run, two_actors, *changes, {"engine.name": ENGINES[task]})
    assert_engines_agree(*(simulate(*changes, {"engine.name": e}, rounds=2) for e in ("cohort", "loop")))


@pytest.mark.slow
@pytest.mark.parametrize("task", SEQUENCES)
def test_the_personalizers_and_the_diagnostics_have_one_outcome(task, run, two_actors):
    names, diagnostics = running(PERSONALIZERS, task), running(DIAGNOSTICS, task)
    briefly = [{"name": name} | ({"epochs": 2} if name == "mismatch" else {}) for name in diagnostics]
    changes = {"engine.name": ENGINES[task], "personalize": list(map(personalizer, names))}
    result = assert_one_outcome(run, two_actors, SEQUENCES[task], changes, {"eval.diagnostics": briefly})

    fingerprints = result.summary["fingerprints"]
    assert len({fingerprints[name] for name in names}) == len(names) - 1  # after FedAvg, adapt is ft
    for name in diagnostics:
        diagnostic = DIAGNOSTICS.entries[name]
        values = [result.results["ft"]["test"][metric] for metric in diagnostic.metrics]
        values += [result.rounds[column].to_pylist()[-1] for column in diagnostic.round_metrics]
        assert np.isfinite(values).all() if values else len(result.table(name))


@pytest.mark.slow
@pytest.mark.parametrize("task", SEQUENCES)
def test_the_engines_agree_on_the_personalizers(task):
    names = running(PERSONALIZERS, task)
    changes = SEQUENCES[task], {"personalize": list(map(personalizer, names)), "rounds": 1}
    cohort, loop = (simulate(*changes, {"engine.name": engine}) for engine in ("cohort", "loop"))
    for name in names:
        assert cohort.job.personalizations[name].engine.name == "cohort"
        assert_engines_agree(cohort, loop, name)


@pytest.mark.slow
def test_etf_ft_follows_fedetf(run, two_actors):
    changes = {"algorithm": "fedetf", "personalize": {"name": "etf_ft", "epochs": 1, "alternations": 1}}
    assert "etf_ft" in assert_one_outcome(run, two_actors, SEQUENCES["classification"], changes).results


def test_a_sampler_gets_each_clients_loss_over_its_real_positions():
    simulation = simulate(SEQUENCES["next_token"], sampler="power_of_choice", rounds=1)
    federation, network = simulation.job.federation, simulation.job.network
    [loss] = measure_losses(simulation.state, simulation.executor, np.array([1]), None)
    network.load(simulation.weights)
    x, y = federation.samples(federation.train.of(1))
    assert loss == pytest.approx(network.losses(network.logits(x), y).mean().item(), rel=1e-5)

"""What holds for every personalizer in the table."""

import numpy as np
import pytest

from rayfl.algorithms import ALGORITHMS
from rayfl.core.errors import InputError
from rayfl.personalize import PERSONALIZERS
from tests.support import MIXTURES, ON_ADAPTERS, RANDOM, assert_close, simulate, small

# etf_ft is tested with FedETF. fedthe, and those that train nothing, have tests of their own.
NAMES = [
    name for name, entry in PERSONALIZERS.entries.items() if entry.trains and name not in ("etf_ft", "fedthe")
]


def method(name, epochs=2):
    return {"name": name, "epochs": epochs} | ({"lp_epochs": epochs // 2} if name == "lp_ft" else {})


@pytest.mark.slow
def test_one_fingerprint_in_process_on_actors_and_alone(run, two_actors):
    experiment = small(RANDOM, algorithm="fedper", rounds=1, personalize=[method(name) for name in NAMES])
    here, there = run(experiment), run(experiment, on=two_actors)
    assert (here.summary["fingerprints"], here.results) == (there.summary["fingerprints"], there.results)
    assert len(set(here.summary["fingerprints"].values())) == len(NAMES) - 1  # after FedPer, adapt is lp

    backwards = run(small(RANDOM, algorithm="fedper", rounds=1, personalize=[method(n) for n in NAMES[::-1]]))
    assert backwards.summary["fingerprints"] == here.summary["fingerprints"]


@pytest.mark.parametrize("name", NAMES)
def test_the_engines_agree_to_rounding(name, personalized):
    loop, *others = (
        personalized(method(name, 4), {"engine.name": e})[0] for e in ("loop", "cohort", "compiled")
    )
    for other in others:
        assert_close(other.weights, loop.weights, 1e-4)


@pytest.fixture(scope="module")
def untrained():
    return simulate(personalize=[method(name, 0) for name in NAMES], rounds=1)


@pytest.mark.parametrize("name", NAMES)
def test_with_no_epochs_it_is_the_federated_model_and_is_compiled(name, untrained):
    scores, federated = (untrained.score(label).scores()["test"] for label in (name, None))
    np.testing.assert_allclose(scores.loss, federated.loss, rtol=1e-5)
    metrics = scores.metrics()
    assert metrics["local"] == pytest.approx(metrics["global"])
    assert metrics["local"] == pytest.approx(metrics["overall"])
    assert untrained.job.personalizations[name].engine.name == "compiled"


@pytest.mark.parametrize("name", NAMES)
def test_it_fits_the_clients_training_data(name, personalized):
    client, start = personalized(method(name, 10))

    def loss():
        output, y = client.outputs()
        return float(-output.logits.log_softmax(1)[range(len(y)), y].mean())

    after = loss()
    client.load(start)
    assert after < 0.95 * loss()


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm", [name for name in ALGORITHMS.entries if name not in (*ON_ADAPTERS, *MIXTURES)]
)
def test_each_follows_any_algorithm_or_is_refused(algorithm):
    changes = {"data.partition.clients": 2, "data.source.samples": 24, "clients_per_round": 2, "rounds": 1}
    changes |= {"algorithm": algorithm, "train.batch_size": 64}
    idle = [method(name, 0) | {"label": f"idle {name}"} for name in ("lora", "adapter")]
    trained = [method(name, 1) for name in NAMES]
    trained += [{"name": "prior"}, {"name": "knn_per"}]
    trained += [{"name": "etf_ft", "alternations": 1}] * (algorithm == "fedetf")
    simulation = simulate(changes, personalize=idle + trained)

    def losses(label=None):
        return simulation.score(label).scores()["test"].loss

    federated = losses()
    for one in idle:
        np.testing.assert_allclose(losses(one["label"]), federated, rtol=1e-5)
    for one in trained:
        assert np.abs(losses(one["name"]) - federated).max() > 0
    for name in ("mix", "etf_ft")[: 1 if algorithm == "fedetf" else 2]:
        with pytest.raises(InputError, match=name):
            simulate(changes, personalize=name)

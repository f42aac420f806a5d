import pytest
import torch
from torch.nn.functional import cross_entropy

import rayfl
from rayfl.cli.exporting import export
from tests.support import MLP, Simulation, assert_close, outcome, simulate, small

FEDTHE = {"name": "fedthe", "epochs": 3, "lr": 0.1}


def ensemble(shared, personal, to_all, to_own):
    """The paper's rule for one sample, with PyTorch's Adam."""
    numbers = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.Adam([numbers], lr=0.1)
    agreement = torch.cosine_similarity(shared.softmax(0), personal.softmax(0), dim=0)
    for _ in range(20):
        e = numbers.softmax(0)
        entropy = torch.distributions.Categorical(logits=e[0] * shared + e[1] * personal).entropy()
        optimizer.zero_grad()
        (agreement * entropy + (1 - agreement) * (e[0] * to_all + e[1] * to_own)).backward()
        optimizer.step()
    e = numbers.detach().softmax(0)
    return e[0] * shared + e[1] * personal


def test_it_follows_its_rule_in_scores_and_exports(run, tmp_path):
    experiment = small(MLP, personalize=[FEDTHE, FEDTHE | {"name": "lp"}])
    result, federation = run(experiment), Simulation.of(experiment).job.federation
    model, probed = (one.requires_grad_(False) for one in (result.model(), result.model(2, "lp")))
    x, y = federation.samples(federation.splits["test"].of(2))
    centres = torch.stack(
        [model.body(federation.samples(federation.train.of(i))[0]).mean(0) for i in range(federation.clients)]
    )
    distances = torch.cdist(model.body(x), torch.stack([centres.mean(0), centres[2]]))
    expected = torch.stack([*map(ensemble, model(x), probed(x), *distances.T)])
    assert (expected - (model(x) + probed(x)) / 2).abs().max() > 0.05

    export(result.path, tmp_path / "model.pt2", "2", "fedthe", {})
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), expected, 1e-3)
    rows = [row for row in result.clients.to_pylist() if (row["client"], row["split"]) == ("2", "test")]
    [loss] = [row["loss"] for row in rows if row["method"] == "fedthe"]
    assert loss == pytest.approx(cross_entropy(expected, y).item(), rel=1e-3)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedrod", "ditto"])
def test_with_no_epochs_it_is_the_shared_model(algorithm, run):
    results = run(small(algorithm=algorithm, personalize=FEDTHE | {"epochs": 0})).results
    shared = results.get(f"{algorithm}.shared", results[algorithm])
    assert results["fedthe"]["test"]["loss"] == pytest.approx(shared["test"]["loss"], rel=1e-5)


def test_the_engines_agree_to_rounding():
    loop, *others = (
        simulate({"engine.name": engine}, personalize=FEDTHE).score("fedthe").scores()["test"].loss
        for engine in ("loop", "cohort", "compiled")
    )
    for other in others:
        assert other == pytest.approx(loop, rel=1e-3)


@pytest.mark.slow
def test_it_has_one_outcome_on_actors(run, two_actors):
    experiment = small(algorithm="fedrod", personalize=FEDTHE, new_clients=1)
    assert outcome(run(experiment)) == outcome(run(experiment, on=two_actors))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "fedper"}, "fedthe starts from a whole shared model, which fedper does not train"),
        ({"privacy": {"epsilon": 8}}, "under fedthe, clients upload more than their updates"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(rayfl.InputError, match=message):
        Simulation.of(small(MLP, changes, personalize=FEDTHE))

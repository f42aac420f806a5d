"""The personalizers that train nothing."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import rayfl
from rayfl.cli.exporting import export
from tests.support import MLP, Simulation, assert_close, outcome, small

METHODS = [
    "prior",
    "knn_per",
    {"name": "knn_per", "label": "no votes", "share": 0},
    {"name": "knn_per", "label": "nearest", "share": 1, "neighbours": 1},
]


def test_they_follow_their_rules_in_scores_and_exports(run, tmp_path):
    experiment = small(MLP, personalize=METHODS)
    result, federation = run(experiment), Simulation.of(experiment).job.federation
    (x, y), (trained, labels) = (federation.samples(federation.splits[s].of(2)) for s in ("test", "train"))
    model = result.model()
    distances, nearest = torch.cdist(model.body(x), model.body(trained)).square().topk(7, largest=False)
    votes = torch.zeros(len(x), 4).scatter_add(1, labels[nearest], (-distances / 12).softmax(1))
    expected = {
        "prior": model(x) + (labels.bincount(minlength=4) + 0.5).log(),
        "knn_per": ((votes + model(x).softmax(1)) / 2).log(),
        "no votes": model(x).log_softmax(1),
    }
    rows = [row for row in result.clients.to_pylist() if (row["client"], row["split"]) == ("2", "test")]
    for label, logits in expected.items():
        export(result.path, tmp_path / f"{label}.pt2", "2", label, {})
        assert_close(torch.export.load(tmp_path / f"{label}.pt2").module()(x), logits)
        [loss] = [row["loss"] for row in rows if row["method"] == label]
        assert loss == pytest.approx(cross_entropy(logits, y).item(), rel=1e-4)
    assert result.model(2, "nearest")(trained).argmax(1).tolist() == labels.tolist()


@pytest.mark.slow
def test_they_have_one_outcome_on_actors(run, two_actors):
    experiment = small(algorithm="fedper", personalize=METHODS)
    assert outcome(run(experiment)) == outcome(run(experiment, on=two_actors))


def test_a_training_option_is_refused():
    with pytest.raises(rayfl.InputError, match="prior trains nothing, so lr would do nothing"):
        small(personalize={"name": "prior", "lr": 0.3})

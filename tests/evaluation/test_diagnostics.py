import numpy as np
import pytest
import torch
from torch import nn

import rayfl
from rayfl.algorithms.fedpft import Transformation
from rayfl.core.uploads import Totals
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.evaluation.diagnostics.gradient_divergence import gradient_divergence, gradient_upload
from tests.support import MLP, RANDOM, Simulation, simulate, small

FT = {"name": "ft", "epochs": 2}


def further(simulation, diagnostic, label=None):
    return simulation.score(label, [diagnostic]).scores()["test"].further


def features(simulation, client, weights):
    network, data = simulation.job.network, simulation.job.federation
    network.load(weights)
    x, y = data.samples(data.splits["test"].of(client))
    return network.module.eval().body(x).detach(), y


@pytest.mark.slow
def test_diagnostics_change_nothing_and_are_the_same_on_actors(run, two_actors):
    changes = RANDOM | {"algorithm": "fedpft", "personalize": FT, "eval.every": 2}
    options = {"mismatch": {"epochs": 2, "curve": True}}
    every = [
        {"name": name} | options.get(name, {})
        for name in DIAGNOSTICS.entries
        if name not in ("activations", "mixing")
    ]
    plain = run(small(changes))
    here, there = (run(small(changes, {"eval.diagnostics": every}), on=on) for on in (None, two_actors))

    assert (here.fingerprint, here.summary["fingerprints"]) == (
        plain.fingerprint,
        plain.summary["fingerprints"],
    )
    assert here.results["ft"]["test"].items() > plain.results["ft"]["test"].items()
    assert here.results == there.results
    declared = {name for one in every for name in DIAGNOSTICS.entries[one["name"]].metrics}
    assert here.results["ft"]["test"].keys() - plain.results["ft"]["test"].keys() == declared
    for column in ("val/probe", "gradient_divergence"):
        assert here.rounds[column].is_valid().to_pylist() == [False, True, True]
        assert here.rounds[column] == there.rounds[column]
    points = here.table("tsne").to_pydict()
    assert set(points["method"]) == {"fedpft", "ft"}
    assert len(points["x"]) == 2 * 49


def test_distortion_by_hand():
    class Doubling(rayfl.Personalizer):
        def personalize(self, client):
            client.load({name: 2 * client.weights[name] for name in ("body.1.weight", "body.1.bias")})

    simulation = simulate(MLP, personalize=[Doubling(label="double"), "lp"], rounds=1)
    doubled = further(simulation, "distortion", "double")
    assert doubled["distortion"][3] == pytest.approx(
        features(simulation, 3, simulation.weights)[0].norm(dim=1).mean()
    )
    np.testing.assert_allclose(doubled["relative_distortion"], 1, rtol=1e-6)
    assert not further(simulation, "distortion", "lp")["distortion"].any()


def test_cosine_by_hand():
    simulation = simulate(MLP, rounds=1)
    f, y = features(simulation, 2, simulation.weights)
    rows = simulation.weights["head.weight"][y]
    expected = ((f * rows).sum(1) / f.norm(dim=1) / rows.norm(dim=1)).mean()
    assert further(simulation, "cosine")["cosine"][2] == pytest.approx(float(expected), abs=1e-6)


class OneLogit(nn.Module):
    def __init__(self, is_flat: bool):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Flatten(), nn.Linear(36, 12)), nn.Linear(12, 1)
        self.is_flat = is_flat

    def forward(self, x):
        logits = self.head(self.body(x))
        return logits.flatten() if self.is_flat else logits


@pytest.mark.parametrize("is_flat", [False, True])
def test_cosine_and_mismatch_read_one_logit_as_two_classes(is_flat):
    changes = {"data.source.classes": 2, "data.source.separation": 8, "data.partition.alpha": 100}
    simulation = simulate(changes, model={"name": f"{__name__}:OneLogit", "is_flat": is_flat})
    f, y = features(simulation, 2, simulation.weights)
    expected = (torch.cosine_similarity(f, simulation.weights["head.weight"]) * (2 * y - 1)).mean()
    assert further(simulation, "cosine")["cosine"][2] == pytest.approx(float(expected), abs=1e-6)
    found = further(simulation, {"name": "mismatch", "epochs": 10})
    assert min(found["probe"].mean(), found["match"].mean()) > 0.9


def test_with_no_fitting_match_is_origin():
    scores = simulate(algorithm="fedper").score(None, [{"name": "mismatch", "epochs": 0}]).scores()["test"]
    np.testing.assert_array_equal(scores.further["match"], scores.own)
    assert not scores.further["mismatch"].any()


def test_a_shuffled_head_shows_as_mismatch_and_leaves_the_probe_alone():
    simulation = simulate(MLP, {"data.source.separation": 8}, rounds=10)
    diagnostic = {"name": "mismatch", "lr": 0.05}
    sound = further(simulation, diagnostic)
    simulation.weights["head.weight"] = simulation.weights["head.weight"].roll(1, 0)
    shuffled = further(simulation, diagnostic)
    np.testing.assert_array_equal(shuffled["probe"], sound["probe"])
    assert shuffled["mismatch"].mean() > 0.6
    assert abs(sound["mismatch"].mean()) < 0.1


@pytest.mark.parametrize(
    ("second", "spread", "relative"), [([3, 4], 0, 0), ([-3, -4], 25, 1), ([3, 0], 4, 4 / 17)]
)
def test_gradient_divergence_by_hand(second, spread, relative):
    totals = Totals()
    for client, gradient in enumerate(([3, 4], second)):
        totals.add(client, "gradient", gradient_upload({"w": torch.tensor(gradient)}))
    assert list(gradient_divergence(totals).values()) == pytest.approx([spread, relative])


def test_gradient_divergence_is_taken_as_the_body_begins_to_train(run):
    gradients = []

    class Noting(rayfl.FedAvg):
        def train(self, client):
            client.fit("head", epochs=2)
            gradients.append(torch.cat([part.flatten() for part in client.gradient("body").values()]))
            client.fit()

    result = run(small({"eval.diagnostics": "gradient_divergence"}, algorithm=Noting(), rounds=1))
    expected = float(torch.stack(gradients).var(0, correction=0).sum())
    assert result.summary["training"]["gradient_divergence_max"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
def test_each_epoch_scores_as_a_personalizer_that_stops_there(engine, run):
    methods = [
        {"name": "lp_ft", "lp_epochs": 2, "epochs": epochs, "label": str(epochs)} for epochs in (2, 3, 4)
    ]
    result = run(small({"eval.diagnostics": "epochs", "engine.name": engine}, personalize=methods))
    curve = [
        row for row in result.table("epochs").to_pylist() if (row["method"], row["split"]) == ("4", "test")
    ]
    assert [row["epoch"] for row in curve] == [0, 1, 2, 3, 4]
    for epoch, label in ((0, "fedavg"), (2, "2"), (3, "3"), (4, "4")):
        for metric in ("local", "global", "loss"):
            assert curve[epoch][metric] == pytest.approx(result.results[label]["test"][metric], rel=1e-4)


def test_own_activation_by_hand():
    simulation = simulate({"model": {"name": "mlp", "hidden": [14]}}, rounds=1)
    sums = features(simulation, 3, simulation.weights)[0].sum(0)
    found = further(simulation, "activations")
    assert found["own_activation"][3] == pytest.approx(sums[6:8].sum() / sums.sum())
    assert found["own_neurons"][3] == pytest.approx(1 / 7)


def test_own_activation_follows_learned_masks():
    simulation = simulate(
        MLP, algorithm={"name": "fedpews", "warmup_rounds": 1}, rounds=1, clients_per_round=7
    )
    sums, own = (
        features(simulation, 3, simulation.weights)[0].sum(0),
        simulation.client_state(3)["scores"] >= 0,
    )
    assert further(simulation, "activations")["own_activation"][3] == pytest.approx(
        sums[own].sum() / sums.sum()
    )


def test_rounds_to_a_target(run):
    result = run(small(MLP, {"eval": {"every": 1, "target": 0.5}}, rounds=12))
    reached = [score >= 0.5 for score in result.rounds["test/pooled"].to_pylist()]
    assert result.summary["training"]["rounds_to_test_target"] == reached.index(True) + 1 > 1
    assert "rounds_to_test_target" not in run(small(MLP, {"eval.target": 1})).summary["training"]


def test_a_diagnostic_that_does_not_fit_the_model_is_refused():
    with pytest.raises(rayfl.InputError, match="no hidden neurons"):
        Simulation.of(small({"eval.diagnostics": "activations"}, model={"name": "mlp", "hidden": []}))


def test_attention_is_that_of_pytorchs_own_layer(run):
    experiment = small(
        MLP, {"eval.diagnostics": "attention"}, algorithm={"name": "fedpft", "prompts": 3, "heads": 2}
    )
    result, federation = run(experiment), Simulation.of(experiment).job.federation
    model, seen = result.model(2), []
    module = next(layer for layer in model.modules() if isinstance(layer, Transformation))
    with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(federation.samples(federation.splits["test"].of(2))[0])
    layer = nn.MultiheadAttention(seen[0].shape[1], 2, batch_first=True)
    layer.in_proj_weight.data = torch.cat([one.weight for one in module.maps[:3]])
    layer.in_proj_bias.data = torch.cat([one.bias for one in module.maps[:3]])
    tokens = torch.cat([seen[0][:, None], module.prompts.expand(len(seen[0]), -1, -1)], 1)
    shares = layer(tokens, tokens, tokens, average_attn_weights=False)[1][:, :, 0, 1:].detach()
    [row] = [row for row in result.clients.to_pylist() if (row["client"], row["split"]) == ("2", "test")]
    assert row["prompt_attention"] == pytest.approx(shares.sum(2).mean().item(), rel=1e-5)
    used = torch.distributions.Categorical(shares).perplexity().mean().item()
    assert row["prompts_used"] == pytest.approx(used, rel=1e-5)


@pytest.mark.parametrize("algorithm", ["fedavg", {"name": "fedpft", "prompts": 0}], ids=str)
def test_attention_needs_prompts(algorithm, run):
    with pytest.raises(rayfl.InputError, match="attention needs prompts"):
        run(small(MLP, {"eval.diagnostics": "attention"}, algorithm=algorithm))

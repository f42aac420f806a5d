import gc
import shutil

import numpy as np
import pytest
import torch

import rayfl
from rayfl.algorithms.feddpa_t import FedDPAT
from rayfl.algorithms.fedit import FedIT
from rayfl.core.tensors import size_in_bytes
from rayfl.models.foundation.weighting import similarities
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import repeatable
from rayfl.simulation.rounds import conclude
from rayfl.storage.checkpoints import Checkpoints
from tests.backbones import adapting
from tests.support import ON_ADAPTERS, Simulation, assert_close, assert_same_bits, simulate, small

pytestmark = pytest.mark.slow


@pytest.fixture
def images(backbones):
    return adapting(backbones("vit"))


@pytest.fixture
def text(backbones):
    return adapting(backbones("gpt2"))


def concluded(simulation):
    with repeatable(simulation.job):
        conclude(simulation.job, simulation.state, simulation.executor)
    return simulation


def mix(label, **options):
    return {"name": "mix", "label": label, **options}


def outcome(result):
    return result.fingerprint, result.summary["fingerprints"], result.results


@pytest.mark.parametrize(("name", "kind"), [*((name, "vit") for name in ON_ADAPTERS), ("feddpa_t", "gpt2")])
def test_one_fingerprint_in_process_on_actors_and_after_a_resume(name, kind, run, two_actors, backbones):
    changes = adapting(backbones(kind)), {"algorithm": name, "eval.diagnostics": "mixing"}
    expected = outcome(run(small(*changes)))
    begun = run(small(*changes, rounds=1))
    assert begun.fingerprint != expected[0]
    resumed = run(small(*changes), out=begun.path, on=two_actors)
    assert outcome(resumed) == expected
    assert resumed.rounds["seconds"][0] == begun.rounds["seconds"][0]  # not trained again


@pytest.mark.parametrize("name", [*ON_ADAPTERS, "local", "centralized"])
def test_it_learns(name, images, run):
    changes = {"data.source.separation": 12, "train.epochs": 3, "train.lr": 0.03, "data.source.samples": 160}
    result = run(small(images, changes, algorithm=name, rounds=3, clients_per_round=4))
    assert result.results[name]["test"]["pooled"] > 0.75


def test_the_shared_adapter_is_fedits_after_every_round_and_nothing_else_goes_up(text):
    simulations = [Simulation.of(small(text, algorithm=name, rounds=3)) for name in ON_ADAPTERS]
    for _ in range(3):
        fedit, *others = (simulation.play() for simulation in simulations)
        for other in others:
            assert_same_bits(other.weights, fedit.weights)
            assert other.log[-1]["bytes_up"] == 3 * size_in_bytes(fedit.weights)
    assert all(".adapter.shared." in name for name in fedit.weights)
    assert_same_bits(concluded(others[1]).weights, fedit.weights)


def test_each_phase_changes_its_own_adapter_alone(images):
    changed = []

    class Watching(FedDPAT):
        def train(self, client):
            fit, module = client.fit, client.model

            def watched(*groups, **settings):
                before = {name: t.clone() for name, t in module.named_parameters()}
                fit(*groups, **settings)
                names = [name for name, t in module.named_parameters() if not t.equal(before[name])]
                changed.append({name.split(".")[-2] for name in names})

            client.fit = watched
            super().train(client)

    simulate(images, algorithm=Watching(), clients_per_round=1)
    assert changed == [{"shared"}, {"local"}, {"shared"}]


def test_the_local_share_and_detaching_reach_the_local_adapter(images):
    def local(**options):
        simulation = simulate(images, algorithm={"name": "feddpa_t", **options}, clients_per_round=4)
        return simulation.private_weights(0)

    usual, name = local(), "head.local.weight"
    assert float(usual["share"]) == 0.5
    assert not usual[name].equal(local(local_share=0.3)[name])
    assert not usual[name].equal(local(detach_frozen=True)[name])


def test_factors_are_averaged_apart_whatever_the_clients_sizes(images):
    class Constant(FedIT):
        def train(self, client):
            client.load({n: torch.full_like(w, 1 + 2 * client.index) for n, w in client.weights.items()})

    simulation = simulate(images, {"data.partition.clients": 2}, algorithm=Constant(), clients_per_round=2)
    assert len(set(simulation.job.federation.train.sizes())) == 2
    assert all((weight == 2).all() for weight in simulation.weights.values())


def test_the_mix_reduces_to_fedit_and_to_fedlora(text):
    personalize = [mix("none", scale=0), mix("all", weight=1), mix("same")]
    dual = concluded(simulate(text, algorithm="feddpa_f", personalize=personalize))
    fedit, fedlora = simulate(text, algorithm="fedit"), concluded(simulate(text, algorithm="fedlora"))

    def scores(simulation, label=None):
        scores = simulation.score(label).scores()["test"]
        return scores.loss, np.broadcast_to(scores.cross, (4, 4))

    for label, other in (("none", fedit), ("all", fedlora), ("same", dual)):
        for ours, theirs in zip(scores(dual, label), scores(other), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert len({tuple(scores(one)[0]) for one in (dual, fedit, fedlora)}) == 3
    metrics = fedit.score().scores()["test"].metrics()
    assert metrics["local"] == pytest.approx(metrics["overall"])


def test_with_no_fine_tuning_the_local_adapter_is_the_shared_one(images):
    simulation = concluded(simulate(images, algorithm={"name": "feddpa_f", "local_epochs": 0}))
    local = {name.replace(".local.", ".shared."): w for name, w in simulation.private_weights(1).items()}
    assert float(local.pop("share")) == 1
    assert_same_bits(local, simulation.weights)


def test_a_client_that_has_no_local_adapter_predicts_as_fedit(images, run):
    result = run(small(images, algorithm="feddpa_t", new_clients=1, personalize=mix("fixed", weight=1)))
    shared = result.results["feddpa_t.shared.new"]["test"]["loss"]
    for label in ("feddpa_t.new", "fixed.new"):
        assert result.results[label]["test"]["loss"] == pytest.approx(shared)
    assert result.results["fixed"]["test"]["loss"] != pytest.approx(
        result.results["feddpa_t.shared"]["test"]["loss"]
    )


def test_similarities():
    query, others = torch.tensor([1.0, 0, 2]), torch.tensor([[1.0, 0, 2], [0, 3, 0], [6, 5, 7]])
    assert_close(similarities("cosine", query, others)[:2], torch.tensor([1.0, 0]))
    assert_close(similarities("pearson", query, others)[2], torch.tensor(1.0))
    assert_close(similarities("l2", query, others)[:2], torch.tensor([1, 1 / (1 + 14**0.5)]))


def test_the_weight_lies_within_its_scale_and_depends_on_the_input_alone(text, run):
    personalize = [mix("m", scale=0.6), mix("centred", centre=True, references="all")]
    result = run(small(text, {"eval.diagnostics": "mixing"}, algorithm="feddpa_f", personalize=personalize))
    model, x = result.model("last", "m"), prepare(small(text)).job.federation.samples(np.arange(0, 48, 4))[0]
    weigher, shares = model.weigher, model.shares(x)
    assert 0 < shares.min() < shares.max() <= 0.6

    def afresh(x):
        weigher._known.clear()
        return model.shares(x)

    padded = torch.nn.functional.pad(x, (0, 5), value=-1)
    assert_close(afresh(padded.flip(0)).flip(0), shares, 1e-5)
    assert_close(torch.cat([afresh(row[None]) for row in x]), shares, 1e-5)
    query, other = model.embed(x[:2])["token"]
    for reference, expected in (
        (query, 0.6),
        (other - other @ query / (query @ query) * query, 0),
        (-query, 0),
    ):
        weigher._references = reference.expand(7, -1)
        assert afresh(x[:1]).item() == pytest.approx(expected, abs=1e-6)

    plain, centred = (result.results[label]["test"] for label in ("feddpa_f", "centred"))
    assert centred["own_weight"] > centred["other_weight"] < plain["other_weight"]
    assert centred["weight_auroc"] > 0.5


def test_a_loaded_model_generates_what_was_scored_and_a_checkpoint_holds_only_adapters(text, run):
    result = run(small(text, {"train.epochs": 4, "model.rank": 4}, algorithm="feddpa_f"))
    job = prepare(small(text, {"model.rank": 4})).job
    texts = rayfl.Experiment.model_validate(result.config).data.source.load(None, 0).x
    for row in result.clients.to_pylist()[:4]:
        rows = job.federation.splits["test"].of(job.federation.names.tolist().index(row["client"]))
        answers = rayfl.load(result.path).model(row["client"]).generate(*texts[rows, :2].T.tolist())
        assert job.network.task.rouge1(answers, texts[rows, 2]).mean() == pytest.approx(row["score"])
    assert result.results["feddpa_f"]["test"]["local"] > 0

    stored = sum(path.stat().st_size for path in result.path.glob("checkpoints/**/*.states"))
    assert 4 * size_in_bytes(job.initial) < stored < 2 * 4 * 1.3 * size_in_bytes(job.initial)  # two are kept
    assert all(
        path.stat().st_size < 2.5 * size_in_bytes(job.initial) for path in result.path.glob("checkpoints/r*")
    )


def test_a_worker_holds_no_more_adapters_for_more_clients(images, tmp_path):
    def alive(clients):
        changes = {"data.partition": {"clients": clients}, "clients_per_round": clients}
        simulation = Simulation.of(small(images, changes, algorithm="feddpa_t"))
        simulation.state.clients = Checkpoints(tmp_path / str(clients)).new_store(clients, 0)  # all on disk
        simulation.play(2).score()
        gc.collect()
        return sum(type(o) is torch.Tensor and o.shape == (1, 2, 16) for o in gc.get_objects())

    assert 0 < alive(2) == alive(6)


def test_weightings_are_searched_without_training_again(images, tmp_path, monkeypatch):
    fits, fit = [], FedDPAT.train_local
    monkeypatch.setattr(FedDPAT, "train_local", lambda *arguments: fits.append(1) or fit(*arguments))
    sweep = {
        "experiment": small(images, algorithm="feddpa_t", personalize="mix").to_dict(),
        "metric": "val/loss",
        "space": {
            "personalize.scale": {"grid": [0.3, 1]},
            "personalize.similarity": {"grid": ["cosine", "l2"]},
        },
    }
    assert len(set(rayfl.sweep(sweep, tmp_path / "out", quiet=True).trials["score"].to_pylist())) == 4
    assert len(fits) == 3  # round 2's participants, once


def test_other_weights_under_the_same_name_are_refused_but_decoding_may_change(
    text, run, backbones, tmp_path
):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(backbones("gpt2"), tmp_path / "gpt2")
    first = run(small(text, algorithm="fedit"))
    again = run(
        small(adapting(folder), {"task.beams": 2, "model.eval_batch_size": 2}, algorithm="fedit"),
        out=first.path,
    )
    assert again.rounds["seconds"] == first.rounds["seconds"]
    save_file(
        {n: 2 * t for n, t in load_file(folder / "model.safetensors").items()}, folder / "model.safetensors"
    )
    with pytest.raises(rayfl.InputError, match="backbone: its contents have changed"):
        run(small(adapting(folder), algorithm="fedit"), out=first.path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "fedit", "model": "mlp"}, "fedit trains the adapters of a foundation model"),
        ({"algorithm": "fedit", "personalize": "mix"}, "mix needs two adapters"),
        ({"algorithm": "feddpa_f", "personalize": "ft"}, "only mix can follow it. Run ft after fedit"),
        ({"algorithm": {"name": "feddpa_f", "scale": 1}}, "personalize"),
        ({"algorithm": "feddpa_f", "personalize": mix("m", lr=1)}, "mix trains nothing, so lr"),
        ({"algorithm": "feddpa_f", "personalize": mix("m", weight=1, scale=1)}, "so scale would do nothing"),
    ],
)
def test_what_makes_no_sense_is_refused(changes, message, images):
    with pytest.raises(rayfl.InputError, match=message):
        prepare(small(images, changes))

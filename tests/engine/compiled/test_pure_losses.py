"""The fast paths of a `PureLoss` change no result, and leave alone what they could not repeat."""

import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

from rayfl import PureLoss, RunError
from rayfl.engine.compiled.engine import CompiledEngine
from rayfl.engine.compiled.recording import Recording
from tests.engine.compiled.support import bench_of
from tests.engine.support import assert_alike
from tests.support import SETTINGS, simulate

SIZES = (14, 13, 2, 17)


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 6), *middle, nn.ReLU(), nn.Linear(6, 3))


def with_batch_norm():
    return mlp(nn.BatchNorm1d(6))


def plainly(client, **options):
    """Gives the same function to `fit` as an ordinary loss, which has no fast path."""
    return type(client).fit(client, **options | {"loss": options["loss"].__call__})


def replays_of(work):
    with patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as replay:
        return work(), replay.call_count


def counted_and_compared(method, model=mlp, **options):
    bench = bench_of(model, (5,), sizes=SIZES, **options)
    fast, count = replays_of(lambda: bench.run("compiled", lambda client: method(client, client.fit)))
    plain, none = replays_of(lambda: bench.run("compiled", lambda c: method(c, partial(plainly, c))))
    with patch("rayfl.engine.compiled.replayed_loss._KEPT", 0):  # so every step is a recorded one
        assert_alike(fast, bench.run("compiled", lambda client: method(client, client.fit)), tolerance=0)
    assert_alike(fast, plain, tolerance=1e-6)
    assert any(map(bench.changed, fast))
    assert not none
    return count


def with_term(term):
    def loss(step, own):
        logits, features = step.forward()
        return step.task_loss(logits) + term(step, own, logits, features)

    return lambda client, fit: fit(loss=PureLoss(loss, {"table": torch.eye(3, 6) * (client.index + 1)}))


def written_over(step, own, logits, features):
    counts = torch.tensor([1.0, 2.0, 3.0]).index_add_(0, step.y, torch.ones(len(step.y)))
    return (logits * counts.unsqueeze_(0)).square().mean() * 0.01


def differentiated_twice(step, own, logits, features):
    [gradient] = torch.autograd.grad(logits.square().mean(), [step.weights["0.weight"]], create_graph=True)
    return gradient.square().sum() * 0.01


REPEATABLE = {
    "a table by label": lambda step, own, _, features: (features - own["table"][step.y]).square().mean(),
    "several results": lambda step, own, logits, _: (
        logits.sort(1).values[:, 0].mean() + logits.max(1)[0].std()
    ),
    "a constant that is written over": written_over,
    "a second derivative": differentiated_twice,
    "other types": lambda step, own, logits, _: (logits.double() * (logits > 0)).mean().float(),
    "a weight": lambda step, own, *_: step.weights["0.weight"].abs().sum() * 0.01,
}
UNREPEATABLE = {
    "item": lambda step, own, logits, _: logits.square().mean() * step.y.sum().item() * 0.01,
    "tolist": lambda step, own, logits, _: logits.square().mean() * sum(step.y.tolist()) * 0.01,
    "numpy": lambda step, own, logits, _: logits.square().mean() * float(step.y.numpy().mean()),
    "if": lambda step, own, logits, _: logits.mean() if step.y[0] else 0,
    "a mask as index": lambda step, own, logits, _: logits[step.y == 0].square().sum() * 0.01,
    "a draw": lambda step, own, logits, _: (logits * torch.rand(3)).mean(),
}


@pytest.mark.parametrize("model", [mlp, with_batch_norm])
@pytest.mark.parametrize("term", REPEATABLE)
def test_one_recording_serves_every_client(term, model, bounds_checks):
    # Of the batches of four: 6 and 4 and none and 6, in two epochs. The first is recorded.
    assert counted_and_compared(with_term(REPEATABLE[term]), model) == 15


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "name", ["mse_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy"]
)
def test_pytorchs_losses_are_replayed_without_a_warning(name, reduction, capfd):
    def term(step, own, logits, features):
        loss = getattr(nn.functional, name)
        return loss(features.sigmoid(), own["table"][step.y].clamp(max=1), reduction=reduction).mean()

    assert counted_and_compared(with_term(term)) == 15
    assert "Warning" not in capfd.readouterr().err


def test_an_operation_that_changes_an_argument_and_has_other_results_is_replayed():
    x, recording = torch.tensor([[0.0], [2.0]]), Recording()
    with recording.running():
        _, mean, _ = torch._native_batch_norm_legit(
            x, None, None, torch.zeros(1), torch.ones(1), True, 0.1, 1
        )
    x += 4
    recording.replay()
    assert mean.item() == 5


@pytest.mark.parametrize("term", UNREPEATABLE)
def test_a_loss_that_reads_values_or_draws_is_not_replayed(term):
    assert counted_and_compared(with_term(UNREPEATABLE[term])) == 0


def test_dropout_is_not_replayed():
    assert counted_and_compared(with_term(REPEATABLE["a weight"]), lambda: mlp(nn.Dropout(0.5))) == 0


@pytest.mark.parametrize("kind", ["a counter", "a list", "an iterator", "random"])
def test_a_loss_with_a_side_effect_is_not_replayed(kind):
    def method(client, fit):
        steps, seen, numbers = 0, [], iter(range(100))
        random.seed(client.index)

        def counting(step, own):
            nonlocal steps
            steps += 1
            return step.task_loss(step.forward().logits) / steps

        losses = {
            "a counter": counting,
            "a list": lambda step, own: seen.append(1) or step.task_loss(step.forward().logits) / len(seen),
            "an iterator": lambda step, own: step.task_loss(step.forward().logits) / (next(numbers) + 1),
            "random": lambda step, own: step.task_loss(step.forward().logits) * random.random(),
        }
        fit(loss=PureLoss(losses[kind]))

    assert counted_and_compared(method) == 0


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_what_differs_between_clients_outside_own_gets_a_recording_for_each(wrap):
    def method(client, fit):
        factor = wrap(1 / (client.index + 1))
        fit(loss=PureLoss(lambda step, own: step.task_loss(step.forward().logits) * factor))

    assert counted_and_compared(method) == 13


def test_assignments_draws_and_masks_reach_the_next_step_and_the_method():
    def loss(step, own):
        logits = step.forward().logits
        own["mean"] = 0.5 * own["mean"] + logits.detach().mean(0)
        own["earlier"] = {"x": own["earlier"]["y"], "y": own["drawn"]}
        own["mask"]["0.weight"] = own["drawn"][:, None] > 0.3
        return step.task_loss(logits - own["mean"]) * own["earlier"]["x"].mean()

    def method(client, fit):
        first = {"x": torch.zeros(6), "y": torch.ones(6)}
        own = {"mean": torch.zeros(3), "earlier": first, "mask": {}}
        draw = partial(torch.rand, 6, generator=client.generator("test"))
        fit(loss=PureLoss(loss, own, draw), mask=own["mask"], momentum=0.5)
        assert first["y"].sum() == 6
        client.state |= own

    assert counted_and_compared(method) == 14


def test_a_change_in_place_is_refused():
    loss = with_term(lambda step, own, logits, _: own["table"].mul_(2).sum() * logits.mean())
    with pytest.raises(RunError, match=r"changed own\['table'\] in place"):
        bench_of(mlp, (5,), sizes=SIZES).run("compiled", lambda client: loss(client, client.fit))


@pytest.mark.parametrize("teacher_moves", [False, True])
@pytest.mark.parametrize("model", [with_batch_norm, lambda: mlp(nn.Dropout(0.5))])
def test_a_constant_model_sees_each_sample_once(model, teacher_moves):
    def loss(step, own):
        with torch.no_grad():
            taught = step.forward(weights=own["teacher"], train=False).logits
        if teacher_moves:
            own["teacher"] = own["teacher"] | {"0.bias": own["teacher"]["0.bias"] + 0.1}
        logits = step.forward().logits
        return step.task_loss(logits) + (logits - taught).square().mean()

    def method(client, fit):
        teacher = client.weights | {"0.weight": client.weights["0.weight"] * (client.index + 2)}
        fit(loss=PureLoss(loss, {"teacher": teacher}))

    counted_and_compared(method, model)
    with patch.object(
        CompiledEngine, "outputs", autospec=True, side_effect=CompiledEngine.outputs
    ) as outputs:
        bench_of(model, (5,), sizes=SIZES).run("compiled", lambda client: method(client, client.fit))
    assert tuple(len(call.args[2]) for call in outputs.call_args_list) == SIZES


ALGORITHMS = ["moon", "fedpews", "fedpews_fixed", "apfl", "fedproto", "feduv", "pfedsd", "fedpm", "pfedme"]
ALGORITHMS += ["gpfl", "fedrod", "fedpac", "feddecorr", "feddr_plus", "spherefed"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_built_in_methods_are_replayed_with_the_same_bits(algorithm, monkeypatch):
    def fingerprint():
        changes = {"engine": "compiled", "model.norm": None, "clients_per_round": 7}
        return simulate({"algorithm": algorithm}, SETTINGS.get(algorithm, {}), changes).state.fingerprint()

    replayed, count = replays_of(fingerprint)
    monkeypatch.setattr("rayfl.engine.compiled.replayed_loss._FEWEST_STEPS", 10**9)
    assert count > 5
    assert replayed == fingerprint()

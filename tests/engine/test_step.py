"""A method's own loss, on both engines."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from tests.engine.support import Bench, Net, assert_alike, mlp, normed
from tests.support import assert_same_bits


def plain(client, step):
    return step.task_loss(step.forward().logits)


def on_features(client, step):
    """Couples the samples of a batch, so it would see any padding."""
    logits, features = step.forward()
    return step.task_loss(logits) + (features - features.mean(0)).square().mean()


def on_weights(client, step):
    return plain(client, step) + client.index * step.weights["4.weight"].square().sum()


def two_views(client, step):
    return plain(client, step) + step.task_loss(step.forward(step.x.flip(3)).logits)


def doubled_batch(client, step):
    logits = step.forward(torch.cat([step.x, -step.x])).logits
    return cross_entropy(logits, step.y.repeat(2))


def evaluating_first(client, step):
    return step.task_loss(step.forward(train=False).logits) + two_views(client, step)


def evaluating_last(client, step):
    return plain(client, step) + step.task_loss(step.forward(train=False).logits)


def distilled(client, step):
    with torch.no_grad():
        teacher = step.forward(weights=client.weights, train=False).logits
    logits = step.forward().logits
    return step.task_loss(logits) + (logits - teacher).square().mean()


def other_head(client, step):
    head = {name: client.weights[name] * client.index for name in ("4.weight", "4.bias")}
    return plain(client, step) + step.task_loss(step.forward(weights=head).logits)


def sharpness_aware(client, step):
    weights = {name: step.weights[name] for name in client.layout.parameters()}
    ascent = step.gradient(plain(client, step), list(weights.values()))
    moved = {name: w + 0.05 * g for (name, w), g in zip(weights.items(), ascent, strict=True)}
    return step.task_loss(step.forward(weights=moved).logits)


def adversarial(client, step):
    x = step.x.clone().requires_grad_()
    [ascent] = step.gradient(step.task_loss(step.forward(x, train=False).logits), [x])
    return step.task_loss(step.forward(step.x + ascent).logits)


def challenged_features(client, step):
    logits, features = step.forward()
    loss = step.task_loss(logits) + features.square().mean()
    by_features, by_logits = step.gradient(loss, [features, logits])
    return loss + (features * by_features).sum() + (logits * by_logits).sum()


def gated(client, step):
    """The gradient of a tensor of the method's own, which reaches the model through stand-ins."""
    gate = torch.ones(()).requires_grad_()
    logits = step.forward(weights={"4.weight": step.weights["4.weight"] * gate}).logits
    [slope] = step.gradient(step.task_loss(logits), [gate])
    return step.task_loss(logits) * (1 + slope.tanh() / 2)


def each_its_own_way(client, step):
    return [plain, sharpness_aware, evaluating_first, challenged_features][client.index](client, step)


LOSSES = [
    *(plain, on_features, on_weights, two_views, doubled_batch, evaluating_first, evaluating_last, distilled),
    *(other_head, sharpness_aware, adversarial, challenged_features, gated, each_its_own_way),
]


def fit_with(loss, *groups):
    return lambda client: client.fit(*groups, loss=lambda step: loss(client, step))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("sizes", [(7, 13, 2, 10), (8, 8, 8, 8)], ids=["padded", "even"])
@pytest.mark.parametrize("model", [mlp, normed])
def test_the_engines_agree(model, sizes, loss):
    bench = Bench(model, sizes=sizes, training={"momentum": 0.5, "weight_decay": 0.1, "lr": 0.05})
    start = copy.deepcopy(bench.start)
    bench.agreed(fit_with(loss))
    assert_same_bits(bench.start, start)


@pytest.mark.parametrize("engine", ["cohort", "loop"])
@pytest.mark.parametrize("group", ["all", "head"])
def test_the_tasks_loss_written_out_is_a_plain_fit(engine, group):
    bench = Bench(normed, training={"flooding": 1.0})
    assert_alike(bench.run(engine, fit_with(plain, group)), bench.run("loop", lambda c: c.fit(group)))


@pytest.mark.parametrize(
    ("loss", "passes"), [(two_views, 2), (evaluating_first, 2), (evaluating_last, 1), (distilled, 1)]
)
def test_each_training_pass_and_no_other_updates_the_statistics(loss, passes):
    for client in Bench(normed).agreed(fit_with(loss)):
        assert client.weights["1.num_batches_tracked"] == passes * client.steps


@pytest.mark.parametrize("engine", ["cohort", "loop"])
def test_statistics_that_stand_in_change_neither_themselves_nor_the_models(engine):
    bench = Bench(normed)
    buffers = {name: bench.start[name].clone() for name in bench.network.layout.buffers()}
    clients = bench.run(
        engine, fit_with(lambda _, step: step.task_loss(step.forward(weights=buffers).logits))
    )
    for weights in (buffers, *(client.weights for client in clients)):
        assert all(torch.equal(weights[name], bench.start[name]) for name in buffers)


@pytest.mark.parametrize("engine", ["cohort", "loop"])
def test_one_step_through_evaluation_and_training_passes_matches_plain_pytorch(engine):
    bench = Bench(normed, training={"epochs": 1, "batch_size": 100})
    module = copy.deepcopy(bench.network.module)
    for client in bench.run(engine, fit_with(evaluating_first)):
        (x, y), evaluated, trained = bench.data(client.index), copy.deepcopy(module), copy.deepcopy(module)
        cross_entropy(evaluated.eval()(x), y).backward()
        for view in (x, x.flip(3)):
            cross_entropy(trained.train()(view), y).backward()
        for ours, theirs in zip(trained.parameters(), evaluated.parameters(), strict=True):
            ours.data -= 0.1 * (ours.grad + theirs.grad)
        torch.testing.assert_close(client.weights, dict(trained.state_dict()))


def test_stand_ins_are_refused_under_activation_checkpointing_which_would_recompute_without_them():
    def forward(net, x):
        return net.fc(checkpoint(net.body, x, use_reentrant=False))

    bench = Bench(
        lambda: Net(forward, body=nn.Sequential(nn.Linear(5, 4), nn.Tanh()), fc=nn.Linear(4, 3)), (5,)
    )
    assert_alike(bench.run("loop", fit_with(distilled)), bench.run("cohort", fit_with(distilled)))
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        bench.run("loop", fit_with(sharpness_aware))

"""What `Client` promises a method, on both engines."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import rayfl
from rayfl.core.penalties import proximal
from tests.engine.support import Bench, assert_alike, chain, mlp, normed
from tests.support import assert_same_bits

engines = pytest.mark.parametrize("engine", ["cohort", "loop"])

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
TRAININGS = [
    {},
    {"weight_decay": 0.1},
    {"momentum": 0.9, "weight_decay": 0.1},
    {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.1},
    {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1},
    {"max_grad_norm": 0.5, "momentum": 0.5, "weight_decay": 0.1},
    {"max_grad_norm": 0.5, "optimizer": "adam", "lr": 0.01},
    {"flooding": 1.0},
]
trainings = pytest.mark.parametrize("training", TRAININGS, ids=lambda training: "-".join(map(str, training)))


def by_hand(client, head_rate=1, mu=0):
    """`fit` in plain PyTorch, through `client.model` and `client.batches`."""
    model, training, start = client.model, client.training, client.weights
    head = {"params": model[-1].parameters(), "lr": training.lr * head_rate}
    momentum = {"momentum": training.momentum} if training.momentum else {}
    optimizer = OPTIMIZERS[training.optimizer](
        [head, {"params": model[:-1].parameters()}],
        training.lr,
        weight_decay=training.weight_decay,
        **momentum,
    )
    for _ in range(training.epochs):
        for x, y in client.batches():
            loss = cross_entropy(model(x), y)
            if training.flooding:
                loss = (loss - training.flooding).abs() + training.flooding
            client.loss_sum += loss.item() * len(y)
            optimizer.zero_grad()
            (
                loss + mu / 2 * sum((w - start[n]).square().sum() for n, w in model.named_parameters())
            ).backward()
            if training.max_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), training.max_grad_norm)
            optimizer.step()


@engines
@trainings
@pytest.mark.parametrize("model", [mlp, normed])
def test_fit_is_plain_pytorch(engine, training, model):
    bench = Bench(model, training=training)
    assert_alike(bench.run(engine), bench.run(engine, by_hand), 1e-7)


@engines
@trainings
def test_rates_multiply_a_groups_learning_rate(engine, training):
    bench = Bench(mlp, training=training)
    fitted = bench.run(engine, lambda client: client.fit(rates={"head": 0.25}))
    assert_alike(fitted, bench.run("loop", lambda client: by_hand(client, head_rate=0.25)))


@engines
@trainings
def test_each_client_has_its_own_correction_or_none(engine, training):
    bench = Bench(mlp, training=training)
    fitted = bench.run(engine, lambda client: client.fit(correction=proximal(client.weights, client.index)))
    assert_alike(fitted, bench.run("loop", lambda client: by_hand(client, mu=client.index)))


@trainings
def test_a_mask_keeps_entries_exactly(training):
    def method(client):
        weights, random = client.weights, client.generator("mask")
        names = ("1.weight", "4.bias")
        client.state["mask"] = {
            name: torch.rand(weights[name].shape, generator=random) < 0.5 for name in names
        }
        client.fit(mask=client.state["mask"])

    bench = Bench(mlp, training=training)
    for client in bench.agreed(method):
        assert bench.changed(client) >= {"1.bias", "4.weight"}
        for name, mask in client.state["mask"].items():
            assert torch.equal(client.weights[name] != bench.start[name], mask)


@trainings
def test_the_loss_can_change_the_mask_at_each_step(training):
    def method(client):
        mask, seen = {}, []

        def loss(step):
            mask["4.bias"] = torch.arange(3) == (len(seen) + client.index) % 3
            seen.append(step.weights["4.bias"].detach().clone())
            return step.task_loss(step.forward().logits)

        client.fit(loss=loss, mask=mask)
        client.state["moved"] = torch.stack([*seen, client.weights["4.bias"]]).diff(dim=0) != 0

    for client in Bench(mlp, training=training).agreed(method):
        expected = (torch.arange(client.steps)[:, None] + client.index) % 3 == torch.arange(3)
        assert torch.equal(client.state["moved"], expected)


STATISTICS = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
HEAD, NORM = {"4.weight", "4.bias"}, {"1.weight", "1.bias"}


@pytest.mark.parametrize(
    ("groups", "options", "changed"),
    [
        (["head"], {}, HEAD),
        (["head"], {"update_statistics": True}, HEAD | STATISTICS),
        (["norm", "head"], {}, HEAD | NORM | STATISTICS),
        (["body"], {"update_statistics": False}, NORM | {"0.weight", "0.bias"}),
        (["0.weight"], {}, {"0.weight"} | STATISTICS),
    ],
)
def test_a_fit_changes_only_its_groups(groups, options, changed):
    bench = Bench(normed, training={"weight_decay": 0.1})
    for client in bench.agreed(lambda client: client.fit(*groups, **options)):
        assert bench.changed(client) == changed


def test_clients_of_one_cohort_can_take_different_paths():
    def method(client):
        if client.index % 2:
            client.fit("head", epochs=client.index)
        with torch.set_grad_enabled(client.index != 2):
            client.fit(lr=0.05 if client.index else 0.2, batch_size=3)
            assert torch.is_grad_enabled() == (client.index != 2)
        if client.index == 3:
            client.fit("body", momentum=0.5)

    assert [client.steps for client in Bench(normed).agreed(method)] == [4, 3 + 8, 2, 9 + 6 + 6]


@pytest.mark.parametrize("group", ["all", "head"])
@pytest.mark.parametrize("training", [{}, {"momentum": 0.9}])
def test_a_snapshot_is_the_weights_after_that_many_epochs(group, training):
    bench = Bench(normed, training=training, context={"keeps_epochs": True})
    clients = bench.agreed(lambda client: client.fit(group, epochs=3))
    for epochs in (1, 2, 3):
        shorter = bench.run("loop", lambda client, epochs=epochs: client.fit(group, epochs=epochs))
        torch.testing.assert_close(
            [c.epoch_weights[epochs - 1] for c in clients], [c.weights for c in shorter]
        )
    assert {len(client.epoch_weights) for client in clients} == {3}


@engines
def test_fits_take_a_streams_epochs_in_turn_and_leave_other_streams_alone(engine):
    def in_two(client):
        client.fit(epochs=1)
        weights, loss = client.weights, client.loss_sum
        client.fit(stream="aside")
        client.load(weights)
        client.loss_sum = loss
        client.fit(epochs=1)

    bench = Bench(normed)
    assert_alike(bench.run(engine, in_two), bench.run(engine))


@engines
def test_later_training_leaves_a_snapshot_of_the_weights_alone(engine):
    def method(client):
        client.fit()
        weights = client.weights
        copies = copy.deepcopy(weights)
        client.fit()
        by_hand(client)
        assert_same_bits(weights, copies)

    bench = Bench(normed)
    start = copy.deepcopy(bench.start)
    bench.run(engine, method)
    assert_same_bits(bench.start, start)


def test_the_module_and_fit_can_be_mixed():
    def method(client):
        with torch.no_grad():
            client.model[-1].bias.fill_(client.index)
        client.fit("body")
        client.gradient("head")
        assert client.model.training
        assert client.model[-1].bias.tolist() == [client.index] * 3
        by_hand(client)
        client.fit()

    Bench(normed).agreed(method)


@engines
def test_outputs_and_gradient_cover_all_the_data_in_evaluation_mode(engine):
    def method(client):
        client.fit(epochs=1, batch_size=100)
        weights = client.weights
        (logits, features), y = client.outputs()
        client.state.update(logits=logits, features=features, y=y, gradient=client.gradient("body"))
        assert_same_bits(client.weights, weights)

    bench = Bench(normed, sizes=(300, 5))  # more than one pass's batch
    for client in bench.run(engine, method):
        model, (x, y) = copy.deepcopy(bench.network.module).eval().requires_grad_(), bench.data(client.index)
        model.load_state_dict(client.weights)
        body = dict(model[:-1].named_parameters())
        gradient = dict(
            zip(body, torch.autograd.grad(cross_entropy(model(x), y), body.values()), strict=True)
        )
        expected = {"logits": model(x), "features": model[:-1](x), "y": y, "gradient": gradient}
        torch.testing.assert_close(client.state, expected)


def test_tiny_clients_train_with_batchnorm():
    bench = Bench(lambda: chain(nn.Linear(5, 4), nn.BatchNorm1d(4)), (5,), sizes=(1, 2, 3, 5, 9))
    clients = bench.agreed(tolerance=1e-6)
    assert all("0.weight" in bench.changed(client) for client in clients)
    # One sample has no statistics to add. A last batch of one sample joins the one before.
    assert [int(client.weights["1.num_batches_tracked"]) for client in clients] == [0, 2, 2, 2, 4]


@engines
def test_a_client_without_data_keeps_its_weights(engine):
    def method(client):
        client.fit()
        client.state["features"] = client.outputs()[0].features

    bench = Bench(mlp, sizes=(0, 5))
    empty, _ = bench.run(engine, method)
    assert (bench.changed(empty), empty.steps, empty.state["features"].shape) == (set(), 0, (0, 8))


def test_a_generator_depends_on_the_client_and_the_purpose():
    def method(client):
        client.state.update({p: torch.rand((), generator=client.generator(p)).item() for p in "ab"})

    bench = Bench(mlp)
    clients = bench.run("cohort", method)
    assert len({value for client in clients for value in client.state.values()}) == 8
    assert bench.run("loop", method, only=[2])[0].state == clients[2].state


def test_torchs_global_generator_belongs_to_the_client_whatever_its_mates_draw():
    def method(client):
        def loss(step):
            draws.append(torch.rand(()))
            logits = step.forward().logits
            draws.append(torch.rand(()))
            return step.task_loss(logits)

        draws = [torch.rand(())]
        client.fit()
        draws.append(torch.rand(()))
        client.fit(loss=loss)
        client.state["draws"] = torch.stack([*draws, torch.rand(())])

    draws = torch.cat([client.state["draws"] for client in Bench(mlp).agreed(method)])
    assert len(draws.unique()) == len(draws)


@engines
@pytest.mark.parametrize(
    ("method", "error", "message"),
    [
        (lambda c: c.fit("heed"), rayfl.InputError, "no group or submodule 'heed'. Did you mean 'head'"),
        (lambda c: c.fit("norm"), rayfl.InputError, "no parameter to train in norm"),
        (lambda c: c.fit(epoch=2), ValueError, "unknown key 'epoch'. Did you mean 'epochs'"),
        (lambda c: c.fit(mask={"w": torch.ones(1)}), KeyError, "the mask names 'w'"),
        (lambda c: c.load({"w": torch.ones(1)}), KeyError, "no unfrozen tensor 'w'"),
        (lambda c: c.load({"4.bias": torch.ones(1)}), ValueError, r"4.bias has shape \(3,\), not \(1,\)"),
        (lambda c: [c.send_sum("n", {}), c.send_each("n", {})], KeyError, "'n' has already been sent"),
        (lambda c: c.fit(loss=lambda step: step.forward(weights={"w": step.x})), KeyError, "no tensor 'w'"),
        (lambda c: c.fit(loss=lambda step: c.outputs()), RuntimeError, "inside fit"),
        (lambda c: c.fit(loss=lambda step: c.model(step.x)), RuntimeError, "inside fit"),
        (lambda c: c.fit(correction=lambda name, w: c.gradient()[name]), RuntimeError, "inside fit"),
    ],
)
def test_misuse_is_refused(engine, method, error, message):
    with pytest.raises(error, match=message):
        Bench(mlp).run(engine, method)
    assert torch.is_grad_enabled()


@engines
def test_after_step_sees_each_steps_result_and_can_replace_it(engine):
    bench, seen = Bench(mlp, training={"momentum": 0.5}), []

    def clipped(weights):
        seen.append(weights["4.bias"])
        return {"4.bias": weights["4.bias"].clamp(-0.01, 0.01)}

    [client] = bench.run(engine, lambda client: client.fit(after_step=clipped), only=[1])
    assert len(seen) == client.steps
    assert_same_bits(client.weights["4.bias"], seen[-1].clamp(-0.01, 0.01))
    assert seen[-1].abs().max() > 0.01
    with pytest.raises(ValueError, match=r"after_step gave '4\.bias'"):
        bench.run(
            engine, lambda client: client.fit("body", after_step=lambda _: {"4.bias": bench.start["4.bias"]})
        )


@engines
def test_a_fit_on_a_subset_gives_its_mean_loss(engine):
    bench, subset = Bench(mlp), torch.tensor([5, 0, 6])

    def method(client):
        client.state["loss"] = client.fit(subset=subset, lr=0)
        client.state["none"] = client.fit(epochs=0)

    [client] = bench.run(engine, method, only=[1])
    x, y = bench.data(1)
    assert client.state["loss"] == pytest.approx(
        cross_entropy(bench.network.module(x[subset]), y[subset]).item()
    )
    assert math.isnan(client.state["none"])
    assert client.class_counts.tolist() == y.bincount(minlength=3).tolist()

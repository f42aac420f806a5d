import math

import pytest
import torch

import rayfl
from rayfl.algorithms.fedpews import FedPeWS
from rayfl.algorithms.lg_fedavg import LGFedAvg
from rayfl.algorithms.moon import Moon
from rayfl.algorithms.server_optimizers import Sgd
from rayfl.core.server import Server
from rayfl.core.tensors import Layout, Role
from rayfl.core.uploads import Totals, Upload
from tests.support import MLP, Simulation, assert_close, assert_same_bits, simulate, small

PAPER = {
    "data.source": {"name": "fedpews_clusters", "samples": 160},
    "data.partition": {"name": "classes", "assign": [[0, 2], [1, 3]]},
    "model": {"name": "mlp", "hidden": [32, 64, 128, 32]},
    "clients_per_round": None,
}


RICHER_BASES = ("moon", "fedper", "fedrep", "fedbn")


def pews(**options):
    return {"name": "fedpews", "warmup_rounds": 2} | options


def prepared(*overrides, **options):
    return Simulation.of(small(*overrides, algorithm=pews(**options))).job.algorithm


@pytest.mark.parametrize(
    "base", ["fedavg", {"name": "fedprox", "mu": 0.5}, "fedadam", *RICHER_BASES], ids=str
)
def test_with_no_warmup_it_is_its_base(base):
    fingerprint = simulate(algorithm=pews(warmup_rounds=0, base=base)).state.fingerprint()
    assert fingerprint == simulate(algorithm=base).state.fingerprint()


@pytest.mark.parametrize(
    "base", [{"name": "fedprox", "mu": 0.5}, *({"name": name} for name in ("fedavg", *RICHER_BASES))], ids=str
)
def test_masks_that_keep_everything_change_nothing(base):
    base, changes = base | {"weighting": "uniform"}, {"engine.name": "loop", "train.momentum": 0.9}
    dense = simulate(changes, algorithm=pews(sparsity=0, base=base))
    # With no loss of its own, FedRep computes a frozen body's features once, which rounds otherwise.
    compare = assert_close if base["name"] == "fedrep" else assert_same_bits
    compare(dense.weights, simulate(changes, algorithm=base).weights)


@pytest.mark.parametrize("base", RICHER_BASES)
def test_a_base_with_a_loss_or_a_private_part_is_the_same_on_every_engine(base):
    algorithm = pews(base=base, warmup_rounds=3)
    loop, *others = (
        simulate({"engine.name": e}, algorithm=algorithm) for e in ("loop", "cohort", "compiled")
    )
    assert loop.job.private == Simulation.of(small(algorithm=base)).job.private
    assert not loop.job.private & loop.weights.keys()
    for other in others:
        assert_close(other.weights, loop.weights, 1e-4)


def test_moon_compares_features_of_one_subnetwork():
    seen = []

    class Watching(Moon):
        def train(self, client):
            start = client.weights

            def loss(step):
                own, fixed = step.forward(), step.forward(weights=start, train=False)
                seen.append((own.features.detach(), fixed.features.detach()))
                return step.task_loss(own.logits)

            client.fit(loss=loss)

    changes = {"model": PAPER["model"], "data.partition.clients": 2, "clients_per_round": 2, "rounds": 1}
    simulate(
        changes, engine="loop", algorithm={"name": "fedpews_fixed", "warmup_rounds": 1, "base": Watching()}
    )
    assert torch.equal(*seen[0])
    for own, fixed in seen:
        halves = [[bool(half.any()) for half in features.chunk(2, dim=1)] for features in (own, fixed)]
        assert halves[0] == halves[1]
        assert sum(halves[0]) == 1


def test_masked_aggregation_selects_and_leaves_the_rest():
    totals = Totals()
    for client, (values, mask) in enumerate([([3, 5, math.nan], [1, 1, 0]), ([7, math.inf, 9], [1, 0, 0])]):
        totals.add(client, "weights", Upload("mean", {"w": torch.tensor(values)}, {"w": torch.tensor(mask)}))
    server = Server(Layout({"w": Role.PARAMETER}, {}), 2, {"w": torch.ones(3)})
    server.received = totals.results(server.weights)
    Sgd(lr=0.5).step(server)
    assert server.weights["w"].tolist() == [3, 3, 1]


def test_a_mask_step_changes_only_scores_and_a_weight_step_only_kept_weights():
    seen = {}

    class Watching(FedPeWS):
        def train_subnetwork(self, client, choose):
            def watched(step):
                before = {name: weight.detach().clone() for name, weight in step.weights.items()}
                z = choose(step)
                assert_same_bits({name: w.detach() for name, w in step.weights.items()}, before)
                seen.update(before=before, masks=self._neurons.masks(z))
                return z

            super().train_subnetwork(client, watched)
            seen.update(after=client.weights)

    train = {"batch_size": 1000, "epochs": 3, "momentum": 0.9, "weight_decay": 0.1}
    simulation = simulate(algorithm=Watching(warmup_rounds=1), train=train, rounds=1, clients_per_round=1)
    for name in ("body.0.weight", "body.1.weight", "body.5.weight", "head.weight"):
        moved = seen["after"][name] != seen["before"][name]
        assert moved.equal(seen["masks"][name].bool().expand_as(moved))
    assert seen["after"]["body.1.num_batches_tracked"] == 3
    [client] = simulation.state.clients
    assert simulation.client_state(client)["scores"].any()


def test_fixed_masks_on_the_papers_network():
    simulation = simulate(
        PAPER, algorithm={"name": "fedpews_fixed", "warmup_rounds": 2}, rounds=2, train={"weight_decay": 0.1}
    )
    row, initial = simulation.log[0], simulation.job.initial
    assert sum(weight.numel() for weight in initial.values()) == 14_884
    assert row["weight_density"] * 14_884 == pytest.approx(3_860)
    assert row["coverage"] * 14_884 == pytest.approx(2 * 3_860 - 4)
    assert (row["neuron_density"], row["mask_overlap"]) == (0.5, 0)
    assert (row["bytes_up"], row["bytes_down"]) == (2 * 4 * 3_860, 2 * 4 * 14_884)
    assert sum(int((weight == initial[name]).sum()) for name, weight in simulation.weights.items()) == 7_168


def test_fixed_shares():
    algorithm = {"name": "fedpews_fixed", "warmup_rounds": 1, "shares": [1, 3]}
    simulation = simulate(PAPER, algorithm=algorithm, rounds=1)
    assert [int(simulation.client_state(client)["own_neurons"].sum()) for client in (0, 1)] == [64, 192]


def test_bytes_of_learned_masks():
    during, _, after = simulate(PAPER, algorithm=pews()).log
    kept = round(2 * during["weight_density"] * 14_884)
    assert during["bytes_up"] == 4 * kept + 2 * (256 // 8 + 4 * 256 + 8)
    assert during["bytes_down"] == 2 * (4 * 14_884 + 4 * 256 + 8)
    assert after["bytes_up"] == after["bytes_down"] == 2 * 4 * 14_884


def with_no_task_loss(*overrides, **options):
    """A zero head gives every score a zero task gradient, and lr = 0 keeps it so."""
    train = {"lr": 0, "batch_size": 1000}
    simulation = Simulation.of(
        small(PAPER, *overrides, algorithm=pews(warmup_rounds=3, **options), train=train)
    )
    simulation.weights["head.weight"].zero_()
    return simulation


def test_one_diversity_step_by_hand():
    simulation = with_no_task_loss(diversity=2)
    simulation.state.broadcast.extras.update(
        {"reports/sum": torch.full((256,), 0.75), "reports/count": torch.tensor(3)}
    )
    assert_close(simulation.play().client_state(0)["scores"], torch.full((256,), 0.025))


def test_each_of_two_clients_is_pushed_from_the_others_last_probabilities():
    simulation = Simulation.of(small(PAPER, algorithm=pews(warmup_rounds=3, mask_lr=50))).play()
    before = [simulation.client_state(client)["scores"] for client in (0, 1)]
    quiet = with_no_task_loss(diversity=2)
    quiet.state = simulation.state
    quiet.weights["head.weight"].zero_()
    theta = [scores.sigmoid() for scores in before]
    assert (theta[0] - theta[1]).abs().max() > 0.05
    expected = before[0] + 0.1 * 2 * 2 * (theta[0] - theta[1]) * theta[0] * (1 - theta[0])
    assert_close(quiet.play().client_state(0)["scores"], expected, 1e-6)


def test_a_lone_client_is_pushed_from_one_half():
    simulation = with_no_task_loss({"data.partition": {"name": "iid", "clients": 1}}, diversity=2).play()
    simulation.state.clients[0]["state/scores"] = torch.ones(256)
    theta = torch.ones(256).sigmoid()
    assert_close(simulation.play().client_state(0)["scores"], 1 + 0.4 * (theta - 0.5) * theta * (1 - theta))


@pytest.mark.parametrize("options", [{}, {"mask_threshold": 0.5}, {"sparsity": 0.5}], ids=str)
def test_the_draw_is_binary_with_the_sigmoids_gradient(options):
    scores = torch.linspace(-3, 3, 256, requires_grad=True)
    z = prepared(PAPER, **options).draw(scores, torch.Generator().manual_seed(0))
    assert set(z.tolist()) == {0, 1}
    assert z[128:].sum() >= z[:128].sum()
    assert_close(torch.autograd.grad(z.sum(), scores)[0], scores.sigmoid() * (1 - scores.sigmoid()))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"sparsity": 0.7}, [10, 19, 38, 10]),
        ({"sparsity": 0.99}, [1] * 4),
        ({"mask_threshold": 0.6}, [1] * 4),
        ({"mask_threshold": 0.5}, [32, 64, 128, 32]),
    ],
)
def test_neurons_kept_in_each_layer(options, kept):
    z = prepared(PAPER, **options).draw(torch.zeros(256), torch.Generator().manual_seed(0))
    assert [int(part.sum()) for part in z.split([32, 64, 128, 32])] == kept


@pytest.mark.slow
def test_a_residual_network_resumes_in_mid_warmup(run):
    changes = {
        "model": {"name": "resnet8", "width": 4},
        "algorithm": pews(warmup_rounds=3, mask_streams=True),
    }
    whole = run(small(changes, {"runtime.checkpoint_seconds": 0}))
    max((whole.path / "checkpoints").glob("round-*")).unlink()
    resumed = run(small(changes), out=whole.path)
    assert resumed.fingerprint == whole.fingerprint
    assert resumed.rounds["seconds"][1] == whole.rounds["seconds"][1]


def test_a_share_of_the_rounds_stops_a_run_from_growing(run):
    algorithm = {"name": "fedpews", "warmup_share": 0.5}
    result = run(small(MLP, algorithm=algorithm, rounds=4))
    assert result.rounds["neuron_density"].is_valid().to_pylist() == [True, True, False, False]
    with pytest.raises(rayfl.InputError, match="the warmup depends on it"):
        run(small(MLP, algorithm=algorithm, rounds=8), out=result.path)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (pews(warmup_share=0.1), "warmup_rounds and warmup_share disagree"),
        (pews(warmup_rounds=4), "only 3 rounds"),
        (pews(sparsity=0.5, mask_threshold=0.5), "keep one"),
        (pews(base="scaffold"), "unknown base for a warmup 'scaffold'"),
        (pews(base=LGFedAvg()), "keeps the body private"),
        ({"name": "fedpews_fixed"}, r"4 neurons of layer body\.0"),
        ({"name": "fedpews_fixed", "shares": [1, 2]}, "2 numbers for 7 clients"),
    ],
)
def test_refusals(algorithm, message):
    with pytest.raises(rayfl.InputError, match=message):
        Simulation.of(small(algorithm=algorithm))

import math

import pytest
import torch
from torch import nn

import rayfl
from rayfl.algorithms.fedpft import FedPFT, Transformation
from rayfl.algorithms.fedpft_moco import FedPFTMoco, contrastive_loss
from rayfl.algorithms.views import random_view
from tests.support import MLP, Simulation, assert_close, assert_same_bits, simulate, small

PROMPTS = "head.neck.prompts"


def phases(kind, **options):
    """For each of the first participant's fits, the groups that it changed."""
    found = []

    class Watching(kind):
        def train(self, client):
            fit = client.fit

            def watched(*groups, **settings):
                before = client.weights
                fit(*groups, **settings)
                changed = {name for name, weight in client.weights.items() if not weight.equal(before[name])}
                groups = {"body", "head", *client.layout.added}
                found.append({group for group in groups if changed & set(client.layout.parameters(group))})
                if changed & set(client.layout.buffers()):
                    found[-1].add("statistics")

            client.fit = watched
            super().train(client)

    simulate(algorithm=Watching(**options), rounds=1, clients_per_round=1)
    return found


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
def test_with_a_silent_module_and_no_alignment_it_is_fedavg(engine):
    algorithm = {"name": "fedpft", "align_epochs": 0, "module_rate": 0}
    fedpft = Simulation.of(small({"engine.name": engine}, algorithm=algorithm))
    fedpft.weights["head.neck.output.weight"].zero_()
    weights = {
        n.replace("head.head", "head"): w for n, w in fedpft.play(3).weights.items() if ".neck." not in n
    }
    # The compiled engine leaves FedPFT's head to PyTorch, which rounds in its own way.
    compare = assert_close if engine == "compiled" else assert_same_bits
    compare(weights, simulate({"engine.name": engine}).weights)


def test_with_no_prompts_and_one_rate_it_is_fedavg_on_the_longer_network():
    class Longer(rayfl.FedAvg):
        def prepare(self, model):
            model.before_head(Transformation(model.features, 0, 1, True))

    fedpft = simulate(algorithm={"name": "fedpft", "prompts": 0, "align_epochs": 0, "module_rate": 1})
    assert_same_bits(fedpft.weights, simulate(algorithm=Longer()).weights)


def test_what_each_phase_trains():
    second = {"body", "statistics", "transformation", "head"}
    assert phases(FedPFT) == [{"prompts", "transformation"}, second]
    assert phases(FedPFT, align_module=False) == [{"prompts"}, second]


def test_prompts_stay_on_their_client_and_wait_for_it():
    few, many = (
        simulate(algorithm={"name": "fedpft", "prompts": n}, rounds=1, clients_per_round=3) for n in (1, 20)
    )
    assert few.log[0]["bytes_up"] == many.log[0]["bytes_up"]
    assert not any(
        "prompts" in name for name in (*many.weights, *many.state.server, *many.state.broadcast.extras)
    )
    before = dict(many.state.clients)
    assert {tuple(many.private_weights(client)[PROMPTS].shape) for client in before} == {(20, 12)}
    assert {len(saved) for saved in before.values()} == {1}
    absent = [client for client in before if many.play(2 - many.state.round).state.last_visit[client] == 1]
    assert absent
    assert_same_bits([many.state.clients[client] for client in absent], [before[client] for client in absent])


@pytest.mark.parametrize(("heads", "residual", "prompts"), [(1, True, 5), (2, False, 5), (2, True, 0)])
def test_the_module_is_one_row_of_self_attention(heads, residual, prompts):
    torch.manual_seed(0)
    module, f = Transformation(8, prompts, heads, residual), torch.randn(3, 8)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    attention = nn.MultiheadAttention(8, heads, batch_first=True)
    attention.in_proj_weight.data = torch.cat([layer.weight for layer in module.maps[:3]])
    attention.in_proj_bias.data = torch.cat([layer.bias for layer in module.maps[:3]])
    attention.out_proj.load_state_dict(module.output.state_dict())
    sequences = torch.cat([f[:, None], module.prompts.expand(3, -1, -1)], 1) if prompts else f[:, None]
    expected = attention(sequences, sequences, sequences)[0][:, 0] + residual * f

    assert_close(module(f), expected)
    assert_close(module(f[1:2]), expected[1:2])
    if prompts:
        module.prompts.data = module.prompts.flip(0)
        assert_close(module(f), expected)


def test_sizes():
    def size(name, group):
        job = Simulation.of(small(algorithm=name)).job
        return sum(job.initial[tensor].numel() for tensor in job.network.layout.select(group))

    assert size("fedpft", "transformation") == 4 * 12**2 + 4 * 12
    assert size("fedpft", "prompts") == size("fedpft_adapter", "private_adapter") == 10 * 12


def test_what_each_contrastive_phase_trains():
    common = {"body", "statistics", "transformation"}
    assert phases(FedPFTMoco) == [
        common | {"prompts", "projection"},
        common | {"head", "contrastive_prompts"},
    ]


def test_in_phase_1_the_labels_do_not_reach_the_body():
    assert phases(FedPFTMoco, contrastive_weight=0)[0] == {"statistics", "transformation", "prompts"}


def test_in_phase_2_the_contrastive_loss_does_not_reach_the_body():
    # With a fixed τ, the body could tell the two apart only through that loss's gradient.
    algorithm = {"name": "fedpft_moco", "align_epochs": 0, "module_rate": 0}
    off, on = (simulate(algorithm=algorithm | {"contrastive_weight": w}, rounds=1) for w in (0, 1))
    assert_same_bits(off.weights, on.weights)
    assert off.state.fingerprint() != on.state.fingerprint()


@pytest.mark.parametrize("queued", [0, 7])
def test_the_contrastive_loss_with_every_key_alike(queued):
    queries, key = torch.eye(4)[:3], torch.full((1, 4), 0.5)
    loss = contrastive_loss(queries, key.expand(3, 4), key.expand(queued, 4), 0.2)
    assert loss == pytest.approx(math.log(queued + 1), abs=1e-6)


def test_views_differ_and_depend_only_on_the_generator():
    x = torch.rand(200, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    first, again, other = (random_view(x, torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert first.equal(again)
    assert (first != other).flatten(1).any(1).all()
    assert (first.std(1).flatten(1).amax(1) < 1e-6).float().mean() == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": {"name": "fedpft", "heads": 5}}, "must divide the 12 features"),
        ({"algorithm": {"name": "fedpft", "prompts": 0, "align_module": False}}, "phase 1 trains nothing"),
        (MLP | {"algorithm": "fedpft_moco", "data.source.features": 8}, "needs images"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(rayfl.InputError, match=message):
        Simulation.of(small(changes))


def test_the_prompts_rate_scales_their_step():
    def step(rate):
        algorithm = {"name": "fedpft", "align_epochs": 1, "prompt_rate": rate}
        simulation = simulate({"train.batch_size": 256}, algorithm=algorithm, rounds=1, clients_per_round=7)
        return simulation.private_weights(0)[PROMPTS] - simulation.job.initial[PROMPTS]

    assert step(10).abs().max() > 1e-4
    assert_close(step(10), 10 * step(1), 1e-6)

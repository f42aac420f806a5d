"""LoRA and Adapter on embeddings, recurrent layers, Conv1d and attention."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import rayfl
from rayfl.models.adapters import EmbeddingLora, MatrixLora
from rayfl.models.building import prepare_method
from rayfl.models.network import Network, layout_of
from rayfl.models.survey import survey
from rayfl.models.tasks import Classification
from rayfl.models.trials import perturbed
from rayfl.personalize import PERSONALIZERS
from tests.engine.support import Net
from tests.support import assert_close, assert_same_bits, small

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

TOKENS, LENGTH, WIDTH = 11, 6, 8
X = torch.randint(TOKENS, (9, LENGTH), generator=torch.Generator().manual_seed(0)).float()


def future(states):
    return torch.ones(states.shape[1], states.shape[1], dtype=torch.bool).triu(1)


def recurrent(net, states):
    return net.layer(states)[0]


def tokens_first(net, states):
    return net.layer(states.transpose(0, 1))[0].transpose(0, 1)


def stepwise(net, states):
    outputs = [None]
    for step in states.unbind(1):
        outputs.append(net.layer(step, outputs[-1]))
    return torch.stack(outputs[1:], 1)


def attending(net, states):
    return net.layer(states, states, states, attn_mask=future(states))[0]


def encoding(net, states):
    return net.layer(states, future(states))


def convolving(net, states):
    return net.layer(states.transpose(1, 2)).transpose(1, 2)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0, batch_first=True), 1)


def convolutions():
    blocks = [nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(WIDTH, WIDTH, 3), nn.Tanh()) for _ in "ab"]
    return Net(lambda net, x: net.blocks(x), blocks=nn.Sequential(*blocks))


class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return functional.scaled_dot_product_attention(
            self.query(x), self.key(x), self.value(x), is_causal=True
        )


# None of them sees later positions. Each has its layer, how it runs, and what lora changes by default.
BODIES = {
    "embedding": (nn.Tanh, lambda net, states: net.layer(states), {"embedding"}),
    "lstm": (lambda: nn.LSTM(WIDTH, WIDTH, 2, batch_first=True), recurrent, {"layer"}),
    "projected lstm": (lambda: nn.LSTM(WIDTH, 12, batch_first=True, proj_size=WIDTH), recurrent, {"layer"}),
    "gru": (lambda: nn.GRU(WIDTH, WIDTH), tokens_first, {"layer"}),
    "cell": (lambda: nn.GRUCell(WIDTH, WIDTH), stepwise, {"layer"}),
    "conv1d": (convolutions, convolving, {"layer.blocks.0.1", "layer.blocks.1.1"}),
    "attention": (lambda: nn.MultiheadAttention(WIDTH, 2, batch_first=True), attending, {"layer.out_proj"}),
    "encoder": (encoder, encoding, {"layer.layers.0.linear1", "layer.layers.0.linear2"}),
    "linear attention": (LinearAttention, lambda net, x: net.layer(x), {"layer.query", "layer.value"}),
}
# A head, and how it takes states of shape (samples, positions, features).
HEADS = {
    "last position": (lambda: nn.Linear(WIDTH, TOKENS), lambda head, z: head(z[:, -1])),
    "each position": (lambda: nn.Linear(WIDTH, TOKENS), lambda head, z: head(z)),
    "flattened": (
        lambda: nn.Linear(WIDTH, TOKENS),
        lambda head, z: head(z.flatten(0, 1)).unflatten(0, z.shape[:2]),
    ),
    "convolution": (lambda: nn.Conv1d(WIDTH, TOKENS, 1), lambda head, z: head(z.mT).mT),
    "two layers": (lambda: nn.Sequential(nn.Linear(WIDTH, 5), nn.Linear(5, TOKENS)), lambda head, z: head(z)),
}


def network_of(body, head=HEADS["each position"]):
    torch.manual_seed(0)
    (make_layer, run, _), (make_head, predict) = BODIES[body], head
    module = Net(
        lambda net, x: predict(net.head, run(net, net.embedding(x.long()))),
        embedding=nn.Embedding(TOKENS, WIDTH),
        layer=make_layer(),
        head=make_head(),
    )
    _, found = survey(module, X)
    return Network(module, "head", layout_of(module, "head", found, {}), found, Classification(), 256)


def prepared(network, method):
    return prepare_method(PERSONALIZERS.parse(method), network, X, TOKENS, 0)[1]


def assert_it_trains(before, network, group):
    """It starts as no change. Then each added tensor trains, and counts in evaluation."""
    module, added = network.module, network.layout.parameters(group)
    start, expected = network.read(), before.module.eval()(X).detach()
    assert_close(module.eval()(X), expected)
    network.set_trained(added)
    optimizer = torch.optim.Adam([module.get_parameter(name) for name in added], 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        module.train()(X).sub(1).square().mean().backward()
        optimizer.step()
    assert {name for name, now in network.read().items() if not now.equal(start[name])} == set(added)
    with torch.no_grad():  # torch's attention then takes a fast path
        scored = copy.deepcopy(network).module.eval()(X)
    assert_close(scored, module.train()(X))
    assert not scored.allclose(expected, atol=1e-3)
    if scored.dim() == 3:  # no position has come to see a later one, and the length is still free
        assert_close(module(X[:, :4]), scored[:, :4])


def changed_layers(network):
    return {name.partition(".lora.")[0] for name in network.layout.select("lora")}


@pytest.mark.parametrize("head", ["last position", "each position"])
@pytest.mark.parametrize("body", BODIES)
def test_lora_trains(body, head):
    before = network_of(body, HEADS[head])
    network = prepared(before, "lora")
    assert changed_layers(network) == BODIES[body][2]
    assert_it_trains(before, network, "lora")


@pytest.mark.parametrize(
    ("body", "layers", "changed"),
    [
        ("lstm", ["embedding", "layer"], {"embedding", "layer"}),
        ("encoder", ["self_attn"], {"layer.layers.0.self_attn"}),
        ("attention", ["layer", "out_proj"], {"layer", "layer.base.out_proj"}),
    ],
)
def test_lora_trains_the_layers_that_it_is_given(body, layers, changed):
    before = network_of(body)
    network = prepared(before, {"name": "lora", "layers": layers})
    assert changed_layers(network) == changed
    assert_it_trains(before, network, "lora")


@pytest.mark.parametrize(
    ("body", "head"),
    [*((body, "each position") for body in BODIES), *(("lstm", head) for head in HEADS)],
)
def test_an_adapter_trains(body, head):
    before = network_of(body, HEADS[head])
    network = prepared(before, {"name": "adapter", "reduction": 2})
    places = {name.rsplit(".", 2)[0] for name in network.layout.select("adapters")}
    assert places == {"layer.layers.0.adapter" if body == "encoder" else "head.neck"}
    assert_it_trains(before, network, "adapters")


def test_an_adapter_is_refused_where_the_heads_features_cannot_be_found():
    head = lambda: nn.Sequential(nn.Flatten(), nn.Linear(LENGTH * WIDTH, 3)), lambda head, z: head(z)
    with pytest.raises(rayfl.InputError, match="which axis of the input of 'head' holds the features"):
        prepared(network_of("lstm", head), "adapter")


def with_random_changes(layer):
    layer.lora.load_state_dict(perturbed(layer.lora.state_dict()))
    return layer


def test_an_lstm_runs_as_if_the_products_were_added_to_its_matrices():
    torch.manual_seed(0)
    base = nn.LSTM(3, 4, 2, bidirectional=True)
    own, merged = copy.deepcopy(base.state_dict()), copy.deepcopy(base)
    layer = with_random_changes(MatrixLora(base, rank=2, scale=3))
    assert len(layer.lora) == 8
    for name, [(down, up)] in layer.lora.items():
        merged.get_parameter(name).data += 3 * up.weight @ down.weight
    x, state = pack_padded_sequence(torch.randn(5, 2, 3), [5, 3]), tuple(torch.randn(2, 4, 2, 4))
    assert_close(layer(x, hx=state)[0].data, merged(x, state)[0].data)
    assert not base(x, state)[0].data.allclose(merged(x, state)[0].data, atol=1e-3)
    assert_same_bits(base.state_dict(), own)
    assert_same_bits(pickle.loads(pickle.dumps(layer))(x)[1], layer(x)[1])


def test_attention_keeps_its_keys():
    fused = with_random_changes(MatrixLora(nn.MultiheadAttention(4, 2), rank=2, scale=1))
    is_changed = (fused.in_proj_weight != fused.base.in_proj_weight).any(1)
    assert is_changed.tolist() == [True] * 4 + [False] * 4 + [True] * 4
    apart = MatrixLora(nn.MultiheadAttention(4, 2, kdim=3, vdim=5), rank=2, scale=1)
    assert list(apart.lora) == ["q_proj_weight", "v_proj_weight"]


def test_an_embedding_is_its_changed_table_and_keeps_its_padding():
    layer, ids = EmbeddingLora(nn.Embedding(5, 4, padding_idx=2), rank=2, scale=0.5), torch.arange(5)
    optimizer = torch.optim.SGD(layer.lora.parameters(), 0.1)
    for _ in range(2):
        layer(ids).sum().backward()
        optimizer.step()
    assert_close(layer(ids), layer.weight)
    assert (layer(ids) != layer.base(ids)).any(1).tolist() == [True, True, False, True, True]


RECURRENT = """
from torch import nn


class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.lstm, self.out = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, classes)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.out(self.lstm(x)[0][:, -1])
"""


@pytest.fixture
def on_an_lstm(tmp_path):
    (tmp_path / "net.py").write_text(RECURRENT)
    methods = [{"name": name, "epochs": 2} for name in ("lora", "adapter", "lp")]
    changes = {"data.source.features": [5, 8], "model": f"{tmp_path}/net.py:Net"}
    return small(changes, rounds=1, personalize=methods)


def test_both_personalize_an_lstm(on_an_lstm, run):
    assert len({scores["test"]["loss"] for scores in run(on_an_lstm).results.values()}) == 4


@pytest.mark.slow
def test_actors_personalize_an_lstm_alike(on_an_lstm, run, two_actors):
    assert run(on_an_lstm, on=two_actors).results == run(on_an_lstm).results

"""Models of sequences, as users write them. A sample is `LENGTH` ids, or as many vectors of `WIDTH`."""

import torch
from torch import nn
from torch.nn import functional

from rayfl.models.row_wise import row_wise
from tests.engine.support import CLASSES, Bench, Net, chain

LENGTH, WIDTH, WORDS = 5, 4, 7


def ids(random, count):
    """Each sample has one to `LENGTH` words, and then zeros."""
    words = torch.from_numpy(random.integers(1, WORDS, (count, LENGTH)))
    lengths = torch.from_numpy(random.integers(1, LENGTH + 1, (count, 1)))
    return (words * (torch.arange(LENGTH) < lengths)).float().numpy()


def headed(function, **parts):
    """`function` gives the features."""
    return lambda: Net(
        lambda net, x: net.fc(function(net, x)),
        **{name: make() for name, make in parts.items()},
        fc=nn.LazyLinear(CLASSES),
    )


def table(**options):
    return lambda: nn.Embedding(WORDS, WIDTH, **options)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(WIDTH, 2, 6, **{"dropout": 0.0, "batch_first": True} | options)


def attention(**options):
    return lambda: nn.MultiheadAttention(WIDTH, 2, **{"batch_first": True} | options)


def future(x):
    """True where a key lies after the query."""
    return torch.ones((x.size(1), x.size(1)), dtype=torch.bool, device=x.device).triu(1)


@row_wise
def as_type(x, dtype):
    return x.to(dtype)


@row_wise
def lengths_of(x):
    return (x != 0).sum(1)


@row_wise
def last_of(states, lengths):
    return states[torch.arange(len(states), device=states.device), lengths - 1]


def masked_mean(states, x):
    mask = (x != 0).unsqueeze(-1).to(states.dtype)
    return (states * mask).sum(1) / mask.sum(dim=1).clamp(min=1)


def text_cnn(net, x):
    x = net.words(x.long()).permute(0, 2, 1)
    wide = net.wide(x).relu()
    pooled = [functional.max_pool1d(wide, wide.size(2)).squeeze(-1), net.narrow(x).max(dim=2).values]
    return torch.cat([*pooled, net.pool(x).flatten(1), x.amax(-1), x.max(2)[0]], 1)


def tied_table():
    net = Net(
        lambda net, x: net.fc(net.back(net.words(x.long()).tanh()).mean(1)),
        words=table()(),
        back=nn.Linear(WIDTH, WORDS),
        fc=nn.Linear(WORDS, CLASSES),
    )
    net.back.weight = net.words.weight
    return net


def encoded(net, x):
    states = net.words(x.long()) + net.places(torch.arange(x.shape[1], device=x.device))
    return masked_mean(net.encoder(states, src_key_padding_mask=x == 0), x)


def all_results(net, x):
    """Every output and last state counts."""
    net.rnn.flatten_parameters()
    is_first = net.rnn.batch_first
    output, states = net.rnn(x if is_first else x.transpose(0, 1))
    states = (states[0], states[1]) if isinstance(net.rnn, nn.LSTM) else (states,)
    parts = [output if is_first else output.transpose(0, 1), *(state.transpose(0, 1) for state in states)]
    return torch.cat([part.flatten(1) for part in parts], 1)


def recurrent(kind, **options):
    return headed(all_results, rnn=lambda: kind(WIDTH, 3, **{"batch_first": True} | options))


def decoded(net, x):
    """The second layer starts from the states of the first."""
    return net.second(x, hx=net.first(x)[1])[0][:, -1]


def two_of(kind):
    make = lambda: kind(WIDTH, 3, 2, batch_first=True, bidirectional=True)  # noqa: E731
    return headed(decoded, first=make, second=make)


def from_zeros(net, x):
    zeros = torch.zeros((1, x.size(0), 3), device=x.device)
    _, (hidden, _) = net.rnn(x, (zeros, zeros))
    return hidden[-1]


def attended(**arguments):
    """Each of `arguments` is a function of `x`."""

    def features(net, x):
        mixed, weights = net.attention(x, x, x, **{name: of(x) for name, of in arguments.items()})
        if "need_weights" in arguments:
            return mixed.flatten(1)
        return torch.cat([mixed.flatten(1), weights.flatten(1)], 1)

    return features


def is_hidden(x):
    """Some keys of each sample, but never the first."""
    return (x[..., 0] > 0.5) & (torch.arange(x.size(1), device=x.device) > 0)


def dot_product(**arguments):
    def features(net, x):
        query, key, value = net.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        options = {name: of(x) for name, of in arguments.items()}
        mixed = functional.scaled_dot_product_attention(query, key, value, **options)
        return mixed.transpose(1, 2).reshape(x.size(0), -1)

    return headed(features, qkv=lambda: nn.Linear(WIDTH, 3 * WIDTH))


def rarely(x):
    """A rate of dropout that takes the path for dropout, and drops nothing."""
    return 1e-12


ON_IDS = {
    "embedding": headed(lambda net, x: net.words(x.long()).mean(1), words=table()),
    "padding_idx": headed(lambda net, x: (net.words(x.long()) + 1).flatten(1), words=table(padding_idx=0)),
    "int32 ids": headed(lambda net, x: net.words(x.int()).sum(1), words=table(padding_idx=-1)),
    "frozen embedding": headed(
        lambda net, x: net.words(x.long()).flatten(1), words=lambda: table()().requires_grad_(False)
    ),
    "tied embedding": tied_table,
    "text cnn": headed(
        text_cnn,
        words=table(),
        wide=lambda: nn.Conv1d(WIDTH, 3, 3),
        narrow=lambda: nn.Conv1d(WIDTH, 2, 1),
        pool=lambda: nn.AdaptiveAvgPool1d(1),
    ),
    "row-wise functions": headed(
        lambda net, x: last_of(net.rnn(net.words(as_type(x, torch.int64)))[0], lengths_of(x)),
        words=table(),
        rnn=lambda: nn.GRU(WIDTH, 3, batch_first=True),
    ),
    "row-wise mask": headed(
        lambda net, x: net.words(x.long()).masked_fill(~as_type(x, torch.bool)[..., None], 0).sum(1),
        words=table(),
    ),
    "encoder": headed(
        encoded,
        words=table(),
        places=lambda: nn.Embedding(LENGTH, WIDTH),
        encoder=lambda: nn.TransformerEncoder(encoder_layer(), 2, nn.LayerNorm(WIDTH)),
    ),
}
ON_VECTORS = {
    "conv1d": lambda: chain(nn.Conv1d(LENGTH, 3, 2), nn.BatchNorm1d(3), nn.ReLU(), nn.MaxPool1d(2, 1)),
    "largest of each channel": lambda: chain(nn.Conv1d(LENGTH, 3, 2), nn.ReLU(), nn.AdaptiveMaxPool1d(1)),
    "pooled features": lambda: chain(nn.Flatten(), nn.Linear(LENGTH * WIDTH, 9), nn.MaxPool1d(2)),
    "conv1d options": lambda: chain(
        nn.Conv1d(LENGTH, 4, 3, padding="same", dilation=2, bias=False),
        nn.Conv1d(4, 2, 2, stride=2, padding=1, groups=2),
        nn.GroupNorm(1, 2),
        nn.AvgPool1d(2, 1),
        nn.Conv1d(2, 1, 1),
    ),
    **{
        f"{kind.__name__} {name}": recurrent(kind, **options)
        for kind in (nn.LSTM, nn.GRU)
        for name, options in {
            "plain": {},
            "deep, both ways": {"num_layers": 2, "bidirectional": True, "dropout": 1e-12},
            "positions first, no bias": {"num_layers": 2, "batch_first": False, "bias": False},
        }.items()
    },
    "LSTM from given states": two_of(nn.LSTM),
    "GRU from given states": two_of(nn.GRU),
    "LSTM from zeros": headed(from_zeros, rnn=lambda: nn.LSTM(WIDTH, 3, batch_first=True)),
    **{
        f"frozen {kind.__name__}": headed(
            lambda net, x: all_results(net, net.first(x)),
            first=lambda: nn.Linear(WIDTH, WIDTH),
            rnn=lambda kind=kind: kind(WIDTH, 3, bidirectional=True).requires_grad_(False),
        )
        for kind in (nn.LSTM, nn.GRU)
    },
    "attention": headed(attended(), attention=attention()),
    "attention with masks": headed(
        attended(attn_mask=future, key_padding_mask=is_hidden, average_attn_weights=lambda x: False),
        attention=attention(bias=False, dropout=1e-12),
    ),
    "attention with a mask for each head": headed(
        attended(attn_mask=lambda x: (x @ x.mT).repeat_interleave(2, 0), need_weights=lambda x: False),
        attention=attention(),
    ),
    "attention that sees nothing": headed(
        attended(key_padding_mask=lambda x: x[..., 0] > -1, need_weights=lambda x: False),
        attention=attention(dropout=1e-12),
    ),
    "cross-attention": headed(
        lambda net, x: net.attention(x[:, :2], x, value=x.tanh())[0].flatten(1), attention=attention()
    ),
    "attention of other widths": headed(
        lambda net, x: net.attention(x, x[..., :3], x[..., 2:])[0].flatten(1),
        attention=attention(kdim=3, vdim=2),
    ),
    "causal encoder layer": headed(
        lambda net, x: net.layer(x, future(x), is_causal=True)[:, -1],
        layer=lambda: encoder_layer(norm_first=True, activation="gelu", dropout=1e-12),
    ),
    "encoder with positions first": headed(
        lambda net, x: net.encoder(x.transpose(0, 1), future(x), is_hidden(x)).mean(0),
        encoder=lambda: nn.TransformerEncoder(
            encoder_layer(batch_first=False, activation=nn.SiLU()), 2, enable_nested_tensor=False
        ),
    ),
    "dot product": dot_product(scale=lambda x: 0.3),
    "causal dot product": dot_product(is_causal=lambda x: True),
    "causal dot product with dropout": dot_product(is_causal=lambda x: True, dropout_p=rarely),
    "dot product with a mask": dot_product(attn_mask=lambda x: ~is_hidden(x)[:, None, None]),
    "dot product with a mask and dropout": dot_product(
        attn_mask=lambda x: ~future(x), dropout_p=rarely, scale=lambda x: 2.0
    ),
    "dot product without heads": headed(
        lambda net, x: functional.scaled_dot_product_attention(net.a(x), x, x, ~future(x)).flatten(1),
        a=lambda: nn.Linear(WIDTH, WIDTH),
    ),
    "grouped queries": headed(
        lambda net, x: functional.scaled_dot_product_attention(
            net.a(x).unflatten(-1, (4, 2)).transpose(1, 2),
            *[x.unflatten(-1, (2, 2)).transpose(1, 2)] * 2,
            enable_gqa=True,
        ).flatten(x.ndim - 2),
        a=lambda: nn.Linear(WIDTH, 8),
    ),
}
SEQUENCE_MODELS = ON_IDS | ON_VECTORS


def bench_of(name, **options):
    if name in ON_IDS:
        return Bench(ON_IDS[name], inputs=ids, **options)
    return Bench(ON_VECTORS[name], (LENGTH, WIDTH), **options)

"""What layers for sequences cost. The rule for `auto` and the sizes of cohorts rest on these estimates."""

from torch import nn

from rayfl.models.network import Network
from rayfl.models.sequences import AttentionBlock, BagOfTokens

_SEQUENCE_LAYERS = (
    nn.Embedding,
    nn.Conv1d,
    nn.LSTM,
    nn.GRU,
    nn.MultiheadAttention,
    AttentionBlock,
    BagOfTokens,
)
_FLOAT_BYTES = 4


def has_layer(network: Network, *kinds: type[nn.Module]) -> bool:
    return any(isinstance(layer, kinds) for layer in network.module.modules())


def takes_sequences(network: Network) -> bool:
    return has_layer(network, *_SEQUENCE_LAYERS)


def inner_activation_bytes(network: Network) -> int:
    """Of one sample, inside the recurrent and attention layers. The survey does not see those."""
    shapes, total = network.survey.shapes, 0
    for name, layer in network.module.named_modules():
        if not isinstance(layer, nn.LSTM | nn.GRU | nn.MultiheadAttention):
            continue
        is_surveyed = layer.batch_first and len(shapes.get(name, ())) == 2
        positions = shapes[name][0] if is_surveyed else max(shapes[""], default=1)
        if isinstance(layer, nn.MultiheadAttention):  # queries, keys, values and the result; and the scores
            numbers = 4 * layer.embed_dim + layer.num_heads * positions
        else:  # the gates and the state
            passes = layer.num_layers * (2 if layer.bidirectional else 1)
            numbers = passes * layer.hidden_size * (5 if isinstance(layer, nn.LSTM) else 4)
        total += _FLOAT_BYTES * positions * numbers
    return total

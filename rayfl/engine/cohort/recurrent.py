"""`nn.LSTM` and `nn.GRU` for a whole cohort. They take and give what the layers do, stacked by client."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rayfl.engine.cohort import recurrence
from rayfl.engine.cohort.layers import Pass, dropout
from rayfl.engine.cohort.product import affine, is_shared


def recurrent(run: Pass, layer: nn.LSTM | nn.GRU, prefix: str, input: Tensor, hx: Any = None) -> Any:
    is_lstm, is_batch = isinstance(layer, nn.LSTM), input.dim() == 4
    directions = ("", "_reverse") if layer.bidirectional else ("",)
    # Each kind of state is (clients, layers x directions, batch, units).
    starts: Sequence[Tensor] = [] if hx is None else hx if is_lstm else [hx]
    if is_batch:
        x = input if layer.batch_first else input.transpose(1, 2)
    else:
        x, starts = input.unsqueeze(1), [start.unsqueeze(2) for start in starts]
    if not starts:
        shape = len(x), layer.num_layers * len(directions), x.shape[1], layer.hidden_size
        starts = [run.weights[prefix + "weight_hh_l0"].new_zeros(()).expand(shape)] * (2 if is_lstm else 1)

    ends = []
    for depth in range(layer.num_layers):
        if depth:
            x = dropout(run, x, layer.dropout, layer.training)
        names = [f"{prefix}{{}}_l{depth}{direction}" for direction in directions]
        own = [start.narrow(1, depth * len(directions), len(directions)) for start in starts]
        x, end = _one_layer(run, names, x, own)
        ends.append(end)
    states = [_joined(kind, 1) for kind in zip(*ends, strict=True)]

    if not is_batch:
        x, states = x.squeeze(1), [state.squeeze(2) for state in states]
    elif not layer.batch_first:
        x = x.transpose(1, 2)
    return x, tuple(states) if is_lstm else states[0]


def _one_layer(run: Pass, names: list[str], x: Tensor, starts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """`names` has a pattern for the tensors of each direction. The second runs as if it were more clients."""
    is_lstm = len(starts) == 2
    inputs, weights, biases = [], [], []
    for direction, name in enumerate(names):
        input_bias, own_bias = (run.weights.get(name.format(kind)) for kind in ("bias_ih", "bias_hh"))
        weight = run.weights[name.format("weight_hh")]
        if is_lstm and input_bias is not None and own_bias is not None:
            input_bias = input_bias + own_bias
        inputs.append(
            affine(x.flip(2) if direction else x, run.weights[name.format("weight_ih")], input_bias)
        )
        weights.append(weight)
        if not is_lstm:
            biases.append(weight.new_zeros(weight.shape[:2]) if own_bias is None else own_bias)

    # Under autocast too, the states keep the weights' precision.
    dtype, (clients, batch) = weights[0].dtype, x.shape[:2]
    per_sample = [_joined(inputs, 0), *(start.transpose(0, 1).flatten(0, 1) for start in starts)]
    if not is_lstm:
        per_sample.append(_joined(biases, 0).unsqueeze(1).expand(-1, batch, -1))
    if all(map(is_shared, weights)):  # the clients are then one large batch
        weights = [weight[:1] for weight in weights]
        per_sample = [one.reshape(len(names), clients * batch, *one.shape[2:]) for one in per_sample]
    given, *others = (one.to(dtype) for one in per_sample)
    with torch.autocast(x.device.type, enabled=False):
        results = (recurrence.lstm if is_lstm else recurrence.gru)(given, _joined(weights, 0), *others)

    hidden, *cell = (one.reshape(len(names), clients, batch, *one.shape[2:]) for one in results)
    ends = [end.transpose(0, 1) for end in (hidden[:, :, :, -1], *cell)]
    if len(names) == 1:
        return hidden.squeeze(0), ends
    forwards, backwards = hidden.unbind()
    return torch.cat([forwards, backwards.flip(2)], -1), ends


def _joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)

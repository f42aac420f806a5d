"""The part of an LSTM or a GRU that has to go position by position, with a backward pass written out.

Autograd would take a product and a sum as large as the recurrent weight at every position. Here all that
does not depend on the next position is done once for the whole sequence, and the weight's gradient is one
product. A position then takes 12 operations for an LSTM and 9 for a GRU, forward and backward together.

`inputs` are (clients, batch, positions, gates x units), and have been through the input weight. `weight` is
(clients, gates x units, units). A state is (clients, batch, units).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_POSITIONS = 2  # the axis
Results = tuple[Tensor, ...]


def lstm(inputs: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor) -> Results:
    """The hidden state at each position, and the last cell state. `inputs` include both biases."""
    if _is_tracked(inputs, weight, hidden, cell):
        return _Lstm.apply(inputs, weight, hidden, cell)
    return _lstm_forward(inputs, weight, hidden, cell)


def gru(inputs: Tensor, weight: Tensor, hidden: Tensor, bias: Tensor) -> Results:
    """The hidden state at each position. `bias` is the recurrent one, (clients, batch or 1, 3 x units)."""
    if _is_tracked(inputs, weight, hidden, bias):
        return _Gru.apply(inputs, weight, hidden, bias)
    return _gru_forward(inputs, weight, hidden, bias)


def _lstm_forward(
    inputs: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, kept: list[Results] | None = None
) -> Results:
    units, transposed, states = hidden.shape[-1], weight.mT, []
    for given in inputs.unbind(_POSITIONS):
        sums = torch.baddbmm(given, hidden, transposed)
        gates, new = sums.sigmoid(), sums[..., 2 * units : 3 * units].tanh()
        admit, forget, _, show = gates.chunk(4, -1)
        cell = torch.addcmul(forget * cell, admit, new)
        hidden = show * cell.tanh()
        states.append(hidden)
        if kept is not None:
            kept.append((gates, new, cell))
    return torch.stack(states, _POSITIONS), cell


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Tensor) -> Results:
        inputs, weight, hidden, cell = arguments
        kept: list[Results] = []
        states, last_cell = _lstm_forward(inputs, weight, hidden, cell, kept)
        ctx.save_for_backward(*arguments, states, *_stacks(kept))
        return states, last_cell

    @staticmethod
    def backward(ctx: Any, of_states: Tensor, of_cell: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _differentiable_gradients(ctx, _lstm_forward, (of_states, of_cell))
        _, weight, first_hidden, first_cell, states, gates, new, cells = ctx.saved_tensors
        admit, forget, _, show = gates.chunk(4, -1)
        shown = cells.tanh()
        # How the cell state changes with the first three gates' sums, and the hidden state with the fourth.
        slopes = torch.cat(
            [
                _through_sigmoid(new, admit),
                _through_sigmoid(_earlier(cells, first_cell), forget),
                _through_tanh(admit, new),
                _through_sigmoid(shown, show),
            ],
            -1,
        )
        steps = _backwards(of_states, slopes, _through_tanh(show, shown), forget)
        of_sums: list[Tensor] = []
        for of_state, slope, cell_slope, keep in steps:
            of_hidden = torch.baddbmm(of_state, of_sums[-1], weight) if of_sums else of_state
            of_cell = torch.addcmul(of_cell, of_hidden, cell_slope)
            of_sums.append(torch.cat([of_cell, of_cell, of_cell, of_hidden], -1).mul_(slope))
            of_cell = of_cell * keep
        of_inputs = torch.stack(of_sums[::-1], _POSITIONS)
        _, needs_weight, needs_hidden, _ = ctx.needs_input_grad
        return (
            of_inputs,
            _of_weight(of_inputs, _earlier(states, first_hidden)) if needs_weight else None,
            torch.bmm(of_sums[-1], weight) if needs_hidden else None,
            of_cell,
        )


def _gru_forward(
    inputs: Tensor, weight: Tensor, hidden: Tensor, bias: Tensor, kept: list[Results] | None = None
) -> Results:
    units, transposed, states = hidden.shape[-1], weight.mT, []
    for_gates, for_new = (part.unbind(_POSITIONS) for part in inputs.split(2 * units, -1))
    for given_gates, given_new in zip(for_gates, for_new, strict=True):
        own_gates, own_new = torch.baddbmm(bias, hidden, transposed).split(2 * units, -1)
        gates = (given_gates + own_gates).sigmoid()
        reset, keep = gates.chunk(2, -1)
        new = torch.addcmul(given_new, reset, own_new).tanh()
        hidden = new.lerp(hidden, keep)
        states.append(hidden)
        if kept is not None:
            kept.append((gates, new, own_new))
    return (torch.stack(states, _POSITIONS),)


class _Gru(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Tensor) -> Results:
        inputs, weight, hidden, bias = arguments
        kept: list[Results] = []
        [states] = _gru_forward(inputs, weight, hidden, bias, kept)
        ctx.save_for_backward(*arguments, states, *_stacks(kept))
        return (states,)

    @staticmethod
    def backward(ctx: Any, of_states: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _differentiable_gradients(ctx, _gru_forward, (of_states,))
        _, weight, first_hidden, bias, states, gates, new, own_new = ctx.saved_tensors
        reset, keep = gates.chunk(2, -1)
        earlier = _earlier(states, first_hidden)
        new_slope = _through_tanh(1 - keep, new)
        # How the hidden state changes with each of the three recurrent sums.
        gate_slopes = _through_sigmoid(new_slope * own_new, reset), _through_sigmoid(earlier - new, keep)
        slopes = torch.stack([*gate_slopes, new_slope * reset], -2)
        of_earlier = _earlier(of_states, torch.zeros_like(first_hidden))
        of_hidden, totals = of_states.select(_POSITIONS, -1), []
        for of_state, slope, kept_share in _backwards(of_earlier, slopes, keep):
            totals.append(of_hidden)
            of_sum = (of_hidden.unsqueeze(-2) * slope).flatten(-2)
            of_hidden = torch.baddbmm(torch.addcmul(of_state, of_hidden, kept_share), of_sum, weight)
        total = torch.stack(totals[::-1], _POSITIONS).unsqueeze(-2)
        of_sums = (total * slopes).flatten(-2)
        _, needs_weight, _, needs_bias = ctx.needs_input_grad
        return (
            (total * torch.stack([*gate_slopes, new_slope], -2)).flatten(-2),
            _of_weight(of_sums, earlier) if needs_weight else None,
            of_hidden,
            of_sums.sum(_POSITIONS).sum_to_size(bias.shape) if needs_bias else None,
        )


def _is_tracked(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _stacks(kept: list[Results]) -> list[Tensor]:
    return [torch.stack(column, _POSITIONS) for column in zip(*kept, strict=True)]


def _backwards(*sequences: Tensor) -> list[Results]:
    """Their values at each position, from the last to the first."""
    return list(zip(*(sequence.unbind(_POSITIONS) for sequence in sequences), strict=True))[::-1]


def _earlier(sequence: Tensor, first: Tensor) -> Tensor:
    """At each position, the value of the position before."""
    return torch.cat([first.unsqueeze(_POSITIONS), sequence[:, :, :-1]], _POSITIONS)


def _through_sigmoid(factor: Tensor, output: Tensor) -> Tensor:
    """factor · output · (1 − output)"""
    return torch.ops.aten.sigmoid_backward(factor, output)


def _through_tanh(factor: Tensor, output: Tensor) -> Tensor:
    """factor · (1 − output²)"""
    return torch.ops.aten.tanh_backward(factor, output)


def _of_weight(of_sums: Tensor, earlier: Tensor) -> Tensor:
    return torch.bmm(of_sums.flatten(1, 2).mT, earlier.flatten(1, 2))


def _differentiable_gradients(
    ctx: Any, forward: Callable[..., Results], of_results: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """For `create_graph`: the forward pass again, under autograd."""
    needed = ctx.needs_input_grad
    # Aliases, or a path from one argument to another would be counted here, and again by the caller.
    arguments = [tensor.view_as(tensor) for tensor in ctx.saved_tensors[: len(needed)]]
    wanted = [tensor for tensor, is_needed in zip(arguments, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(forward(*arguments), wanted, of_results, create_graph=True))
    return tuple(next(found) if is_needed else None for is_needed in needed)

"""The optimizers' steps, with the gradient term, the mask and the clipping of engine/optimizer.py."""

from enum import IntEnum
from typing import Any

from rayfl.engine.compiled.kernels.kernel import (
    CALL_STEP,
    FIT_STEP,
    STEP_WORDS,
    WHOLE_SLOT,
    Flags,
    Floats,
    Int,
    Longs,
    kernel,
)
from rayfl.engine.compiled.kernels.language import (
    Pointer,
    Value,
    Variable,
    cases,
    fma,
    smaller,
    sqrt,
    vector,
    when,
    where,
)
from rayfl.engine.compiled.kernels.vectors import Lanes, along, totals
from rayfl.engine.optimizer import BETAS, EPSILON


class Rule(IntEnum):
    SGD = 0
    MOMENTUM = 1
    ADAM = 2
    ADAMW = 3


class Setting(IntEnum):
    """The places in a fit's array of settings."""

    MOMENTUM = 0
    DECAY = 1
    PULL = 2  # the factor of a gradient term
    LIMIT = 3  # of the gradient's norm
    FLOODING = 4


def _reach(k: Any) -> dict[str, int]:
    tensors = dict.fromkeys(
        ("out", "weight", "gradient", "anchor", "offset", "mask", "first", "second"), k.length
    )
    small = {"settings": len(Setting), "squares": 1, "minus_lr": 1, "step": STEP_WORDS}
    return tensors | small | {"corrections": WHOLE_SLOT}


def _with_term(
    gradient: Value, weights: Value, pull: Value, anchor: Pointer, offset: Pointer, i: Value, lanes: Lanes
) -> Variable:
    total = Variable(gradient)
    with when(~pull.equals(0.0)):
        distance = Variable(weights)
        with when(anchor.exists):
            distance.set(weights - anchor.load(i, lanes))
        total.set(fma(distance, pull, total))
    with when(offset.exists):
        total.set(total + offset.load(i, lanes))
    return total


@kernel(_reach)
def add_squares(
    squares: Floats,
    gradient: Floats,
    weight: Floats,
    length: Int,
    anchor: Floats,
    offset: Floats,
    mask: Flags,
    settings: Floats,
) -> None:
    """Of the gradient with its term and its mask, towards the norm that clipping needs."""
    pull = settings[Setting.PULL]

    def terms(i: Value, lanes: Lanes) -> list[Value]:
        values = _with_term(gradient.load(i, lanes), weight.load(i, lanes), pull, anchor, offset, i, lanes)
        with when(mask.exists):
            values.set(where(mask.load(i, lanes) > 0.0, values, 0.0))
        return [values * values]

    squares[0] += totals(length, 1, terms)[0]


@kernel(_reach)
def descend(
    out: Floats,
    weight: Floats,
    gradient: Floats,
    length: Int,
    anchor: Floats,
    offset: Floats,
    mask: Flags,
    settings: Floats,
    squares: Floats,
    minus_lr: Floats,
    rule: Int,
    first: Floats,
    second: Floats,
    step: Longs,
    corrections: Floats,
) -> None:
    """One step of one tensor, or of a part of it. `first` and `second` are the moments.

    `corrections` has Adam's two for each step of the call: 1 − β₁ᵗ and √(1 − β₂ᵗ).
    """
    momentum, decay, pull = (settings[place] for place in (Setting.MOMENTUM, Setting.DECAY, Setting.PULL))
    rate, is_later, clipping = Variable(minus_lr[0]), step[FIT_STEP] > 0, Variable(1.0)
    shrinking, spread_correction = fma(rate, decay, 1.0), Variable(1.0)
    with when(squares.exists):
        clipping.set(smaller(settings[Setting.LIMIT] / (sqrt(squares[0]) + 1e-6), 1.0))
    with when(rule >= Rule.ADAM):
        rate.set(rate / corrections[2 * step[CALL_STEP]])
        spread_correction.set(corrections[2 * step[CALL_STEP] + 1])

    def moment(buffer: Pointer, i: Value, lanes: Lanes) -> Value:
        old = Variable(vector(0.0))  # so the buffer need not be cleared for a new fit
        with when(is_later):
            old.set(buffer.load(i, lanes))
        return old

    for own_rule in cases(rule, list(Rule)):
        for i, lanes in along(length):
            old = weight.load(i, lanes)
            direction = _with_term(gradient.load(i, lanes), old, pull, anchor, offset, i, lanes) * clipping
            if own_rule != Rule.ADAMW:
                direction = where(decay > 0.0, fma(old, decay, direction), direction)
            if own_rule == Rule.MOMENTUM:
                direction = fma(moment(first, i, lanes), momentum, direction)
                first.store(i, direction, lanes)
            elif own_rule != Rule.SGD:
                mean = moment(first, i, lanes)
                mean = fma(direction - mean, 1 - BETAS[0], mean)
                square = fma(direction * (1 - BETAS[1]), direction, moment(second, i, lanes) * BETAS[1])
                first.store(i, mean, lanes)
                second.store(i, square, lanes)
                direction = mean / (sqrt(square) / spread_correction + EPSILON)
            new = Variable(fma(rate, direction, old * shrinking if own_rule == Rule.ADAMW else old))
            with when(mask.exists):
                new.set(where(mask.load(i, lanes) > 0.0, new, old))
            out.store(i, new, lanes)

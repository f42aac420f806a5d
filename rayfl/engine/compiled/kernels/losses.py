"""The built-in tasks' losses, and log-softmax. Each row is a sample.

A loss writes the gradient of its mean over the batch, and adds the batch's share to the fit's `loss_sum`.
Cross-entropy also counts the right predictions, in the entry after that sum.
"""

import math
from typing import Any

from rayfl.engine.compiled.kernels.functions import exp, log
from rayfl.engine.compiled.kernels.kernel import (
    FIRST_ROW,
    STEP_WORDS,
    WHOLE_SLOT,
    Floats,
    Int,
    Longs,
    kernel,
    span,
)
from rayfl.engine.compiled.kernels.language import (
    Pointer,
    Value,
    Variable,
    absolute,
    lane_numbers,
    larger,
    loop,
    vector,
    when,
    where,
)
from rayfl.engine.compiled.kernels.vectors import across, along, totals


def _reach(k: Any) -> dict[str, int]:
    logits = dict.fromkeys(("out", "logits"), span(k.batch, k.pitch, k.length))
    small = {"step": STEP_WORDS, "loss_sum": 2, "flooding": 1, "constants": 2}
    return logits | small | {"labels": WHOLE_SLOT, "rows": WHOLE_SLOT}


def _softmax_parts(row: Pointer, length: Value) -> tuple[Value, Value]:
    """The largest value, and the sum of exp(value − largest)."""
    largest = Variable(vector(-math.inf))
    for i, lanes in along(length):
        values = row.load(i, lanes)
        largest.set(larger(largest, values if lanes is None else where(lanes, values, -math.inf)))
    peak, total = across(largest, larger), Variable(vector(0.0))
    for i, lanes in along(length):
        powers = exp(row.load(i, lanes) - peak)
        total.set(total + (powers if lanes is None else where(lanes, powers, 0.0)))
    return peak, across(total, Value.__add__)


def _take_mean(
    total: Value,
    out: Pointer,
    pitch: Value,
    batch: Value,
    length: Value,
    flooding: Pointer,
    loss_sum: Pointer,
) -> None:
    """`out` has the gradient of `total`. With a level b in `flooding`, the loss is |mean − b| + b."""
    count = batch.to_float()
    loss, factor = Variable(total / count), Variable(1.0 / count)
    with when(flooding.exists):
        excess = loss - flooding[0]
        factor.set(where(excess < 0.0, -factor, where(excess > 0.0, factor, 0.0)))
        loss.set(absolute(excess) + flooding[0])
    loss_sum[0] += loss * count
    for sample in loop(batch):
        for i, lanes in along(length):
            out.store(sample * pitch + i, out.load(sample * pitch + i, lanes) * factor, lanes)


@kernel(_reach)
def cross_entropy(
    out: Floats,
    logits: Floats,
    pitch: Int,
    batch: Int,
    length: Int,
    labels: Longs,
    rows: Longs,
    step: Longs,
    flooding: Floats,
    loss_sum: Floats,
) -> None:
    total = Variable(0.0)
    for sample in loop(batch):
        row, label = logits.at(sample * pitch), labels[rows[step[FIRST_ROW] + sample]]
        peak, powers = _softmax_parts(row, length)
        total.set(total + (log(vector(powers))[0] - (row[label] - peak)))
        with when(row[label] >= peak):
            hit = Variable(1.0)
            for other in loop(label):  # of equal logits, the first is the prediction
                hit.set(where(row[other] >= peak, 0.0, hit))
            loss_sum[1] += hit
        for i, lanes in along(length):
            chances = exp(row.load(i, lanes) - peak) / powers
            out.store(
                sample * pitch + i, where(lane_numbers().equals(label - i), chances - 1.0, chances), lanes
            )
    _take_mean(total, out, pitch, batch, length, flooding, loss_sum)


@kernel(_reach)
def squared_error(
    out: Floats,
    logits: Floats,
    pitch: Int,
    batch: Int,
    length: Int,
    labels: Floats,
    rows: Longs,
    step: Longs,
    flooding: Floats,
    loss_sum: Floats,
    constants: Floats,
) -> None:
    """Of one output. The constants are the mean and the deviation that the labels are standardized by."""
    total = Variable(0.0)
    for sample in loop(batch):
        label = labels[rows[step[FIRST_ROW] + sample]]
        error = logits[sample * pitch] - (label - constants[0]) / constants[1]
        total.set(total + error * error)
        out[sample * pitch] = error + error
    _take_mean(total, out, pitch, batch, length, flooding, loss_sum)


@kernel(lambda k: dict.fromkeys(("out", "x"), span(k.batch, k.pitch, k.length)))
def log_softmax(out: Floats, x: Floats, pitch: Int, batch: Int, length: Int) -> None:
    for sample in loop(batch):
        row = x.at(sample * pitch)
        peak, powers = _softmax_parts(row, length)
        logarithm = log(vector(powers))
        for i, lanes in along(length):
            out.store(sample * pitch + i, row.load(i, lanes) - peak - logarithm, lanes)


@kernel(lambda k: dict.fromkeys(("out", "gradient", "kept"), span(k.batch, k.pitch, k.length)))
def log_softmax_gradient(
    out: Floats, gradient: Floats, kept: Floats, pitch: Int, batch: Int, length: Int
) -> None:
    """`kept` is the output of `log_softmax`."""
    for sample in loop(batch):
        start = sample * pitch
        [total] = totals(length, 1, lambda i, lanes, start=start: [gradient.load(start + i, lanes)])  # type: ignore[misc]
        for i, lanes in along(length):
            out.store(
                start + i, gradient.load(start + i, lanes) - exp(kept.load(start + i, lanes)) * total, lanes
            )

"""The kernels of a Linear layer that keeps its steps as a history. compiled/history.py has the mathematics.

`coefficients` has a row for each step, and `overlaps` one for each sample. Both have `MOST_ROWS` columns.
"""

from rayfl.engine.compiled.kernels.kernel import (
    CALL_STEP,
    FIRST_ROW,
    STEP_WORDS,
    WHOLE_SLOT,
    Floats,
    Int,
    Longs,
    kernel,
    span,
)
from rayfl.engine.compiled.kernels.language import Variable, fma, loop, smaller, vector, when
from rayfl.engine.compiled.kernels.vectors import along

MOST_ROWS = 192
_SAMPLES = 5  # at a time, so that their sums grow side by side


@kernel(
    lambda k: {
        "out": span(k.batch, k.pitch, k.length),
        **dict.fromkeys(("starts", "output_gradients"), MOST_ROWS * k.length),
        **{"overlaps": MOST_ROWS**2, "coefficients": WHOLE_SLOT, "bias": k.length, "step": STEP_WORDS},
    }
)
def recall(
    out: Floats,
    pitch: Int,
    batch: Int,
    length: Int,
    starts: Floats,
    overlaps: Floats,
    output_gradients: Floats,
    coefficients: Floats,
    bias: Floats,
    step: Longs,
) -> None:
    """The layer's output for the step's samples, from those that came before."""
    seen, own = step[FIRST_ROW], coefficients.at(step[CALL_STEP] * MOST_ROWS)
    for first in loop(batch, step=_SAMPLES):
        samples = [smaller(first + place, batch - 1) for place in range(_SAMPLES)]
        rows = [overlaps.at((seen + sample) * MOST_ROWS) for sample in samples]
        for i, lanes in along(length):
            sums, shift = [Variable(vector(0.0)) for _ in samples], Variable(vector(0.0))
            for earlier in loop(seen):
                moved = output_gradients.load(earlier * length + i, lanes) * own[earlier]
                for total, row in zip(sums, rows, strict=True):
                    total.set(fma(row[earlier], moved, total))
            with when(bias.exists):
                shift.set(bias.load(i, lanes))
            for total, sample in zip(sums, samples, strict=True):
                out.store(
                    sample * pitch + i,
                    starts.load((seen + sample) * length + i, lanes) + total + shift,
                    lanes,
                )


@kernel(lambda k: {"out": span(k.rows, k.pitch, k.length), "coefficients": WHOLE_SLOT, "step": STEP_WORDS})
def scale_rows(out: Floats, pitch: Int, rows: Int, length: Int, coefficients: Floats, step: Longs) -> None:
    for row in loop(rows):
        factor = coefficients[step[CALL_STEP] * MOST_ROWS + row]
        for i, lanes in along(length):
            out.store(row * pitch + i, out.load(row * pitch + i, lanes) * factor, lanes)

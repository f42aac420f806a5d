"""Kernels that move numbers: into and out of a program, and from one layout to another."""

from typing import Any

from rayfl.engine.compiled.kernels.kernel import (
    FIRST_ROW,
    STEP_WORDS,
    WHOLE_SLOT,
    Bytes,
    Floats,
    Int,
    Longs,
    Table,
    kernel,
    span,
)
from rayfl.engine.compiled.kernels.language import (
    LANES,
    Pointer,
    Variable,
    first_lanes,
    loop,
    smaller,
    vector,
    when,
)
from rayfl.engine.compiled.kernels.vectors import along, overlapping, transposed

_AHEAD = 3  # samples. They lie anywhere in the data, so the processor cannot foresee them


@kernel(
    lambda k: {
        "out": span(k.batch, k.pitch, k.length),
        **dict.fromkeys(("floats", "pixels", "rows"), WHOLE_SLOT),
        **dict.fromkeys(("scale", "offset"), k.length),
        "step": STEP_WORDS,
    }
)
def read_rows(
    out: Floats,
    pitch: Int,
    floats: Floats,
    pixels: Bytes,
    rows: Longs,
    step: Longs,
    batch: Int,
    length: Int,
    scale: Floats,
    offset: Floats,
) -> None:
    """The step's rows of `floats` or of `pixels`, times any `scale`, plus `offset`."""
    for sample in loop(batch):
        start, later = (rows[step[FIRST_ROW] + smaller(sample + n, batch - 1)] * length for n in (0, _AHEAD))
        for source in (floats, pixels):
            with when(source.exists):
                for i, lanes in overlapping(length):
                    source.prefetch(later + i)
                    values = Variable(source.load(start + i, lanes))
                    with when(scale.exists):
                        values.set(values * scale.load(i, lanes) + offset.load(i, lanes))
                    out.store(sample * pitch + i, values, lanes)


@kernel(lambda k: {"out": WHOLE_SLOT, "x": span(k.batch, k.pitch, k.length), "step": STEP_WORDS})
def write_rows(out: Floats, x: Floats, pitch: Int, step: Longs, batch: Int, length: Int) -> None:
    """To the step's place among the call's rows."""
    for sample in loop(batch):
        start = (step[FIRST_ROW] + sample) * length
        for i, lanes in overlapping(length):
            out.store(start + i, x.load(sample * pitch + i, lanes), lanes)


@kernel(lambda k: {"out": k.length})
def clear(out: Floats, length: Int) -> None:
    for i, lanes in along(length):
        out.store(i, vector(0.0), lanes)


@kernel(
    lambda k: {
        "out": span(k.rows, k.out_pitch, k.runs[1::2].max() + k.length),
        "x": span(k.rows, k.pitch, k.runs[::2].max() + k.length),
    }
)
def copy_runs(
    out: Floats, out_pitch: Int, x: Floats, pitch: Int, rows: Int, runs: Table, runs_length: Int, length: Int
) -> None:
    """In each row, `length` numbers from the first offset of each pair in `runs` to the second."""
    for row in loop(rows):
        for run in loop(runs_length, step=2):
            source, target = x.at(row * pitch + runs[run]), out.at(row * out_pitch + runs[run + 1])
            for i, lanes in overlapping(length):
                target.store(i, source.load(i, lanes), lanes)


@kernel(lambda k: {"out": k.rows * len(k.order), "x": span(k.rows, len(k.order), k.order.max() + 1)})
def reorder_columns(out: Floats, x: Floats, rows: Int, order: Table, order_length: Int) -> None:
    for row in loop(rows):
        source, target = x.at(row * order_length), out.at(row * order_length)
        for column in loop(order_length):
            target[column] = source[order[column]]


def _transposed_reach(k: Any) -> dict[str, int]:
    return {"out": k.out_rows.max() + len(k.x_rows), "x": k.x_rows.max() + len(k.out_rows)}


@kernel(_transposed_reach)
def transpose(
    out: Floats, out_rows: Table, out_rows_length: Int, x: Floats, x_rows: Table, x_rows_length: Int
) -> None:
    """The tables say where each row begins. A block at the edge repeats its last row, and stores it once."""
    for down in loop(x_rows_length, step=LANES):
        sources: list[Pointer] = [x.at(x_rows[smaller(down + r, x_rows_length - 1)]) for r in range(LANES)]
        stored = first_lanes(x_rows_length - down)
        for across, lanes in along(out_rows_length):
            for place, column in enumerate(transposed([source.load(across, lanes) for source in sources])):
                with when(across + place < out_rows_length):
                    out.store(out_rows[across + place] + down, column, stored)

"""The two kernels that do most of the arithmetic. Tables of offsets make them Linear or Conv2d layers.

Each keeps a tile of sums in registers. The tile's size follows the processor, but each sum takes its terms in
the tables' order, so the size changes no result.
"""

from collections.abc import Iterator
from typing import Any

from rayfl.engine.compiled.kernels.kernel import Floats, Int, Processor, Table, kernel, span
from rayfl.engine.compiled.kernels.language import (
    LANES,
    Pointer,
    Value,
    Variable,
    cases,
    first_lanes,
    fma,
    larger,
    loop,
    part_of,
    shuffled,
    smaller,
    vector,
    when,
    where,
)
from rayfl.engine.compiled.kernels.vectors import Lanes, sums_across


def _even_height(rows: Value, most: int) -> Value:
    """Of tiles that share the rows evenly: 10 rows are 5 and 5, and not 6 and 4."""
    tiles = (rows + (most - 1)) // most
    return (rows + tiles - 1) // tiles


def _column_tiles(count: Value, lanes: Value, width: int) -> Iterator[tuple[Value, int, Lanes]]:
    """Each tile's first column, its width and its lanes. Those that are left over get narrower tiles."""
    done = Variable(0)
    with when(lanes.equals(LANES)):
        for own_width in sorted({width, max(width // 2, 1), 1}, reverse=True):
            for first in loop(count - (own_width - 1), done, own_width):
                yield first, own_width, None
                done.set(first + own_width)
    for first in loop(count, done):
        yield first, 1, first_lanes(lanes)


@kernel(
    lambda k: {
        "out": span(k.rows, k.out_pitch, k.columns[1::2].max() + k.lanes),
        "numbers": span(k.rows, k.numbers_pitch, k.terms[::2].max() + 1),
        "vectors": k.terms[1::2].max() + k.columns[::2].max() + k.lanes,
        "bias": k.rows,
        **dict.fromkeys(("factor", "multiple"), 1),
        **dict.fromkeys(("base", "offset"), span(k.rows, k.out_pitch, k.columns[1::2].max() + k.lanes)),
    }
)
def scaled_sums(
    processor: Processor,
    out: Floats,
    out_pitch: Int,
    numbers: Floats,
    numbers_pitch: Int,
    vectors: Floats,
    terms: Table,
    terms_length: Int,
    columns: Table,
    columns_length: Int,
    rows: Int,
    lanes: Int,
    bias: Floats,
    factor: Floats,
    base: Floats,
    offset: Floats,
    multiple: Floats,
    block_rows: Int,
    block_terms: Int,
) -> None:
    """For each row r and pair (c, o) of `columns`, `lanes` sums over the pairs (n, v) of `terms`:

        out[r, o] = bias[r] + Σ numbers[r, n]·vectors[v + c]

    With a `factor`, `out` gets base + factor·(sum + multiple·offset). The offset may be left out.
    The block sizes only keep the work in cache.
    """
    count, height = terms_length // 2, _even_height(rows, 6)
    block_terms = where(factor.exists, count, block_terms)  # `out` could not hold a part of the sum

    def tile(
        row: Value, own_height: int, pairs: list[tuple[Value, Value]], first: Value, used: Lanes
    ) -> None:
        sums = [[Variable(vector(0.0)) for _ in pairs] for _ in range(own_height)]

        def cells(matrix: Pointer) -> Iterator[tuple[Variable, Pointer]]:
            for r, row_sums in enumerate(sums):
                start = matrix.at((row + r) * out_pitch)
                yield from ((total, start.at(o)) for total, (_, o) in zip(row_sums, pairs, strict=True))

        with when(first > 0):
            for total, place in cells(out):
                total.set(place.load(0, used))
        with when(first.equals(0) & bias.exists):
            for r, row_sums in enumerate(sums):
                for total in row_sums:
                    total.set(bias[row + r])

        number_rows = [numbers.at((row + r) * numbers_pitch) for r in range(own_height)]
        vector_columns = [vectors.at(c) for c, _ in pairs]
        for term in loop(2 * smaller(first + block_terms, count), 2 * first, 2):
            n, v = terms[term], terms[term + 1]
            loaded = [column.load(v, used) for column in vector_columns]
            for number_row, row_sums in zip(number_rows, sums, strict=True):
                number = vector(number_row[n])
                for total, values in zip(row_sums, loaded, strict=True):
                    total.set(fma(number, values, total))

        with when(factor.exists):
            with when(offset.exists):
                of_offset = vector(multiple[0])
                for total, place in cells(offset):
                    total.set(fma(of_offset, place.load(0, used), total))
            of_sum = vector(factor[0])
            for total, place in cells(base):
                total.set(fma(of_sum, total, place.load(0, used)))
        for total, place in cells(out):
            place.store(0, total, used)

    for block in loop(rows, step=block_rows):
        end = smaller(block + block_rows, rows)
        for column, width, used in _column_tiles(columns_length // 2, lanes, processor.registers // 8):
            pairs = [(columns[2 * (column + c)], columns[2 * (column + c) + 1]) for c in range(width)]
            for first in loop(count, step=block_terms):
                for row in loop(end, block, height):
                    for own_height in cases(smaller(end - row, height), range(1, 7)):
                        tile(row, own_height, pairs, first, used)


def _end(terms: Any, whole: int, lanes: int) -> int:
    """Where the vectors at these offsets end. All but the first `whole` have only `lanes` lanes."""
    return max(terms[:whole].max(initial=-LANES) + LANES, terms[whole:].max(initial=-lanes) + lanes)


def _dot_products_reach(k: Any) -> dict[str, int]:
    rows = k.ends.max()
    return {
        "out": span(rows, k.out_pitch, len(k.columns)),
        "left": span(rows, k.left_pitch, _end(k.terms[::2], k.whole, k.lanes)),
        **dict.fromkeys(("right", "offset"), k.columns.max() + _end(k.terms[1::2], k.whole, k.lanes)),
        "multiples": len(k.ends),
        "addend": span(rows, k.addend_pitch, len(k.columns)),
    }


@kernel(_dot_products_reach)
def dot_products(
    processor: Processor,
    out: Floats,
    out_pitch: Int,
    left: Floats,
    left_pitch: Int,
    right: Floats,
    terms: Table,
    terms_length: Int,
    whole: Int,
    lanes: Int,
    columns: Table,
    columns_length: Int,
    ends: Table,
    ends_length: Int,
    offset: Floats,
    multiples: Floats,
    addend: Floats,
    addend_pitch: Int,
) -> None:
    """For each row r, and the i-th entry c of `columns`, a sum over the pairs (l, v) of `terms`:

        out[r, i] = addend[r, i] + Σ left[r, l] · right[c + v]

    Each term is a dot product of two vectors. The first `whole` terms have 16 lanes, and the rest `lanes`.
    The rows come in groups, which have these `ends`. With an `offset`, group g takes
    right + multiples[g]·offset in place of `right`.
    """
    # Where few vectors fit into the registers, a tile takes the lower lanes of all terms, and then the upper.
    most_rows, width, at_once = (6, 4, LANES) if processor.registers >= 32 else (4, 3, LANES // 2)
    count = terms_length // 2
    whole = smaller(whole, count)

    def lane_sums(rows: list[Value], starts: list[Value], multiple: Value | None, lane: int) -> list[Value]:
        lefts = [left.at(row * left_pitch) for row in rows]
        rights, offsets = ([matrix.at(start) for start in starts] for matrix in (right, offset))
        sums = [[Variable(part_of(vector(0.0), 0, at_once)) for _ in rights] for _ in lefts]
        for start, stop, used in ((0, whole, None), (whole, count, first_lanes(lanes - lane))):
            for term in loop(2 * stop, 2 * start, 2):
                in_left, in_right = terms[term] + lane, terms[term + 1] + lane
                loaded = [one.load(in_right, used, at_once) for one in rights]
                if multiple is not None:
                    pairs = zip(offsets, loaded, strict=True)
                    loaded = [fma(multiple, one.load(in_right, used, at_once), old) for one, old in pairs]
                for left_row, row_sums in zip(lefts, sums, strict=True):
                    values = left_row.load(in_left, used, at_once)
                    for total, other in zip(row_sums, loaded, strict=True):
                        total.set(fma(values, other, total))
        return [total for row_sums in sums for total in row_sums]

    def tile(rows: list[Value], column: Value, starts: list[Value], multiple: Value | None) -> None:
        flat, stored = lane_sums(rows, starts, multiple, 0), smaller(columns_length - column, width)
        if at_once < LANES:
            upper = lane_sums(rows, starts, multiple, at_once)
            flat = [shuffled(*halves, range(LANES)) for halves in zip(flat, upper, strict=True)]
        packed = [sums_across(flat[first : first + LANES]) for first in range(0, len(flat), LANES)]
        # A store of only some lanes is slow without AVX-512, so whole tiles have code of their own.
        for is_whole, used in ((stored.equals(width), None), (stored < width, first_lanes(stored))):
            with when(is_whole):
                for place, row in enumerate(rows):
                    source, first = packed[place * width // LANES], place * width % LANES
                    own = width if used is None else LANES
                    result = Variable(shuffled(source, source, [first + c % width for c in range(own)]))
                    with when(addend.exists):
                        result.set(result + addend.load(row * addend_pitch + column, used, own))
                    out.store(row * out_pitch + column, result, used)

    for column in loop(columns_length, step=width):
        # The last tile repeats the last column, and stores it once.
        starts = [columns[smaller(column + c, columns_length - 1)] for c in range(width)]
        done, factor = Variable(0), Variable(0.0)
        for group in loop(ends_length):
            end, height = ends[group], _even_height(larger(ends[group] - done, 1), most_rows)
            with when(offset.exists):
                factor.set(multiples[group])
            for has_offset in cases(where(factor.equals(0.0), 0, 1), (0, 1)):
                multiple = part_of(vector(factor), 0, at_once) if has_offset else None
                for row in loop(end, done, height):
                    for own_height in cases(smaller(end - row, height), range(1, most_rows + 1)):
                        tile([row + r for r in range(own_height)], column, starts, multiple)
            done.set(end)

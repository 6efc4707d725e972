"""A matrix product that skips the zeros of its left factor, wherever a block has enough of them.

ReLU zeroes half or more of the activations and of their gradients, and one-hot inputs and game frames are emptier
still. Element i, j of a matrix lies at ``data + rows[i] + columns[j]``. The patches of a convolution are such a matrix,
so they are never copied out, which BLAS would need. BLAS also runs threads of its own, which no caller can limit.
"""

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense.kernels.blocks import AHEAD, dense_block, sparse_row
from sb3_double_dueling.engines.dense.kernels.simd import (
    CPU,
    LANES,
    REGISTERS,
    count_bits,
    filled,
    floats,
    integers,
    load,
    nonzero_bits,
    store,
    total,
    transpose_square,
)

#: How a factor's neighbours in memory run. Zeros are not looked for in a scattered one.
ALONG_ROWS, DOWN_COLUMNS, SCATTERED = range(3)
#: A tile of the right factor stays in the L1 cache, which has only 32 KB on these.
WIDTH = 128 if LANES == 16 and CPU not in ("znver4", "skylake-avx512", "cascadelake", "cooperlake") else 64
DEPTH, HEIGHT = 64, 256
TILE_FLOATS = DEPTH * WIDTH
_LIST_BYTES, _ROW_BYTES = 8 * (HEIGHT + 8 + AHEAD), 4 * DEPTH
SCRATCH_FLOATS = TILE_FLOATS + HEIGHT * DEPTH + WIDTH + 5 * _LIST_BYTES // 4

_wide_row, _half_row, _quarter_row = (sparse_row(WIDTH // LANES // parts) for parts in (1, 2, 4))
#: The rows of a dense block, by its vectors. There must be enough sums to keep the arithmetic busy.
_ROWS_4, _ROWS_3, _ROWS_2, _ROWS_1 = 4, 8, 8 if REGISTERS == 32 else 6, 8
_block_4, _block_3 = dense_block(_ROWS_4, 4), dense_block(_ROWS_3, 3)
_block_2, _block_1 = dense_block(_ROWS_2, 2), dense_block(_ROWS_1, 1)
NONZERO_COST, ROW_COST = 2, 30
_STRIP = LANES * (4 if REGISTERS == 32 else 2)


@kernel
def transpose(source: int, runs: int, n_runs: int, length: int, out: int, stride: int) -> None:
    """Runs of floats, at ``source + runs[i]``, become the columns of rows that lie ``stride`` bytes apart."""
    for run in range(0, n_runs, LANES):
        for index in range(0, length, LANES):
            square = out + index * stride + 4 * run
            transpose_square(source + 4 * index, runs + 8 * run, n_runs - run, length - index, square, stride)


@kernel
def product(
    left: int,
    right: int,
    out: int,
    start: int,
    left_rows: int,
    left_columns: int,
    left_layout: int,
    right_rows: int,
    right_columns: int,
    right_layout: int,
    out_rows: int,
    out_columns: int,
    row_cuts: int,
    inner_cuts: int,
    column_cuts: int,
    tile: int,
) -> None:
    """``out = start + left @ right``, where ``start`` is one row; ``out += left @ right`` if that is null.

    Each list of cuts holds its number of blocks, then their bounds.

    :param tile: ``SCRATCH_FLOATS`` of memory to work in
    """
    left_tile = tile + 4 * TILE_FLOATS
    spare_row = left_tile + HEIGHT * _ROW_BYTES
    lists = spare_row + 4 * WIDTH
    sources, outs, masks, busy_rows = lists, lists + _LIST_BYTES, lists + 2 * _LIST_BYTES, lists + 3 * _LIST_BYTES
    consecutive = lists + 4 * _LIST_BYTES
    for index in range(DEPTH):
        integers(consecutive)[index] = 4 * index
    n_inner, n_columns = integers(inner_cuts)[0], integers(column_cuts)[0]

    for row_block in range(1, integers(row_cuts)[0] + 1):
        top = integers(row_cuts)[row_block]
        height = integers(row_cuts)[row_block + 1] - top
        for row in range(height):
            integers(outs)[row] = out + integers(out_rows)[top + row]
        for inner_block in range(1, n_inner + 1):
            first = integers(inner_cuts)[inner_block]
            depth = integers(inner_cuts)[inner_block + 1] - first
            starting = start != 0 and inner_block == 1

            # Find each row's factors, and which of them are zeros.
            if left_layout == DOWN_COLUMNS:
                transpose(
                    left + integers(left_rows)[top], left_columns + 8 * first, depth, height, left_tile, _ROW_BYTES
                )
            offsets = left_columns + 8 * first if left_layout == SCATTERED else consecutive
            corner = left if left_layout == SCATTERED else left + integers(left_columns)[first]
            nonzeros = n_busy = 0
            for row in range(height):
                source = corner + integers(left_rows)[top + row]
                source = left_tile + row * _ROW_BYTES if left_layout == DOWN_COLUMNS else source
                integers(sources)[row] = source
                if left_layout != SCATTERED:
                    mask = nonzero_bits(source, depth)
                    integers(masks)[row], integers(busy_rows)[n_busy] = mask, row
                    nonzeros += count_bits(mask)
                    n_busy += mask != 0 or starting
            if left_layout != SCATTERED and n_busy == 0:
                continue
            for row in range(height, height + 8):  # what fills up the last dense block
                integers(sources)[row] = integers(sources)[0]

            for column_block in range(1, n_columns + 1):
                begin = integers(column_cuts)[column_block]
                width = integers(column_cuts)[column_block + 1] - begin
                padded = WIDTH if width > WIDTH // 2 else WIDTH // 2 if width > WIDTH // 4 else WIDTH // 4
                if right_layout == DOWN_COLUMNS:
                    transpose(
                        right + integers(right_rows)[first], right_columns + 8 * begin, width, depth, tile, 4 * padded
                    )
                else:
                    for row in range(depth):
                        source = right + integers(right_rows)[first + row] + integers(right_columns)[begin]
                        for lane in range(0, padded, LANES):
                            store(tile + 4 * (row * padded + lane), load(source + 4 * lane, width - lane), LANES)

                shift, start_row = integers(out_columns)[begin], start + 4 * begin if starting else 0
                # In multiply-adds of a vector.
                dense_cost = height * depth * ((width - 1) // LANES + 1)
                sparse_cost = nonzeros * (padded // LANES + NONZERO_COST) + n_busy * ROW_COST
                if left_layout != SCATTERED and sparse_cost < dense_cost:
                    for index in range(n_busy):
                        row = integers(busy_rows)[index]
                        mask, source, result = integers(masks)[row], integers(sources)[row], integers(outs)[row] + shift
                        later = integers(outs)[integers(busy_rows)[min(index + 2, n_busy - 1)]] + shift
                        if padded == WIDTH:
                            _wide_row(mask, source, tile, start_row, result, later, width)
                        elif padded == WIDTH // 2:
                            _half_row(mask, source, tile, start_row, result, later, width)
                        else:
                            _quarter_row(mask, source, tile, start_row, result, later, width)
                    continue
                for strip in range(0, width, _STRIP):
                    rest, part, place = min(width - strip, _STRIP), tile + 4 * strip, shift + 4 * strip
                    initial = start_row + 4 * strip if starting else 0
                    for row in range(height, height + 8 + AHEAD):
                        integers(outs)[row] = spare_row - place
                    row = 0
                    while row < height:
                        factors, results, stride = sources + 8 * row, outs + 8 * row, 4 * padded
                        if rest > 3 * LANES:
                            _block_4(factors, offsets, depth, part, stride, initial, results, place, rest)
                            row += _ROWS_4
                        elif rest > 2 * LANES:
                            _block_3(factors, offsets, depth, part, stride, initial, results, place, rest)
                            row += _ROWS_3
                        elif rest > LANES:
                            _block_2(factors, offsets, depth, part, stride, initial, results, place, rest)
                            row += _ROWS_2
                        else:
                            _block_1(factors, offsets, depth, part, stride, initial, results, place, rest)
                            row += _ROWS_1


@kernel
def dot_products(
    left: int,
    left_rows: int,
    right: int,
    right_columns: int,
    out: int,
    out_rows: int,
    start: int,
    height: int,
    depth: int,
    width: int,
) -> None:
    """``product`` of contiguous rows and contiguous columns, without tiles, which do not pay for few of either."""
    for column in range(0, width, 4):
        offsets, last = integers(right_columns + 8 * column), width - 1 - column
        one, two = right + offsets[0], right + offsets[min(1, last)]
        three, four = right + offsets[min(2, last)], right + offsets[min(3, last)]
        for row in range(height):
            factors = left + integers(left_rows)[row]
            first = second = third = fourth = filled(0)
            for index in range(0, depth, LANES):
                place, count = 4 * index, depth - index
                values = load(factors + place, count)
                first += values * load(one + place, count)
                second += values * load(two + place, count)
                third += values * load(three + place, count)
                fourth += values * load(four + place, count)
            result = out + integers(out_rows)[row] + 4 * column
            initial, sums = (
                floats(start + 4 * column if start else result),
                (total(first), total(second), total(third), total(fourth)),
            )
            for index in range(min(4, last + 1)):
                floats(result)[index] = initial[index] + sums[index]

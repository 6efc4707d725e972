"""A matrix product that skips the zeros of its left factor.

ReLU zeroes half or more of the activations and of their gradients, and one-hot inputs and game frames are
emptier still. BLAS multiplies those zeros; this visits the set bits of a mask instead.

A matrix is described by five integers: the address of its data, the addresses of its row and column offsets
(element i, j lies at ``data + rows[i] + columns[j]``, in bytes), whether it is stored transposed, and its end.
The patches of a convolution are such a matrix, so they are never copied out.
"""

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense.simd import (
    LANES,
    floats,
    integers,
    load,
    load_half,
    load_masked,
    lowest_bit,
    multiply_add,
    multiply_add_half,
    nonzero_lanes,
    prefetch,
    store,
    store_half,
    transpose_8x8,
    zeros,
    zeros_half,
)

#: Rows of the left factor that share one fetch of a tile of the right factor.
MAX_ROWS = 256
_ROW_BYTES = 4 * LANES
_TILE_BYTES = LANES * _ROW_BYTES
SCRATCH_FLOATS = (2 * LANES + 2) * LANES + 4 * MAX_ROWS


@kernel
def _load_first(address: int, count: int) -> object:
    return load(address) if count == LANES else load_masked(address, (1 << count) - 1)


@kernel
def _fetch(tile: int, matrix: int, top: int, bottom: int, left: int, right: int) -> None:
    """Copy a block into a tile that stays in the L1 cache, with zeros to the right of it."""
    fields = integers(matrix)
    data, rows, columns = fields[0], integers(fields[1]), integers(fields[2])
    height, width = bottom - top, right - left
    if not fields[3]:
        for row in range(height):
            store(tile + row * _ROW_BYTES, _load_first(data + rows[top + row] + columns[left], width))
        return
    if width < LANES:
        for row in range(height):
            store(tile + row * _ROW_BYTES, zeros())
    source, whole_rows, whole_columns = data + rows[top], height & ~7, width & ~7
    for column in range(0, whole_columns, 8):
        for row in range(0, whole_rows, 8):
            transpose_8x8(source + 4 * row, fields[2] + 8 * (left + column), tile + row * _ROW_BYTES + 4 * column)
    for row in range(0 if whole_columns < width else whole_rows, height):
        for column in range(whole_columns if row < whole_rows else 0, width):
            floats(tile)[row * LANES + column] = floats(source + columns[left + column])[row]


@kernel
def _add_rows(initial: int, result: int, mask: int, factors: int, tile: int) -> None:
    """``result = initial + factors @ tile``, over the factors whose bit is set."""
    total = load(initial)
    while mask:
        lane = lowest_bit(mask)
        mask &= mask - 1
        total = multiply_add(floats(factors)[lane], load(tile + lane * _ROW_BYTES), total)
    store(result, total)


@kernel
def _add_half_rows(initial: int, result: int, mask: int, factors: int, tile: int) -> None:
    """The same on the tile's left half. Two sums take turns, or each addition would wait for the last."""
    total, other = load_half(initial), zeros_half()
    while mask:
        lane = lowest_bit(mask)
        mask &= mask - 1
        total = multiply_add_half(floats(factors)[lane], load_half(tile + lane * _ROW_BYTES), total)
        if not mask:
            break
        lane = lowest_bit(mask)
        mask &= mask - 1
        other = multiply_add_half(floats(factors)[lane], load_half(tile + lane * _ROW_BYTES), other)
    store_half(result, multiply_add_half(np.float32(1), other, total))


@kernel
def _next_block(matrix: int, top: int, left: int) -> tuple[int, int]:
    """A block's runs of memory lie at the first result plus each offset in the list at the second."""
    fields = integers(matrix)
    if fields[3]:
        return fields[0] + integers(fields[1])[top], fields[2] + 8 * left
    return fields[0] + integers(fields[2])[left], fields[1] + 8 * top


@kernel
def product(
    left: int, right: int, out: int, start: int, row_cuts: int, inner_cuts: int, column_cuts: int, scratch: int
) -> None:
    """``out = start + left @ right``, where ``start`` is one row; ``out += left @ right`` if it is null.

    Each list of cuts holds its number of blocks, then their bounds. Rows of ``out`` are read a whole vector at
    a time, so one vector of readable memory must follow it. Nothing past its end is written.
    """
    right_tile, left_tile, start_row = scratch, scratch + _TILE_BYTES, scratch + 2 * _TILE_BYTES
    last_row = start_row + _ROW_BYTES
    masks, sources = integers(last_row + _ROW_BYTES), integers(last_row + _ROW_BYTES + 8 * MAX_ROWS)
    left_fields, out_fields = integers(left), integers(out)
    left_rows, left_columns = integers(left_fields[1]), integers(left_fields[2])
    out_rows, out_columns = integers(out_fields[1]), integers(out_fields[2])
    row_bounds, inner_bounds, column_bounds = integers(row_cuts), integers(inner_cuts), integers(column_cuts)

    for row_block in range(1, row_bounds[0] + 1):
        top, bottom = row_bounds[row_block], row_bounds[row_block + 1]
        for inner_block in range(1, inner_bounds[0] + 1):
            first, last = inner_bounds[inner_block], inner_bounds[inner_block + 1]
            if left_fields[3]:
                _fetch(left_tile, left, top, bottom, first, last)
            any_nonzero = 0
            for row in range(bottom - top):
                in_place = left_fields[0] + left_rows[top + row] + left_columns[first]
                source = left_tile + row * _ROW_BYTES if left_fields[3] else in_place
                mask = nonzero_lanes(_load_first(source, last - first))
                sources[row], masks[row] = source, mask
                any_nonzero |= mask
            starting = start != 0 and inner_block == 1
            if not (starting or any_nonzero):
                continue
            # Right to left: a narrow last block spills into the next row, whose own start comes after.
            for column_block in range(column_bounds[0], 0, -1):
                begin, end = column_bounds[column_block], column_bounds[column_block + 1]
                _fetch(right_tile, right, first, last, begin, end)
                if starting:
                    store(start_row, _load_first(start + 4 * begin, end - begin))
                out_column = out_fields[0] + out_columns[begin]
                # The hardware does not foresee the next tile's 64 scattered runs, so ask for them meanwhile.
                next_inner = inner_block if column_block > 1 else min(inner_block + 1, inner_bounds[0])
                next_column = column_block - 1 if column_block > 1 else column_bounds[0]
                base, runs = _next_block(right, inner_bounds[next_inner], column_bounds[next_column])
                bounds = integers(column_cuts + 8 * next_column if integers(right)[3] else inner_cuts + 8 * next_inner)
                unfetched, share = bounds[1] - bounds[0], (LANES - 1) // (bottom - top) + 1
                for row in range(bottom - top):
                    for _ in range(min(share, unfetched)):
                        unfetched -= 1
                        for line in range(0, _ROW_BYTES, 64):
                            prefetch(base + integers(runs)[unfetched] + line)
                    mask = masks[row]
                    if not (mask or starting):
                        continue
                    destination = out_column + out_rows[top + row]
                    initial = start_row if starting else destination
                    at_the_end = destination + _ROW_BYTES > out_fields[4]
                    result = last_row if at_the_end else destination
                    if end - begin > LANES // 2:
                        _add_rows(initial, result, mask, sources[row], right_tile)
                    else:
                        _add_half_rows(initial, result, mask, sources[row], right_tile)
                    for lane in range(end - begin if at_the_end else 0):
                        floats(destination)[lane] = floats(last_row)[lane]


@kernel
def dot_products(inputs: int, weight: int, bias: int, out: int, samples: int, n_in: int, n_out: int) -> None:
    """``out = inputs @ weight.T + bias`` without tiles, which do not pay for few samples or few outputs."""
    for unit in range(n_out):
        weights = floats(weight + 4 * unit * n_in)
        for sample in range(samples):
            values = floats(inputs + 4 * sample * n_in)
            total = floats(bias)[unit]
            for index in range(n_in):
                total += values[index] * weights[index]
            floats(out)[sample * n_out + unit] = total


@kernel
def copy(source: int, destination: int, n_rows: int, n_columns: int) -> None:
    """Copy between two matrices of any layout."""
    origin, target = integers(source), integers(destination)
    origin_columns, target_columns = integers(origin[2]), integers(target[2])
    for row in range(n_rows):
        read, write = origin[0] + integers(origin[1])[row], target[0] + integers(target[1])[row]
        for column in range(n_columns):
            floats(write + target_columns[column])[0] = floats(read + origin_columns[column])[0]

"""Recording matrix products."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sb3_double_dueling.engines.dense.elementwise import offsets
from sb3_double_dueling.engines.dense.kernels import product as kernels
from sb3_double_dueling.engines.dense.kernels.product import ALONG_ROWS, DEPTH, DOWN_COLUMNS, HEIGHT, SCATTERED, WIDTH
from sb3_double_dueling.engines.dense.kernels.simd import LANES
from sb3_double_dueling.engines.dense.tape import Tape, address, allocate

#: In shorter runs of the left factor, or for fewer columns, looking for zeros costs more than it saves.
SHORTEST_RUN = 32
#: Columns of the result at a time, so that a block of it stays in the L2 cache.
_PANEL = 512


class Matrix(NamedTuple):
    """Element i, j lies ``rows[i] + columns[j]`` bytes after the first of ``data``."""

    data: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, n_row_axes: int = -1) -> "Matrix":
        """The first axes number the rows, and the others the columns."""
        halves = (slice(None, n_row_axes), slice(n_row_axes, None))
        return cls(array, *(offsets(array.shape[half], array.strides[half]) for half in halves))

    @property
    def T(self) -> "Matrix":
        return Matrix(self.data, self.columns, self.rows)

    def part(self, rows: slice = slice(None), columns: slice = slice(None)) -> "Matrix":
        return Matrix(self.data, self.rows[rows], self.columns[columns])


def _jumps(places: np.ndarray) -> list[int]:
    """Where one run of memory ends and the next begins."""
    return ((places[1:] - places[:-1] != 4).nonzero()[0] + 1).tolist()


def mean_run(places: np.ndarray) -> float:
    return len(places) / (len(_jumps(places)) + 1)


def _cuts(length: int, longest: int, *contiguous: np.ndarray) -> np.ndarray:
    """The number of blocks, then their bounds, so that the given offsets are one run within each."""
    runs = sorted({0, length}.union(*map(_jumps, contiguous)))
    starts = [start for begin, end in pairwise(runs) for start in range(begin, end, longest)]
    return np.array([len(starts), *starts, length])


def product(tape: Tape, left: Matrix, right: Matrix, out: Matrix, start: Any = None, row_step: int = 0) -> None:
    """``out = start + left @ right``, where ``start`` is a contiguous row or 0; or without it, ``out += left @ right``.

    :param row_step: rows of ``out`` may overlap in memory within groups of this many
    """
    height, depth, width = len(left.rows), len(left.columns), len(out.columns)
    assert (height, depth, width) == (len(out.rows), len(right.rows), len(right.columns))
    start = allocate(width) if isinstance(start, int) else start
    work = max(height, 8) * depth * max(width, LANES)
    if row_step or 2 * height >= width:
        for rows in tape.split(height, work, row_step or 8):
            products(tape, left.part(rows), right, out.part(rows), start)
    else:  # each thread then reads its own part of the larger factor
        for own in tape.split(width, work, 2 * LANES):
            products(tape, left, right.part(columns=own), out.part(columns=own), None if start is None else start[own])


def products(
    tape: Tape, left: Matrix, right: Matrix, out: Matrix, start: np.ndarray | None, shifts: Sequence = ((0, 0, 0),)
) -> None:
    """``product`` on one thread, once for each three numbers of bytes by which the matrices are moved."""
    height, depth, width = len(left.rows), len(left.columns), len(out.columns)
    tape.keep(left, right, out)
    places = [[address(m.data) + by for m, by in zip((left, right, out), each, strict=True)] for each in shifts]
    is_thin = (height <= 4 or width <= 8) and depth >= LANES
    if is_thin and not any(map(_jumps, (left.columns, right.rows, out.columns))):
        for one, other, result in places:
            factors = one + left.columns[0], left.rows, other + right.rows[0], right.columns
            tape.call(kernels.dot_products, *factors, result + out.columns[0], out.rows, start, height, depth, width)
        return

    along, down = mean_run(left.columns), mean_run(left.rows)
    left_layout = ALONG_ROWS if along >= min(down, DEPTH) else DOWN_COLUMNS
    if max(along, down) < SHORTEST_RUN or width < SHORTEST_RUN or depth < SHORTEST_RUN:
        left_layout = SCATTERED
    right_layout = ALONG_ROWS if mean_run(right.columns) >= min(mean_run(right.rows), LANES) else DOWN_COLUMNS
    row_cuts = _cuts(height, HEIGHT, *[left.rows] * (left_layout == DOWN_COLUMNS))
    deepest = (
        DEPTH * (WIDTH // max(1 << (width - 1).bit_length(), WIDTH // 4) or 1) if left_layout == SCATTERED else DEPTH
    )
    inner_runs = [left.columns] * (left_layout == ALONG_ROWS) + [right.rows] * (right_layout == DOWN_COLUMNS)
    inner_cuts = _cuts(depth, deepest, *inner_runs)
    scratch = tape.scratch("product", kernels.SCRATCH_FLOATS)
    panel = _PANEL * HEIGHT // min(1 << (height - 1).bit_length(), HEIGHT)
    for first in range(0, width, panel):
        columns, out_columns = right.columns[first : first + panel], out.columns[first : first + panel]
        column_cuts = _cuts(len(columns), WIDTH, out_columns, *[columns] * (right_layout == ALONG_ROWS))
        layouts = left.rows, left.columns, left_layout, right.rows, columns, right_layout, out.rows, out_columns
        own_start = None if start is None else start[first:]
        for each in places:
            tape.call(kernels.product, *each, own_start, *layouts, row_cuts, inner_cuts, column_cuts, scratch)

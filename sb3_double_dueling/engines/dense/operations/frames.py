"""A first convolution with the stride 4 on bytes, such as ``NatureCNN``'s on a game's frames.

conv(image) = conv(background) + conv(image - background), and where most of the screen stands still the difference is
mostly zeros. The image is cut into cells of 4 × 4 pixels, and each cell adds to the few outputs whose patch holds it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.lib.stride_tricks import sliding_window_view

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense.elementwise import copy, multiply_add, offsets
from sb3_double_dueling.engines.dense.graph import Graph, Value, differentiable, new
from sb3_double_dueling.engines.dense.kernels.simd import (
    FLOAT,
    WORD,
    as_float,
    at,
    instruction,
    integers,
    octets,
    single,
    word,
)
from sb3_double_dueling.engines.dense.matrices import Matrix, product
from sb3_double_dueling.engines.dense.operations.pixels import Pixels
from sb3_double_dueling.engines.dense.tape import allocate

CELL = 4
#: Images at a time, whose differences the L2 cache holds.
_CHUNK = 2


def suits(input: Value, weight: Value) -> bool:
    return isinstance(input, Pixels) and input.shape[0] > 2 and not any(size % CELL for size in weight.shape[2:])


@instruction(types.void, word, word, word, single, word)
def _subtract_cell(builder: Any, corner: Any, width: Any, background: Any, scale: Any, out: Any) -> None:
    quad, cell = ir.IntType(32), ir.VectorType(FLOAT, CELL * CELL)
    rows, scales = ir.VectorType(quad, CELL)(None), cell(None)
    for row in range(CELL):
        source = at(builder, builder.add(corner, builder.mul(width, WORD(row))), quad)
        rows = builder.insert_element(rows, builder.load(source, align=1), quad(row))
    for lane in range(cell.count):
        scales = builder.insert_element(scales, scale, quad(lane))
    pixels = builder.uitofp(builder.bitcast(rows, ir.VectorType(ir.IntType(8), cell.count)), cell)
    differences = builder.fsub(pixels, builder.load(at(builder, background, cell), align=4))
    builder.store(builder.fmul(differences, scales), at(builder, out, cell), align=4)


@kernel
def _subtract(
    images: int, count: int, size: int, width: int, corners: int, n_cells: int, background: int, scale: int, out: int
) -> None:
    """``(images - background) * scale``, from bytes to floats in the order of the cells."""
    for sample in range(count):
        for cell in range(n_cells):
            corner, result = images + sample * size + integers(corners)[cell], out + 64 * (sample * n_cells + cell)
            _subtract_cell(corner, width, background + 64 * cell, as_float(scale), result)


@kernel
def _find_background(images: int, count: int, size: int, background: int) -> None:
    """Each pixel's median over three of the images. A poor guess costs time, not accuracy."""
    first, middle, last = octets(images), octets(images + count // 2 * size), octets(images + (count - 1) * size)
    for index in range(size):
        low, high = min(first[index], middle[index]), max(first[index], middle[index])
        octets(background)[index] = max(low, min(high, last[index]))


@differentiable
def convolution(graph: Graph, input: Pixels, weight: Value, bias: Value | None) -> Iterator[Value]:
    images, (samples, channels, height, width), n_filters = input.bytes, input.shape, weight.shape[0]
    grid, span = (height // CELL, width // CELL), (weight.shape[2] // CELL, weight.shape[3] // CELL)
    corners = offsets((*grid, channels), (CELL * width, CELL, height * width))
    cell_size, image_size, work = channels * CELL * CELL, len(corners) * CELL * CELL, images.size * n_filters
    # Cells at the edges also add to outputs that do not exist, which a margin takes.
    whole = new((samples, grid[0] + span[0] - 1, grid[1] + span[1] - 1, n_filters))
    inside = whole.data[:, span[0] - 1 : grid[0], span[1] - 1 : grid[1]].transpose(0, 3, 1, 2)
    out = Value(inside, whole.storage)

    def reached(outputs: np.ndarray) -> Matrix:
        """A row for each cell, with the outputs that it adds to."""
        return Matrix.of(sliding_window_view(outputs, span, (1, 2)).transpose(0, 1, 2, 4, 5, 3), 3)

    def by_cell(filters: np.ndarray) -> np.ndarray:
        cut = filters.reshape(n_filters, channels, span[0], CELL, span[1], CELL)
        return cut[:, :, ::-1, :, ::-1].transpose(1, 3, 5, 2, 4, 0)

    def subtract(source: np.ndarray, base: np.ndarray, scale: float, result: np.ndarray) -> Matrix:
        graph.tape.call(
            _subtract, source, len(source), source[0].size, width, corners, len(corners), base, scale, result
        )
        return Matrix.of(result[: len(source) * image_size].reshape(-1, cell_size))

    def chunks(part: slice) -> Iterator[tuple[slice, Matrix]]:
        for first in range(part.start, part.stop, _CHUNK):
            own, scratch = (
                slice(first, min(first + _CHUNK, part.stop)),
                graph.tape.scratch("cells", _CHUNK * image_size),
            )
            yield own, subtract(images[own], background, input.scale, scratch)

    tape, median = graph.tape, allocate(1, channels, height, width, dtype=np.uint8)
    black, background, scaled = allocate(3, image_size)
    arranged, shared = allocate(channels, CELL, CELL, *span, n_filters), allocate(1, *whole.shape[1:])
    tape.call(_find_background, images, samples, median.size, median)
    subtract(median, black, 1.0, background)
    background_cells, filters = subtract(median, black, input.scale, scaled), Matrix.of(arranged, 3)
    copy(tape, arranged, by_cell(weight.data))
    copy(tape, shared, bias.data if bias else 0)
    product(tape, background_cells, filters, reached(shared), row_step=grid[0] * grid[1])
    for part in tape.split(samples, work):
        for own, differences in chunks(part):
            copy(tape, whole.data[own], shared)
            product(tape, differences, filters, reached(whole.data[own]))
    yield out

    tape, gradient, bias_sums, sums = graph.tape, whole.gradient, [], []
    for part in tape.split(samples, work):
        summed = allocate(*shared.shape)
        bias_sums.append(allocate(n_filters))
        sums.append(allocate(*arranged.shape))
        copy(tape, summed, 0)
        for index, (own, differences) in enumerate(chunks(part)):
            product(tape, differences.T, reached(gradient[own]), Matrix.of(sums[-1], 3), None if index else 0)
            multiply_add(tape, summed, summed, gradient[own])
        product(tape, background_cells.T, reached(summed), Matrix.of(sums[-1], 3))
        multiply_add(tape, bias_sums[-1], 0, summed)
    graph.add_partial_gradients(bias, bias_sums)
    reordered = allocate(*weight.shape)
    for other in sums[1:]:
        multiply_add(tape, sums[0], sums[0], other)
    copy(tape, by_cell(reordered), sums[0])
    graph.add_gradient(weight, reordered)

"""LayerNorm, RMSNorm and GroupNorm."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense.graph import Graph, Value, differentiable, new, operation
from sb3_double_dueling.engines.dense.kernels.simd import LANES, as_float, filled, first, floats, load, store, total
from sb3_double_dueling.engines.dense.operations.arithmetic import fused
from sb3_double_dueling.engines.dense.operations.layout import contiguous
from sb3_double_dueling.engines.dense.tape import ELEMENT_WORK, allocate


@kernel
def _standardize(inputs: int, outputs: int, scales: int, n_rows: int, width: int, centres: int, eps: int) -> None:
    """Leaves each row's 1 / deviation in ``scales``."""
    share = np.float32(1 / width)
    for row in range(n_rows):
        source, out, sums, squares = inputs + 4 * row * width, outputs + 4 * row * width, filled(0), filled(0)
        for index in range(0, width * centres, LANES):
            sums += load(source + 4 * index, width - index)
        mean = total(sums) / np.float32(width)
        for index in range(0, width, LANES):
            centred = first(load(source + 4 * index, width - index) - mean, width - index)
            squares += centred * centred
        floats(scales)[row] = scale = np.float32(1) / np.sqrt(total(squares) * share + as_float(eps))
        for index in range(0, width, LANES):
            store(out + 4 * index, (load(source + 4 * index, width - index) - mean) * scale, width - index)


@kernel
def _standardize_backward(gradients: int, outputs: int, scales: int, n_rows: int, width: int, centres: int) -> None:
    """Turns the outputs' gradient into the inputs', in place."""
    share = np.float32(1 / width)
    for row in range(n_rows):
        own, out, sums, products = gradients + 4 * row * width, outputs + 4 * row * width, filled(0), filled(0)
        for index in range(0, width, LANES):
            gradient = load(own + 4 * index, width - index)
            sums += gradient
            products += gradient * load(out + 4 * index, width - index)
        mean, projection = total(sums) * share * np.float32(centres), total(products) * share
        for index in range(0, width, LANES):
            gradient = load(own + 4 * index, width - index) - mean - load(out + 4 * index, width - index) * projection
            store(own + 4 * index, gradient * floats(scales)[row], width - index)


@differentiable
def _standardized(graph: Graph, input: Value, width: int, eps: float, centres: bool) -> Iterator[Value]:
    input = contiguous(graph, input)
    out = input.view(input.data) if input.is_disposable else new(input.shape)
    inputs, outputs = input.data.reshape(-1, width), out.data.reshape(-1, width)
    scales, work, out.is_disposable = allocate(len(inputs)), 2 * inputs.size * ELEMENT_WORK, False
    for rows in graph.tape.split(len(inputs), work):
        count = rows.stop - rows.start
        graph.tape.call(_standardize, inputs[rows], outputs[rows], scales[rows], count, width, centres, float(eps))
    yield out
    gradients = out.gradient.reshape(-1, width)
    for rows in graph.tape.split(len(inputs), work):
        count = rows.stop - rows.start
        graph.tape.call(_standardize_backward, gradients[rows], outputs[rows], scales[rows], count, width, centres)
    if out.storage is not input.storage:
        graph.add_gradient(input, out.gradient)


def _affine(graph: Graph, input: Value, weight: Value | None, bias: Value | None) -> Value:
    return fused(graph, bias or 0, input, weight or 1) if weight or bias else input


@operation("layer_norm")
def _layer_norm(
    graph: Graph, input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return _affine(graph, _standardized(graph, input, int(np.prod(normalized_shape)), eps, True), weight, bias)


@operation("rms_norm")
def _rms_norm(graph: Graph, input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    eps = np.finfo(np.float32).eps if eps is None else eps
    return _affine(graph, _standardized(graph, input, int(np.prod(normalized_shape)), eps, False), weight, None)


@operation("group_norm")
def _group_norm(
    graph: Graph, input: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    by_channel = (slice(None), *[None] * (len(input.shape) - 2))
    out = _standardized(graph, input, math.prod(input.shape[1:]) // num_groups, eps, True)
    return _affine(graph, out, *(each and each.view(each.data[by_channel]) for each in (weight, bias)))

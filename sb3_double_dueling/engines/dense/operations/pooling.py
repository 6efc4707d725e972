"""Max, average and adaptive pooling over one or two axes. They differ only in their table of windows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense.graph import Graph, Value, differentiable, new, operation
from sb3_double_dueling.engines.dense.kernels.simd import (
    LANES,
    absolute,
    filled,
    floats,
    if_above,
    integers,
    load,
    store,
)
from sb3_double_dueling.engines.dense.operations.layout import reshaped, with_innermost
from sb3_double_dueling.engines.dense.tape import ELEMENT_WORK, allocate


@kernel
def _pool(
    images: int,
    stride: int,
    out: int,
    winners: int,
    count: int,
    windows: int,
    weights: int,
    pixels: int,
    size: int,
    channels: int,
) -> None:
    """Each window's weighted sum, or without ``weights`` its maximum and the first place in the window that has it."""
    for sample in range(count):
        for pixel in range(pixels):
            places, shares = integers(windows + 8 * size * pixel), floats(weights + 4 * size * pixel)
            for channel in range(0, channels, LANES):
                image, rest = images + sample * stride + 4 * channel, channels - channel
                result, sums = 4 * ((sample * pixels + pixel) * channels + channel), filled(0)
                if weights:
                    for index in range(size):
                        sums += shares[index] * load(image + places[index], rest)
                else:
                    best, winner, number = filled(-np.inf), filled(0), filled(0)
                    for index in range(size):
                        values = load(image + places[index], rest)
                        best, winner = if_above(values, best, values, best), if_above(values, best, number, winner)
                        sums += if_above(values, np.inf, values, 0)  # keeps a NaN
                        number += 1
                    sums += best
                    if winners:
                        store(winners + result, winner, rest)
                store(out + result, sums, rest)


@kernel
def _pool_backward(
    images: int,
    stride: int,
    out: int,
    winners: int,
    count: int,
    windows: int,
    weights: int,
    pixels: int,
    size: int,
    channels: int,
) -> None:
    """The same arguments, with gradients for ``images`` and ``out``."""
    for sample in range(count):
        for pixel in range(pixels):
            places, shares = integers(windows + 8 * size * pixel), floats(weights + 4 * size * pixel)
            for channel in range(0, channels, LANES):
                image, rest = images + sample * stride + 4 * channel, channels - channel
                result = 4 * ((sample * pixels + pixel) * channels + channel)
                gradient, ahead = load(out + result, rest), filled(0) if weights else load(winners + result, rest)
                for index in range(size):
                    term = shares[index] * gradient if weights else if_above(absolute(ahead), 0, 0, gradient)
                    store(image + places[index], load(image + places[index], rest) + term, rest)
                    ahead -= 1


@differentiable
def _pooled(graph: Graph, input: Value, axes: list[tuple[np.ndarray, np.ndarray]], averages: bool) -> Iterator[Value]:
    """:param axes: for each pooled axis, a row of indices for each window, and their weights, which are 0 outside it"""
    require(len(input.shape) == 2 + len(axes), "pooling without a batch axis")
    input = with_innermost(graph, input, 1)
    places, weights = np.zeros((1, 1), np.int64), np.ones((1, 1))
    for (indices, shares), stride in zip(axes, input.data.strides[2:], strict=True):
        # Outside its window an index repeats the first one inside, which changes no maximum.
        inside = np.where(shares > 0, indices, np.take_along_axis(indices, (shares > 0).argmax(1)[:, None], 1))
        places = (places[:, None, :, None] + stride * inside[:, None, :]).reshape(len(places) * len(inside), -1)
        weights = np.kron(weights, shares)
    out = new((*input.shape[:2], *(len(indices) for indices, _ in axes)), (0, *range(2, 2 + len(axes)), 1))
    winners = None if averages or not graph.is_learning else allocate(len(out.data), out.data[0].size)
    tables = places, weights.astype(np.float32) if averages else None, *places.shape, out.shape[1]

    def record(function: Any, images: np.ndarray, results: np.ndarray) -> None:
        for part in graph.tape.split(len(images), out.data.size * places.shape[1] * ELEMENT_WORK):
            own = images[part], images.strides[0], results[part], None if winners is None else winners[part]
            graph.tape.call(function, *own, part.stop - part.start, *tables)

    record(_pool, input.data, out.data)
    yield out
    record(_pool_backward, graph.claim_gradient(input, may_overwrite=False)[0], out.gradient)


def _sliding(graph: Graph, input: Value, size: Any, stride: Any, padding: Any, dilation: Any) -> Iterator[tuple]:
    """For each axis: the indices in each window, which are in the input, and which are in it or in its padding."""
    n_axes = int(graph.call.name[-2])
    settings = (np.broadcast_to(each, n_axes) for each in (size, stride or size, padding, dilation))
    for length, count, width, step, margin, gap in zip(
        input.shape[-n_axes:], graph.result_shape[-n_axes:], *settings, strict=True
    ):
        indices = np.arange(count)[:, None] * step - margin + np.arange(width) * gap
        require((inside := (indices >= 0) & (indices < length)).any(1).all(), "a window that holds only padding")
        yield indices, inside, indices < length + margin


@operation("max_pool1d", "max_pool2d")
def _max_pool(
    graph: Graph,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    axes = _sliding(graph, input, kernel_size, stride, padding, dilation)
    return _pooled(graph, input, [axis[:2] for axis in axes], False)


@operation("avg_pool1d", "avg_pool2d")
def _avg_pool(
    graph: Graph,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None, "divisor_override")
    axes = [
        (indices, inside / (counted if count_include_pad else inside).sum(1, keepdims=True))
        for indices, inside, counted in _sliding(graph, input, kernel_size, stride, padding, 1)
    ]
    return _pooled(graph, input, axes, True)


@operation("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d")
def _adaptive_pool(graph: Graph, input: Value, output_size: Any, return_indices: bool = False) -> Value:
    n_axes, axes = int(graph.call.name[-2]), []
    for length, count in zip(input.shape[-n_axes:], graph.result_shape[-n_axes:], strict=True):
        bounds = np.arange(count + 1)[:, None] * length
        starts, ends = bounds[:-1] // count, -(-bounds[1:] // count)
        indices = starts + np.arange((ends - starts).max())
        axes.append((indices, (indices < ends) / (ends - starts)))
    return _pooled(graph, input, axes, "avg" in graph.call.name)


@operation("max")
def _max(graph: Graph, input: Value, dim: Any = None, keepdim: bool = False) -> list[Value]:
    """Pooling over the whole of one axis."""
    rank = len(input.shape)
    require(isinstance(dim, int) and rank in (2, 3) and dim % rank, "this use of max")
    require(not graph.call.outputs[1].n_uses, "the indices of max")
    rows = input.view(np.atleast_3d(input.data).swapaxes(dim % rank, 2))
    window = np.arange(rows.shape[2])[None]
    return [reshaped(graph, _pooled(graph, rows, [(window, np.ones(window.shape))], False), graph.result_shape)]

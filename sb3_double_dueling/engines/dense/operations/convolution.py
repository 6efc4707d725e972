"""Convolutions over one or two axes, as products of the input's patches and the filters."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense.elementwise import copy, multiply_add
from sb3_double_dueling.engines.dense.graph import Graph, Value, differentiable, new, operation
from sb3_double_dueling.engines.dense.matrices import SHORTEST_RUN, Matrix, mean_run, product
from sb3_double_dueling.engines.dense.operations import frames
from sb3_double_dueling.engines.dense.operations.layout import contiguous, padded, with_innermost
from sb3_double_dueling.engines.dense.tape import allocate

CHANNELS_LAST = (0, 2, 3, 1)


@operation("conv1d", "conv2d")
def _convolve(
    graph: Graph,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    require(groups == 1, "a grouped convolution")
    require(len(input.shape) == len(weight.shape), "a convolution without a batch axis")
    n_axes, bias = len(weight.shape) - 2, bias and contiguous(graph, bias)
    stride, dilation = (np.broadcast_to(each, n_axes).tolist() for each in (stride, dilation))
    if padding == "same":
        spans = [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilation, strict=True)]
        margins = [(span // 2, span - span // 2) for span in spans]
    else:
        margins = [(each, each) for each in np.broadcast_to(0 if padding == "valid" else padding, n_axes).tolist()]
    graph.multiplications += int(np.prod(graph.result_shape)) * weight.data[0].size
    if n_axes == 1:
        input, weight = (each.view(each.data[:, :, None]) for each in (input, weight))
        out = _convolution(graph, input, weight, bias, [1, *stride], [(0, 0), *margins], [1, *dilation])
        return out.view(out.data[:, :, 0])
    if (stride, margins, dilation) == ([frames.CELL] * 2, [(0, 0)] * 2, [1, 1]) and frames.suits(input, weight):
        return frames.convolution(graph, input, weight, bias)
    return _convolution(graph, input, weight, bias, stride, margins, dilation)


@differentiable
def _convolution(
    graph: Graph, input: Value, weight: Value, bias: Value | None, stride: Any, margins: Any, dilation: Any
) -> Iterator[Value]:
    n_filters, channels, *kernel = weight.shape
    # With its channels last, a patch is a few long runs of memory. That is not worth a copy for few channels.
    is_wide = input.learns or channels * kernel[1] >= SHORTEST_RUN
    if any(map(any, margins)):
        input = padded(graph, input, [(0, 0), (0, 0), *margins], CHANNELS_LAST if is_wide else None)
    elif is_wide:
        input = with_innermost(graph, input, 1)
    pixels = ((np.array(input.shape[2:]) - 1 - (np.array(kernel) - 1) * dilation) // stride + 1).tolist()
    n_pixels, out = pixels[0] * pixels[1], new((input.shape[0], n_filters, *pixels), CHANNELS_LAST)

    def patches_of(images: np.ndarray) -> Matrix:
        sample, channel, down, across = images.strides
        steps = sample, down * stride[0], across * stride[1], down * dilation[0], across * dilation[1], channel
        return Matrix.of(as_strided(images, (len(images), *pixels, *kernel, channels), steps), 3)

    arranged = allocate(channels, *kernel, n_filters)
    copy(graph.tape, arranged.transpose(3, 0, 1, 2), weight.data)
    patches, filters = patches_of(input.data), Matrix.of(arranged.transpose(1, 2, 0, 3))
    product(graph.tape, patches, filters, Matrix.of(out.data.transpose(CHANNELS_LAST)), bias.data if bias else 0)
    yield out

    tape, by_pixel = graph.tape, out.gradient.transpose(CHANNELS_LAST).reshape(-1, n_filters)
    gradients, bias_sums, sums = Matrix.of(by_pixel), [], []
    # Each thread sums over its own samples.
    for rows in tape.split(len(by_pixel), len(by_pixel) * arranged.size * weight.learns, n_pixels):
        if bias and bias.learns:
            bias_sums.append(allocate(n_filters))
            multiply_add(tape, bias_sums[-1], 0, by_pixel[rows])
        # With the gradients on the left their zeros are skipped, but the patches are copied, which takes long runs.
        if weight.learns and min(mean_run(patches.columns), n_filters) >= SHORTEST_RUN:
            own = allocate(n_filters, *kernel, channels)
            product(tape, gradients.part(rows).T, patches.part(rows), Matrix.of(own, 1), 0)
            sums.append(own.transpose(0, 3, 1, 2))
        elif weight.learns:
            own = allocate(*arranged.shape)
            product(tape, patches.part(rows).T, gradients.part(rows), Matrix.of(own.transpose(1, 2, 0, 3)), 0)
            sums.append(own.transpose(3, 0, 1, 2))
    graph.add_partial_gradients(bias, bias_sums)
    graph.add_partial_gradients(weight, sums)
    if input.learns:
        gradient = graph.claim_gradient(input, may_overwrite=False)[0]
        product(tape, gradients, filters.T, patches_of(gradient), row_step=n_pixels)

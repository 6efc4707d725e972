"""Products of two computed matrices, softmax, and the attention that is made of them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense.elementwise import multiply_add, offsets
from sb3_double_dueling.engines.dense.graph import Graph, Value, differentiable, new, operation
from sb3_double_dueling.engines.dense.kernels.simd import LANES, filled, first, floats, load, store, total
from sb3_double_dueling.engines.dense.matrices import Matrix, products
from sb3_double_dueling.engines.dense.operations.activations import exp
from sb3_double_dueling.engines.dense.operations.arithmetic import mul
from sb3_double_dueling.engines.dense.operations.layout import contiguous, copied, reshaped
from sb3_double_dueling.engines.dense.operations.linear import linear
from sb3_double_dueling.engines.dense.tape import ELEMENT_WORK, Tape, allocate


def _swapped(value: Value, one: int = -1, other: int = -2) -> Value:
    return value.view(value.data.swapaxes(one, other))


def _stacked_product(tape: Tape, left: np.ndarray, right: np.ndarray, out: np.ndarray, start: Any) -> None:
    arrays = (left, right, out) if out.strides[-1] <= out.strides[-2] else (right.mT, left.mT, out.mT)
    shifts = np.stack([offsets(array.shape[:-2], array.strides[:-2]) for array in arrays], 1).tolist()
    matrices = [Matrix.of(array[(0,) * (array.ndim - 2)]) for array in arrays]
    start = None if start is None else allocate(arrays[2].shape[-1])
    for part in tape.split(len(shifts), out.size * max(left.shape[-1], LANES)):
        products(tape, matrices[0], matrices[1], matrices[2], start, shifts[part])


@differentiable
def _stacked_matmul(graph: Graph, input: Value, other: Value) -> Iterator[Value]:
    stack = np.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    input, other = (
        v if v.shape[:-2] == stack else copied(graph, v, shape=stack + v.shape[-2:]) for v in (input, other)
    )
    out = new((*input.shape[:-1], other.shape[-1]))
    _stacked_product(graph.tape, input.data, other.data, out.data, 0)
    graph.multiplications += out.data.size * input.shape[-1]
    yield out
    if input.learns:
        _stacked_product(graph.tape, out.gradient, other.data.mT, *graph.claim_for_product(input))
    if other.learns:
        _stacked_product(graph.tape, input.data.mT, out.gradient, *graph.claim_for_product(other))


@operation("matmul", "mm", "bmm")
def _matmul(graph: Graph, input: Value, other: Value) -> Value:
    require(min(len(input.shape), len(other.shape)) > 1, "matmul with a vector")
    return linear(graph, input, _swapped(other)) if len(other.shape) == 2 else _stacked_matmul(graph, input, other)


@kernel
def _softmax_rows(inputs: int, outputs: int, n_rows: int, width: int) -> None:
    for row in range(0, 4 * n_rows * width, 4 * width):
        highest, sums = floats(inputs + row)[0], filled(0)
        for index in range(1, width):
            highest = max(highest, floats(inputs + row)[index])
        for index in range(0, width, LANES):
            powers = first(exp(load(inputs + row + 4 * index, width - index) - highest), width - index)
            store(outputs + row + 4 * index, powers, width - index)
            sums += powers
        scale = 1 / total(sums)
        for index in range(0, width, LANES):
            store(outputs + row + 4 * index, load(outputs + row + 4 * index, width - index) * scale, width - index)


@differentiable
def _last_softmax(graph: Graph, input: Value) -> Iterator[Value]:
    input, out, width = contiguous(graph, input), new(input.shape), input.shape[-1]
    inputs, outputs = input.data.reshape(-1, width), out.data.reshape(-1, width)
    for rows in graph.tape.split(len(inputs), 4 * inputs.size * ELEMENT_WORK):
        graph.tape.call(_softmax_rows, inputs[rows], outputs[rows], rows.stop - rows.start, width)
    out.is_disposable = False
    yield out
    gradient, means = out.gradient, allocate(*out.shape[:-1], 1)
    multiply_add(graph.tape, means, 0, gradient, out.data)
    multiply_add(graph.tape, gradient, gradient, means, scale=-1)
    graph.add_gradient(input, gradient, out.data)


@operation("softmax")
def _softmax(graph: Graph, input: Value, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Value:
    require(dim is not None and dim % len(input.shape) > 0, "softmax across the batch")
    return _swapped(_last_softmax(graph, _swapped(input, dim, -1)), dim, -1)


@operation("scaled_dot_product_attention")
def _attend(graph: Graph, query: Value, key: Value, value: Value, *, dropout_p: float = 0, scale: Any = None) -> Value:
    require(dropout_p == 0, "dropout")
    scores = _matmul(graph, query, _swapped(key))
    weights = _last_softmax(graph, mul(graph, scores, query.shape[-1] ** -0.5 if scale is None else scale))
    return _matmul(graph, weights, value)


@operation("multi_head_attention_forward")
def _multi_head(graph: Graph, query: Value, key: Value, value: Value, *layer: Any, **options: Any) -> list[Any]:
    """``nn.MultiheadAttention`` without masks. Its arguments have the shape (position, batch, feature)."""
    width, n_heads, weight, bias, bias_k, bias_v, add_zero, dropout, out_weight, out_bias = layer
    extras = [options.get(name) for name in ("key_padding_mask", "attn_mask", "static_k", "static_v", "is_causal")]
    is_usual = weight and len(query.shape) == 3 and not any([bias_k, bias_v, add_zero, *extras])
    require(is_usual and not any(node.n_uses for node in graph.call.outputs[1:]), "these options of MultiheadAttention")
    heads = []
    for index, tokens in enumerate((query, key, value)):
        own = [each and each.view(each.data[index * width : (index + 1) * width]) for each in (weight, bias)]
        projected = linear(graph, _swapped(tokens, 0, 1), *own)
        heads.append(_swapped(reshaped(graph, projected, (*projected.shape[:2], n_heads, -1)), 1, 2))
    mixed = _swapped(_attend(graph, *heads, dropout_p=dropout * options["training"]), 1, 2)
    joined = reshaped(graph, mixed, (*mixed.shape[:2], math.prod(mixed.shape[2:])))
    return [_swapped(linear(graph, joined, out_weight, out_bias), 0, 1)]

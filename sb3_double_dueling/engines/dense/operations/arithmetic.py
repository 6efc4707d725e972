"""Sums, products and means, which broadcast as in torch."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense.elementwise import multiply_add
from sb3_double_dueling.engines.dense.graph import Graph, Storage, Value, differentiable, new, operation, order_of
from sb3_double_dueling.engines.dense.operations import activations
from sb3_double_dueling.engines.dense.operations.layout import same
from sb3_double_dueling.engines.dense.operations.pixels import Pixels

Operand = Value | float


@differentiable
def fused(graph: Graph, base: Operand, left: Operand, right: Operand = 1, scale: float = 1.0) -> Iterator[Value]:
    """``base + scale * left * right``. It overwrites an operand that no derivative needs."""
    arrays: Any = [each.data if isinstance(each, Value) else each for each in (base, left, right)]
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    whole = [each for each in (base, left, right) if isinstance(each, Value) and each.shape == shape]
    is_product = isinstance(left, Value) and isinstance(right, Value)
    spare = [each for each in whole if each.is_disposable and (each is base or not is_product)]
    out = spare[0].view(spare[0].data) if spare else new(shape, order_of(whole[0].data) if whole else None)
    multiply_add(graph.tape, out.data, arrays[0], arrays[1], arrays[2], scale)
    yield out
    terms = [(base, 1, 1.0), (left, arrays[2], scale), (right, arrays[1], scale)]
    for value, factor, weight in sorted(terms, key=lambda term: term[0] in spare[:1]):
        if value not in spare[:1]:
            graph.add_gradient(value, out.gradient, factor, weight)
        elif factor * weight != 1:  # it shares the result's gradient
            multiply_add(graph.tape, out.gradient, 0, out.gradient, factor, weight)


@operation("add", "radd")
def add(graph: Graph, input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return fused(graph, input, other, 1, alpha)


@operation("sub", "subtract")
def _sub(graph: Graph, input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return fused(graph, input, other, 1, -alpha)


@operation("rsub")
def _rsub(graph: Graph, input: Value, other: Operand) -> Value:
    return _sub(graph, other, input)


@operation("mul", "multiply", "rmul")
def mul(graph: Graph, input: Operand, other: Operand) -> Value:
    if isinstance(input, Pixels) and not isinstance(other, Value):
        return Pixels(graph, input.bytes, input.scale * other)
    return fused(graph, 0, input, other)


@operation("addcmul")
def _addcmul(graph: Graph, input: Value, tensor1: Value, tensor2: Value, *, value: float = 1) -> Value:
    return fused(graph, input, tensor1, tensor2, value)


@operation("outer")
def _outer(graph: Graph, input: Value, vec2: Value) -> Value:
    return mul(graph, input.view(input.data[:, None]), vec2)


@operation("neg", "negative")
def _neg(graph: Graph, input: Value) -> Value:
    return mul(graph, input, -1)


@operation("div", "divide", "true_divide", "truediv")
def _div(graph: Graph, input: Operand, other: Operand) -> Value:
    require(other != 0, "a division by zero")
    return mul(graph, input, activations.reciprocal(graph, other) if isinstance(other, Value) else 1 / other)


@operation("rdiv")
def _rdiv(graph: Graph, input: Value, other: Operand) -> Value:
    return _div(graph, other, input)


@operation("pow", "square")
def _pow(graph: Graph, input: Value, exponent: Operand = 2) -> Value:
    require(exponent in (2, 0.5), "a power other than the square or its root")
    return mul(graph, input, input) if exponent == 2 else activations.square_root(graph, input)


@operation("prelu")
def _prelu(graph: Graph, input: Value, weight: Value) -> Value:
    input, slopes = input.view(input.data), weight.view(weight.data.reshape(-1, *[1] * (len(input.shape) - 2)))
    input.is_disposable = False  # it is read twice
    return fused(graph, activations.rectify(graph, input), slopes, activations.negative_part(graph, input))


@differentiable
def _total(graph: Graph, input: Value, dim: Any, keepdim: bool, averages: bool) -> Iterator[Value]:
    every = range(len(input.shape))
    axes = tuple(every[axis] for axis in ([dim] if isinstance(dim, int) else dim or every))
    scale = 1 / math.prod(input.shape[axis] for axis in axes) if averages else 1
    out = new(tuple(1 if axis in axes else input.shape[axis] for axis in every), order_of(input.data))
    multiply_add(graph.tape, out.data, 0, input.data, scale=scale)
    yield out if keepdim else out.view(out.data.squeeze(axes))
    graph.add_gradient(input, out.gradient, scale=scale)


@operation("sum", "mean")
def _sum(
    graph: Graph, input: Value, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False
) -> Value:
    return _total(graph, input, dim if axis is None else axis, keepdim or keepdims, graph.call.name == "mean")


@operation("float", "long", "int", "to", "type", "type_as", "as_tensor")
def _cast(graph: Graph, input: Value, *arguments: Any, **keywords: Any) -> Value:
    if graph.call.outputs[0].tensor.is_floating_point() or not graph.call.inputs[0].tensor.is_floating_point():
        return same(graph, input)
    # A computed number may round to the other side of a whole one than in torch.
    require(graph.call.inputs[0] in graph.unrounded, "a computed number as an index")
    return activations.truncate(graph, input)


@operation("scale_gradient")
@differentiable
def _scale_gradient(graph: Graph, input: Value, scale: float) -> Iterator[Value]:
    out = Value(input.data, Storage(input.storage.memory), is_disposable=False)
    yield out
    graph.add_gradient(input, out.gradient, scale=scale)

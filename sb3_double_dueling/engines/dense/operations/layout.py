"""Operations that move numbers without changing them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch as th

from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense.elementwise import copy
from sb3_double_dueling.engines.dense.graph import Graph, Value, differentiable, new, operation, order_of
from sb3_double_dueling.engines.dense.operations.pixels import Pixels


@differentiable
def copied(graph: Graph, input: Value, order: Any = None, shape: tuple[int, ...] | None = None) -> Iterator[Value]:
    out = new(shape or input.shape, order)
    copy(graph.tape, out.data, input.data)
    yield out
    graph.add_gradient(input, out.gradient)


def contiguous(graph: Graph, input: Value) -> Value:
    return input if input.data.flags.c_contiguous else copied(graph, input)


def with_innermost(graph: Graph, input: Value, axis: int) -> Value:
    """In a layout whose neighbours in memory run along this axis."""
    if input.data.strides[axis] == 4 or input.shape[axis] == 1:
        return input
    axes = list(range(len(input.shape)))
    return copied(graph, input, sorted(axes, key=lambda each: each == axes[axis]))


def reshaped(graph: Graph, input: Value, shape: tuple[int, ...]) -> Value:
    with suppress(RuntimeError):
        return input.view(th.from_numpy(input.data).view(shape).numpy())
    input = copied(graph, input)
    return input.view(input.data.reshape(shape))


@operation("view", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "view_as", "reshape_as")
def _reshape(graph: Graph, input: Value, *sizes: Any, **keywords: Any) -> Value:
    require(graph.call.outputs[0].tensor.dtype == graph.call.inputs[0].tensor.dtype, "a view as another dtype")
    return reshaped(graph, input, graph.result_shape)


@operation("permute", "transpose", "t", "T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims")
@operation("getitem", "narrow", "select", "split", "chunk", "unbind")
def _view(graph: Graph, input: Value, *arguments: Any, **keywords: Any) -> list[Value]:
    """Torch itself makes the same views of the pass's memory."""
    require(len(graph.call.inputs) == 1, "indexing with a tensor")
    results = graph.call.function(th.from_numpy(input.data), *arguments, **keywords)
    views = [each.numpy() for each in (results if isinstance(results, tuple) else [results])]
    require(all(np.may_share_memory(view, input.data) for view in views), "indexing with a list")
    return [input.view(view) for view in views]


@operation("contiguous", "clone", "detach", "data", "cpu")
def same(graph: Graph, input: Value, memory_format: Any = None) -> Value:
    return Pixels(graph, input.bytes, input.scale) if isinstance(input, Pixels) else input.view(input.data)


@operation("dropout", "dropout1d", "dropout2d")
def _dropout(graph: Graph, input: Value, p: float = 0.5, training: bool = True) -> Value:
    require(not training or p == 0, "dropout")
    return same(graph, input)


@operation("expand", "expand_as", "broadcast_to")
def _expand(graph: Graph, input: Value, *sizes: Any) -> Value:
    return copied(graph, input, shape=graph.result_shape)


@operation("cat", "concat", "concatenate")
@differentiable
def _cat(graph: Graph, tensors: list[Value], dim: int = 0, axis: int | None = None) -> Iterator[Value]:
    dim = dim if axis is None else axis
    out, ends = new(graph.result_shape, order_of(tensors[0].data)), np.cumsum([part.shape[dim] for part in tensors])
    for place, part in zip(np.split(out.data, ends[:-1], dim), tensors, strict=True):
        copy(graph.tape, place, part.data)
    yield out
    for place, part in zip(np.split(out.gradient, ends[:-1], dim), tensors, strict=True):
        graph.add_gradient(part, place)


@operation("hstack")
def _hstack(graph: Graph, tensors: list[Value]) -> Value:
    require(len(graph.result_shape) > 1, "hstack of vectors")
    return _cat(graph, tensors, 1)


@operation("stack")
def _stack(graph: Graph, tensors: list[Value], dim: int = 0) -> Value:
    return _cat(graph, [part.view(np.expand_dims(part.data, dim)) for part in tensors], dim)


@differentiable
def padded(graph: Graph, input: Value, margins: list[tuple[int, int]], order: Any, fill: float = 0) -> Iterator[Value]:
    """:param margins: before and after each axis"""
    sizes = list(zip(input.shape, margins, strict=True))
    out = new(tuple(size + sum(margin) for size, margin in sizes), order)
    inside = tuple(slice(before, before + size) for size, (before, _) in sizes)
    if fill:
        out.data.fill(fill)
    out.is_disposable = False  # the margins are written only once
    copy(graph.tape, out.data[inside], input.data)
    yield out
    graph.add_gradient(input, out.gradient[inside])


@operation("pad")
def _pad(graph: Graph, input: Value, pad: list[int], mode: str = "constant", value: float | None = None) -> Value:
    require(mode == "constant" and min(pad) >= 0, f"{mode} padding by {tuple(pad)}")
    margins = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * len(input.shape)][len(input.shape) - 1 :: -1]
    return padded(graph, input, margins, order_of(input.data), value or 0)

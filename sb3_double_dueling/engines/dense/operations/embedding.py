"""Rows that are looked up by an index: embeddings, and one-hot vectors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense.elementwise import copy
from sb3_double_dueling.engines.dense.graph import Graph, Value, differentiable, new, operation
from sb3_double_dueling.engines.dense.kernels.simd import LANES, floats, integers, load, store
from sb3_double_dueling.engines.dense.operations.layout import contiguous

#: Up to here a float32 holds every whole number.
LARGEST_INDEX = 2**24


@kernel
def _look_up(indices: int, count: int, n_rows: int, bad_index: int, table: int, width: int, out: int) -> None:
    """Without a table, it only sets the ones of one-hot rows."""
    for item in range(count):
        index, row = floats(indices)[item], out + 4 * item * width
        if not 0 <= index < n_rows:
            integers(bad_index)[0] = 1
        elif not table:
            floats(row)[int(index)] = 1
        else:
            for lane in range(0, width, LANES):
                store(row + 4 * lane, load(table + 4 * (int(index) * width + lane), width - lane), width - lane)


@kernel
def _add_to_rows(indices: int, count: int, skipped: int, table: int, width: int, terms: int) -> None:
    for item in range(count):
        index = int(floats(indices)[item])
        for lane in range(0, width * (index != skipped), LANES):
            place, rest = table + 4 * (index * width + lane), width - lane
            store(place, load(place, rest) + load(terms + 4 * (item * width + lane), rest), rest)


def _record(graph: Graph, indices: np.ndarray, n_rows: int, table: np.ndarray | None, out: Value) -> None:
    require(n_rows <= LARGEST_INDEX, f"more than {LARGEST_INDEX} rows to look up")
    graph.bad_index = np.zeros(1, np.int64) if graph.bad_index is None else graph.bad_index
    graph.tape.call(_look_up, indices, indices.size, n_rows, graph.bad_index, table, out.shape[-1], out.data)


@operation("one_hot")
def _one_hot(graph: Graph, input: Value, num_classes: int = -1) -> Value:
    require(num_classes > 0, "one_hot without num_classes")
    indices, out = contiguous(graph, input).data, new(graph.result_shape)
    copy(graph.tape, out.data, 0)
    _record(graph, indices, num_classes, None, out)
    return out


@operation("embedding")
@differentiable
def _embedding(graph: Graph, input: Value, weight: Value, padding_idx: Any = None, **options: Any) -> Iterator[Value]:
    is_usual = not any(map(options.get, ("max_norm", "scale_grad_by_freq", "sparse")))
    require(is_usual and not graph.call.inputs[0].tensor.is_floating_point(), "these options of embedding")
    indices, weight, out = contiguous(graph, input).data, contiguous(graph, weight), new(graph.result_shape)
    _record(graph, indices, len(weight.data), weight.data, out)
    yield out
    table = graph.claim_gradient(weight, may_overwrite=False)[0]
    skipped = -1 if padding_idx is None else padding_idx % len(table)
    graph.tape.call(_add_to_rows, indices, indices.size, skipped, table, out.shape[-1], out.gradient)

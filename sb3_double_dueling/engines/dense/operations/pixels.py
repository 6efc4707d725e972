"""Observations of bytes, which stay bytes for as long as they are only scaled."""

from functools import cached_property

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense.graph import Graph, Storage, Value
from sb3_double_dueling.engines.dense.kernels.simd import LANES, as_float, floats, octets
from sb3_double_dueling.engines.dense.tape import ELEMENT_WORK, allocate


@kernel
def _to_floats(source: int, out: int, size: int, scale: int) -> None:
    for index in range(size):
        floats(out)[index] = as_float(scale) * np.float32(octets(source)[index])


class Pixels(Value):
    def __init__(self, graph: Graph, octets: np.ndarray, scale: float = 1.0) -> None:
        self._graph, self.bytes, self.scale = graph, octets, scale
        self.shape, self.is_disposable = octets.shape, True

    @cached_property
    def storage(self) -> Storage:  # type: ignore[override]
        tape, source, memory = self._graph.tape, self.bytes.reshape(-1), allocate(self.bytes.size)
        for part in tape.split(memory.size, memory.size * ELEMENT_WORK, LANES):
            tape.call(_to_floats, source[part], memory[part], part.stop - part.start, self.scale)
        return Storage(memory)

    @cached_property
    def data(self) -> np.ndarray:  # type: ignore[override]
        return self.storage.memory.reshape(self.shape)

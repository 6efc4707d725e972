"""Recording sums, products and copies of strided arrays, which broadcast as in NumPy."""

import math
from typing import Any

import numpy as np

from sb3_double_dueling.engines.dense.kernels import strided
from sb3_double_dueling.engines.dense.kernels.simd import LANES
from sb3_double_dueling.engines.dense.tape import ELEMENT_WORK, Tape, address

#: A length, and each array's stride along it.
Axis = tuple[int, tuple[int, ...]]


def offsets(lengths: Any, strides: Any) -> np.ndarray:
    """Of every element, in bytes from the first, with the last axis running fastest."""
    result = np.zeros(1, np.int64)
    for length, stride in zip(lengths, strides, strict=True):
        result = (result[:, None] + stride * np.arange(length)).ravel()
    return result


def _axes(arrays: list[np.ndarray]) -> list[Axis]:
    """In the order of the largest array's memory, with neighbours joined where they are one run in all the arrays."""
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    strides = [
        [0] * (len(shape) - a.ndim) + [stride * (length > 1) for length, stride in zip(a.shape, a.strides, strict=True)]
        for a in arrays
    ]
    leader = min(range(len(arrays)), key=lambda index: strides[index].count(0))
    joined: list[Axis] = []
    for length, steps in sorted(zip(shape, zip(*strides, strict=True), strict=True), key=lambda a: -a[1][leader]):
        if joined and joined[-1][1] == tuple(length * step for step in steps):
            joined[-1] = joined[-1][0] * length, steps
        elif length > 1:
            joined.append((length, steps))
    return joined


def _planes(firsts: list[int], axes: list[Axis]) -> np.ndarray:
    """A row of the arrays' addresses for each index along these axes."""
    planes = np.array([firsts])
    for length, steps in axes:
        planes = (planes[:, None] + np.arange(length)[:, None] * steps).reshape(-1, len(firsts))
    return planes


def multiply_add(tape: Tape, out: np.ndarray, base: Any, left: Any, right: Any = 1, scale: float = 1.0) -> None:
    """``out = base + scale * left * right``. Where ``out`` is the smaller, it gets the sum along the other axes."""
    arrays = [a if isinstance(a, np.ndarray) else np.array(a, np.float32) for a in (out, base, left, right)]
    axes = _axes(arrays)
    if base is not out and any(steps[0] == 0 for _, steps in axes):
        out = out[tuple(slice(None if stride else 1) for stride in out.strides)] if out.ndim else out
        multiply_add(tape, out, 0, base)
        multiply_add(tape, out, out, left, right, scale)
        return
    tape.keep(arrays)
    axes = [(1, (0,) * 4)] * (2 - len(axes)) + axes
    is_copy = all(isinstance(each, int) for each in (base, right)) and (base, right, scale) == (0, 1, 1)
    # Threads share out an axis along which they write to different places.
    shared = next((index for index, (_, steps) in enumerate(axes) if steps[0]), 0)
    length, steps = axes[shared]
    work = math.prod(length for length, _ in axes) * ELEMENT_WORK * bool(steps[0])
    for part in tape.split(length, work, LANES if 4 in steps else 1):
        firsts = [address(array) + part.start * step for array, step in zip(arrays, steps, strict=True)]
        outer = [*axes[:shared], (part.stop - part.start, steps), *axes[shared + 1 :]]
        width, across = outer.pop()
        crossing = [index for index, (_, each) in enumerate(outer) if each[2] == 4]
        if is_copy and across[0] == 4 < across[2] and crossing:
            height, down = outer.pop(crossing[0])
            planes = np.ascontiguousarray(_planes(firsts, outer)[:, ::2])
            tape.call(
                strided.transpose_planes, planes, len(planes), across[2] * np.arange(width), width, height, down[0]
            )
        else:
            height, down = outer.pop()
            planes = _planes(firsts, outer)
            tape.call(strided.multiply_add, planes, len(planes), height, width, np.array(down + across), float(scale))


def copy(tape: Tape, out: np.ndarray, source: Any) -> None:
    multiply_add(tape, out, 0, source)

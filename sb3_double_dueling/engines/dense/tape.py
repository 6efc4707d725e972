"""Kernel calls recorded once and replayed by one compiled loop, so that a pass costs one call from Python."""

import inspect
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense import kernels, product
from sb3_double_dueling.engines.dense.simd import LANES, doubles, integers

_MAX_ARGUMENTS = 8
#: What a tape can call. A kernel's place here is its code.
_KERNELS = [
    each
    for name, each in (vars(product) | vars(kernels)).items()
    if hasattr(each, "py_func") and not name.startswith("_")
]
_CALL_LENGTH = _MAX_ARGUMENTS + 1


def _make_replay() -> Any:
    """A loop over a table of calls, with a branch for each kernel. An argument is an int64 or a float64."""
    lines = [
        "def replay(table, n_calls):",
        f"  for call in range(table, table + 8 * {_CALL_LENGTH} * n_calls, 8 * {_CALL_LENGTH}):",
    ]
    for code, function in enumerate(_KERNELS):
        kinds = [parameter.annotation for parameter in inspect.signature(function.py_func).parameters.values()]
        arguments = (f"{'doubles' if kind is float else 'integers'}(call)[{1 + i}]" for i, kind in enumerate(kinds))
        lines.append(f"    {'el' * bool(code)}if integers(call)[0] == {code}: kernel_{code}({', '.join(arguments)})")
    names = {f"kernel_{code}": function for code, function in enumerate(_KERNELS)}
    exec("\n".join(lines), names := names | {"integers": integers, "doubles": doubles, "__name__": __name__})
    return kernel(names["replay"])


replay = _make_replay()


def allocate(*shape: int) -> np.ndarray:
    """Float32 zeros on a cache line, followed by the spare vector that ``product`` needs."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES + 16, np.float32)
    first = -memory.ctypes.data % 64 // 4
    return memory[first : first + size].reshape(shape)


@dataclass(frozen=True)
class Matrix:
    """Element i, j is ``data.flat[rows[i] + columns[j]]``."""

    data: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    #: Whether neighbours in memory run down the columns.
    transposed: bool = False

    @classmethod
    def of(cls, array: np.ndarray) -> "Matrix":
        n_rows, n_columns = array.shape
        return cls(array, np.arange(n_rows) * n_columns, np.arange(n_columns))

    @classmethod
    def stacked(cls, arrays: list[np.ndarray]) -> "Matrix":
        """To read only: the rows of several arrays, which the caller keeps alive."""
        first = arrays[0]
        rows = [cls.of(array).rows + (array.ctypes.data - first.ctypes.data) // 4 for array in arrays]
        return cls(first, np.concatenate(rows), np.arange(first.shape[1]))

    @property
    def T(self) -> "Matrix":
        return Matrix(self.data, self.columns, self.rows, not self.transposed)


def _cuts(length: int, longest: int, *contiguous: np.ndarray | None) -> np.ndarray:
    """The number of blocks, then their bounds, so that the given offsets are consecutive within each."""
    jumps = {0, length}
    for offsets in contiguous:
        if offsets is not None:
            jumps.update((np.flatnonzero(np.diff(offsets) != 1) + 1).tolist())
    runs = sorted(jumps)
    starts = [start for begin, end in pairwise(runs) for start in range(begin, end, longest)]
    return np.array([len(starts), *starts, length], np.int64)


class Tape:
    """A list of kernel calls. It keeps alive every array whose address it holds."""

    def __init__(self, scratch: np.ndarray | None = None) -> None:
        self._scratch = scratch
        self._calls: list[list[int]] = []
        self._arrays: list[np.ndarray] = []

    def call(self, function: Any, *arguments: np.ndarray | Matrix | float | None) -> None:
        encoded = [self._encode(argument) for argument in arguments]
        padding = [0] * (_MAX_ARGUMENTS - len(encoded))
        self._calls.append([_KERNELS.index(function), *encoded, *padding])

    def product(self, left: Matrix, right: Matrix, out: Matrix, start: np.ndarray | None = None) -> None:
        """Record ``out = start + left @ right`` for a plain ``out``, or ``out += left @ right``."""
        left_rows, left_columns = (left.rows, None) if left.transposed else (None, left.columns)
        right_rows, right_columns = (right.rows, None) if right.transposed else (None, right.columns)
        self.call(
            product.product,
            left,
            right,
            out,
            start,
            _cuts(len(left.rows), LANES if left.transposed else product.MAX_ROWS, left_rows),
            _cuts(len(left.columns), LANES, left_columns, right_rows),
            _cuts(len(out.columns), LANES, right_columns, out.columns),
            self._scratch,
        )

    def copy(self, source: Matrix, destination: Matrix) -> None:
        self.call(product.copy, source, destination, len(source.rows), len(source.columns))

    def extend(self, other: "Tape") -> None:
        self._calls += other._calls
        self._arrays += other._arrays

    def table(self) -> np.ndarray:
        return np.array(self._calls, np.int64).reshape(-1, _CALL_LENGTH)

    def _encode(self, argument: np.ndarray | Matrix | float | None) -> int:
        if isinstance(argument, Matrix):
            offsets = (4 * axis.astype(np.int64) for axis in (argument.rows, argument.columns))
            addresses = map(self._encode, (argument.data, *offsets))
            argument = np.array(
                [*addresses, argument.transposed, argument.data.ctypes.data + argument.data.nbytes], np.int64
            )
        if isinstance(argument, np.ndarray):
            assert argument.flags.c_contiguous
            self._arrays.append(argument)
            return argument.ctypes.data
        return int(np.float64(argument).view(np.int64) if isinstance(argument, float) else argument or 0)

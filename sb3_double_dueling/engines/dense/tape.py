"""Kernel calls recorded once and replayed by one compiled loop, so that a pass costs one call from Python."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense import kernels, product
from sb3_double_dueling.engines.dense.simd import LANES, doubles, integers

_MAX_ARGUMENTS = 8
#: A kernel's place here is its code in ``replay``.
_KERNELS = (
    product.product,
    product.dot_products,
    product.copy,
    kernels.repeat,
    kernels.add,
    kernels.clear,
    kernels.sum_rows,
    kernels.relu,
    kernels.relu_backward,
    kernels.activate,
    kernels.multiply,
    kernels.layer_norm,
    kernels.layer_norm_backward,
    kernels.dueling,
    kernels.dueling_backward,
    kernels.gather_quads,
    kernels.find_background,
    kernels.subtract_background,
    kernels.add_squares,
    kernels.adam,
    kernels.count_step,
)
_CALL_LENGTH = _MAX_ARGUMENTS + 2


@kernel
def replay(table: int, n_calls: int) -> None:
    for index in range(n_calls):
        address = table + 8 * _CALL_LENGTH * index
        call, real = integers(address), doubles(address)[_MAX_ARGUMENTS + 1]
        code, given = (
            call[_MAX_ARGUMENTS],
            (call[0], call[1], call[2], call[3], call[4], call[5], call[6], call[7]),
        )
        if code == 0:
            product.product(*given)
        elif code == 1:
            product.dot_products(*given[:7])
        elif code == 2:
            product.copy(*given[:4])
        elif code == 3:
            kernels.repeat(*given[:4])
        elif code == 4:
            kernels.add(*given[:3], real)
        elif code == 5:
            kernels.clear(*given[:2])
        elif code == 6:
            kernels.sum_rows(*given[:4])
        elif code == 7:
            kernels.relu(*given[:2])
        elif code == 8:
            kernels.relu_backward(*given[:3])
        elif code == 9:
            kernels.activate(*given[:4], real)
        elif code == 10:
            kernels.multiply(*given[:3])
        elif code == 11:
            kernels.layer_norm(*given[:7], real)
        elif code == 12:
            kernels.layer_norm_backward(*given[:7])
        elif code == 13:
            kernels.dueling(*given[:4])
        elif code == 14:
            kernels.dueling_backward(*given[:4])
        elif code == 15:
            kernels.gather_quads(*given[:6])
        elif code == 16:
            kernels.find_background(*given[:4])
        elif code == 17:
            kernels.subtract_background(*given[:5], real)
        elif code == 18:
            kernels.add_squares(*given[:3])
        elif code == 19:
            kernels.adam(*given)
        elif code == 20:
            kernels.count_step(*given[:1])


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

    def call(self, function: Any, *arguments: np.ndarray | Matrix | int | None, real: float = 0.0) -> None:
        """Record a call. ``real`` is the last argument of a kernel that takes a float."""
        encoded = [self._encode(argument) for argument in arguments]
        padding = [0] * (_MAX_ARGUMENTS - len(encoded))
        self._calls.append([*encoded, *padding, _KERNELS.index(function), int(np.float64(real).view(np.int64))])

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

    def _encode(self, argument: np.ndarray | Matrix | int | None) -> int:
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
        return int(argument or 0)

"""Kernel calls recorded once and replayed by one compiled loop, so that a pass costs one call from Python."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from sb3_double_dueling.common.jit import address_of

MAX_ARGUMENTS = 16
#: The least that is worth handing to another thread, in multiplications.
WORK_PER_THREAD = 100_000
#: What reading and writing one number costs, in the same unit.
ELEMENT_WORK = 16


def allocate(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Zeros that begin on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % 64)


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class Tape:
    """Phases that run one after another, each with a list of calls for every thread that takes part in it.

    It keeps alive every array whose address it holds.
    """

    def __init__(self, threads: int = 1) -> None:
        self.threads, self.work = threads, 0
        self.phases: list[list[list[tuple[Any, list[int]]]]] = []
        self._kept: list[Any] = []
        self._scratch: dict[Any, np.ndarray] = {}
        self._thread: int | None = None

    def next(self) -> "Tape":
        """A new tape that never runs at the same time as this one, and so shares its scratch memory."""
        following = Tape(self.threads)
        following._scratch = self._scratch
        return following

    def n_parts(self, most: int, work: int) -> int:
        return max(min(self.threads, most, work // WORK_PER_THREAD), 1) if self._thread is None else 1

    def split(self, length: int, work: int, step: int = 1) -> Iterator[slice]:
        """Share out ``range(length)``, at multiples of ``step``. The calls made for each part go to its thread."""
        n_steps, self.work = -(-length // step), self.work + work * (self._thread is None)
        if (parts := self.n_parts(n_steps, work)) == 1:
            yield slice(0, length)
            return
        self.phases.append([[] for _ in range(parts)])
        for part in range(parts):
            self._thread = part
            yield slice(n_steps * part // parts * step, min(n_steps * (part + 1) // parts * step, length))
        self._thread = None

    def scratch(self, name: str, size: int) -> np.ndarray:
        """Floats that only the thread of the next call uses."""
        if (key := (name, size, self._thread or 0)) not in self._scratch:
            self._scratch[key] = allocate(size)
        return self._scratch[key]

    def call(self, kernel: Any, *arguments: Any) -> None:
        """An array goes as its address, None as null, and a float as its bits."""
        if self._thread is None and (not self.phases or len(self.phases[-1]) > 1):
            self.phases.append([[]])
        self.keep(arguments)
        self.phases[-1][self._thread or 0].append((kernel, [*map(_encode, arguments)]))

    def keep(self, *arrays: Any) -> None:
        self._kept.append(arrays)

    @classmethod
    def side_by_side(cls, tapes: list["Tape"]) -> "Tape":
        """Each on threads of its own."""
        joined = cls(sum(tape.threads for tape in tapes))
        no_calls: list = []
        joined.phases = [sum(each, no_calls) for each in zip_longest(*(t.phases for t in tapes), fillvalue=no_calls)]
        joined.keep(tapes)
        return joined

    def tables(self) -> list[list[np.ndarray]]:
        """A row for each call: the kernel's address, and its arguments. This compiles or loads the kernels."""
        return [
            [
                np.array([[address_of(kernel), *given, *[0] * (MAX_ARGUMENTS - len(given))] for kernel, given in calls])
                for calls in phase
            ]
            for phase in self.phases
        ]


def _encode(argument: Any) -> int:
    if isinstance(argument, np.ndarray):
        return address(argument)
    return int(np.float32(argument).view(np.int32)) if isinstance(argument, float) else int(argument or 0)

"""What every kind of action space provides, and the epsilon-greedy choice that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_double_dueling.common.arrays import Array


class Actions(ABC):
    """An *index* is an action counted from 0, as the replay stores it.

    The network's *outputs* have the shape ``(batch, n_outputs, ...)``, where the last axes are the head's. A *mask* has
    the shape ``(batch, n_outputs)``, and is true where an output may be chosen. ``greedy``, ``take`` and ``spread``
    work on NumPy arrays and on tensors.

    :param sizes: how many values each part of an action has, in the space's shape
    """

    def __init__(self, space: Any, sizes: Any, n_outputs: int) -> None:
        self.space, self.n_outputs = space, n_outputs
        self._start = np.asarray(getattr(space, "start", 0), np.int64)
        self.has_offset = bool(self._start.any())
        self._ranges = [range(size) for size in np.ravel(sizes)]

    @abstractmethod
    def greedy(self, q_values: Array, mask: Array | None = None) -> Array:
        """The index of the best action in each row."""

    @abstractmethod
    def random(self, count: int, stream: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        """Uniformly drawn indices."""

    @abstractmethod
    def take(self, outputs: Array, indices: Array) -> Array:
        """The outputs for each row's own action, of shape ``(batch, ...)``."""

    @abstractmethod
    def spread(self, gradient: Array, indices: Array) -> Array:
        """From a derivative in what ``take`` gave to the derivative in all of the outputs."""

    def epsilon_greedy(
        self,
        greedy: Callable[[], np.ndarray],
        epsilon: float,
        count: int,
        stream: np.random.Generator,
        mask: np.ndarray | None = None,
    ) -> np.ndarray:
        """Each of ``count`` rows tosses its own coin. ``greedy`` is called only if one of them needs it."""
        if count == 1:  # the common case, in a third of the time
            return self.random(1, stream, mask) if stream.random() < epsilon else greedy()
        explores = stream.random(count) < epsilon
        n_exploring = int(np.count_nonzero(explores))
        if n_exploring == count:
            return self.random(count, stream, mask)
        indices = greedy()
        if n_exploring:
            indices[explores] = self.random(n_exploring, stream, None if mask is None else mask[explores])
        return indices

    def to_env(self, indices: Array) -> Array:
        if not isinstance(indices, np.ndarray):
            return indices + indices.new_tensor(self._start)
        return (indices + self._start if self.has_offset else indices).astype(self.space.dtype, copy=False)

    def from_env(self, actions: Any) -> np.ndarray:
        return np.asarray(actions, np.int64) - self._start if self.has_offset else np.asarray(actions)

    def check(self, indices: np.ndarray) -> None:
        """:param indices: of shape ``(batch, parts)``"""
        for row in indices.tolist():
            for index, allowed in zip(row, self._ranges, strict=True):
                if index not in allowed:
                    raise ValueError(f"The action {index} is not one of 0 to {allowed[-1]}, as a replay counts them.")

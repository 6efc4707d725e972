"""What every kind of action space provides, and the epsilon-greedy choice that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_double_dueling.common.arrays import Array, library

_MINUS_INFINITY = np.array(-math.inf, np.float32)


def only_legal(values: Array, mask: Array | None) -> Array:
    """Minus infinity where the mask is false. That is for choosing, and must never enter a target or a mean."""
    if mask is None:
        return values
    return np.where(mask, values, _MINUS_INFINITY) if isinstance(values, np.ndarray) else values.where(mask, -math.inf)


class Actions(ABC):
    """An *index* is an action counted from 0, as the replay stores it.

    The network's *outputs* have the shape ``(batch, n_outputs, ...)``, where the last axes are the head's. A *mask* has
    the shape ``(batch, mask_size)``: the choices of each part of an action, end to end, true where they are legal.
    ``greedy``, ``take``, ``spread`` and ``log_sum_exp`` work on NumPy arrays and on tensors.

    :param sizes: how many choices each part of an action has
    """

    def __init__(self, space: Any, sizes: Any, n_outputs: int) -> None:
        self.space, self.n_outputs = space, n_outputs
        self._start = np.asarray(getattr(space, "start", 0), np.int64)
        self.has_offset = bool(self._start.any())
        self.sizes = np.ravel(sizes).astype(np.int64)
        self._ranges = [range(size) for size in self.sizes]
        self._firsts, self.mask_size = np.cumsum(self.sizes) - self.sizes, int(self.sizes.sum())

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

    def log_sum_exp(self, q_values: Array, mask: Array | None = None) -> tuple[Array, Array]:
        """The log of the sum of exp(Q) over each row's legal actions, and its derivative in ``q_values``."""
        module, legal = library(q_values), only_legal(q_values, mask)
        highest = module.amax(legal, 1)
        weights = module.exp(legal - highest[:, None])
        totals = weights.sum(1)
        return highest + module.log(totals), weights / totals[:, None]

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

    def as_mask(self, values: Any, count: int, source: str) -> np.ndarray:
        """``count`` masks as users give them: booleans, or 0 and 1, whole or as a sequence for each part."""
        try:
            given = np.asarray(values)
        except ValueError:  # parts of different sizes
            given = np.concatenate(
                [np.hstack(part) if isinstance(part, tuple | list) else part for part in values], None
            )
        mask = given.astype(bool)
        if mask.shape != (count, self.mask_size):
            if mask.size != count * self.mask_size or (count > 1 and mask.ndim > 1 and len(mask) != count):
                each = "action" if len(self.sizes) == 1 else "choice of each part, end to end"
                rows = f" for each of {count} observations" if count > 1 else ""
                raise ValueError(
                    f"{source} has the shape {given.shape}, and {self.space} needs a mask of length {self.mask_size}"
                    f"{rows}, with an entry for each {each}."
                )
            mask = mask.reshape(count, -1)
        if mask.tobytes() != given.tobytes() and (wrong := given.ravel() != mask.ravel()).any():
            raise ValueError(
                f"{source} holds {given.ravel()[wrong][0]}. A mask has 1 or True for a legal action, and else 0."
            )
        return mask

    def live_mask(self, values: Any, count: int, source: str) -> np.ndarray:
        """``as_mask`` for states in which an action must be chosen."""
        is_one_row = count == 1 and len(self._ranges) == 1
        if is_one_row and type(values) is list and len(values) == 1 and type(row := values[0]) is np.ndarray:
            # The common case, in half of the time: an env's array of booleans or of bytes.
            data = row.tobytes()
            if len(data) == row.size == self.mask_size and 1 in data and not data.strip(b"\0\1"):
                return np.ndarray((1, len(data)), bool, data)
        mask = self.as_mask(values, count, source)
        if not (1 in mask.tobytes() if is_one_row else self.has_legal(mask).all()):
            raise ValueError(
                f"{source} leaves no legal action for observation {self.has_legal(mask).argmin()} of {count}. "
                "End the episode there, or add an action that passes."
            )
        return mask

    def has_legal(self, mask: np.ndarray) -> Array:
        return np.logical_or.reduceat(mask, self._firsts, 1).all(1)

    def are_legal(self, indices: np.ndarray, mask: np.ndarray) -> Array:
        return np.take_along_axis(mask, indices.reshape(len(mask), -1) + self._firsts, 1).all(1)

    def check(self, indices: np.ndarray) -> None:
        """:param indices: of shape ``(batch, parts)``"""
        for row in indices.tolist():
            for index, allowed in zip(row, self._ranges, strict=True):
                if index not in allowed:
                    raise ValueError(f"The action {index} is not one of 0 to {allowed[-1]}, as a replay counts them.")

"""One action out of n, with an output for each."""

from functools import lru_cache

import numpy as np
from gymnasium import spaces

from sb3_double_dueling.actions.base import Actions, only_legal
from sb3_double_dueling.common.arrays import Array

_row_numbers = lru_cache(4)(np.arange)


class DiscreteActions(Actions):
    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(space, space.n, int(space.n))

    @staticmethod
    def greedy(q_values: Array, mask: Array | None = None) -> Array:
        if mask is None:
            return q_values.argmax(1)
        if len(mask) == 1 and mask[0, (best := q_values.argmax(1)).item()]:  # in a third of the time
            return best
        return only_legal(q_values, mask).argmax(1)

    def random(self, count: int, stream: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        if mask is not None:
            return self.greedy(stream.random(mask.shape), mask)
        if type(self.space).sample is not spaces.Discrete.sample:  # such as a space that leaves out illegal actions
            return self.from_env([self.space.sample() for _ in range(count)])
        return (stream.random(count) * self.n_outputs).astype(np.int64)

    @staticmethod
    def take(outputs: Array, indices: Array) -> Array:
        if isinstance(outputs, np.ndarray):
            return outputs[_row_numbers(len(indices)), indices]
        return outputs.gather(1, _beside(indices, outputs.shape[2:]))[:, 0]

    def spread(self, gradient: Array, indices: Array) -> Array:
        shape = (len(indices), self.n_outputs, *gradient.shape[1:])
        if not isinstance(gradient, np.ndarray):
            return gradient.new_zeros(shape).scatter_(1, _beside(indices, shape[2:]), gradient[:, None])
        spread = np.zeros(shape, gradient.dtype)
        spread[_row_numbers(len(indices)), indices] = gradient
        return spread


def _beside(indices: Array, head_shape: tuple[int, ...]) -> Array:
    """The indices as ``gather`` and ``scatter`` want them, which are faster than indexing."""
    return indices.view(-1, 1, *[1] * len(head_shape)).expand(-1, 1, *head_shape) if head_shape else indices[:, None]

"""Actions of several parts, ``MultiDiscrete`` and ``MultiBinary``: joint where they are few, and else branching."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_double_dueling.actions.base import Actions, only_legal
from sb3_double_dueling.actions.discrete import DiscreteActions
from sb3_double_dueling.common.arrays import Array, library

#: The default of ``max_joint_actions``. Each joint action must be tried to be learned, so more take long.
MAX_JOINT_ACTIONS = 256


def multi_actions(space: spaces.MultiDiscrete | spaces.MultiBinary, max_joint: int) -> Actions:
    sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else np.full(space.shape, 2)).tolist()
    return (JointActions if math.prod(sizes) <= max_joint else BranchingActions)(space, sizes)


def _like(array: Array, constant: np.ndarray) -> Array:
    return constant if isinstance(array, np.ndarray) else th.as_tensor(constant, device=array.device)


class _Parts(Actions):
    def __init__(self, space: Any, sizes: list[int], n_outputs: int) -> None:
        super().__init__(space, sizes, n_outputs)
        # Each part's columns in a mask. A shorter part repeats its first, which never wins over the original.
        choices = np.arange(max(sizes))
        self._is_choice = choices < self.sizes[:, None]
        self._columns = self._firsts[:, None] + choices * self._is_choice

    def _best_of_each(self, values: Array, mask: Array | None) -> Array:
        return only_legal(values, mask)[:, _like(values, self._columns)].argmax(2).reshape(-1, *self.space.shape)

    def random(self, count: int, stream: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        return self._best_of_each(stream.random((count, self.mask_size)), mask)


class JointActions(_Parts):
    """An output for each combination of the parts, the last part changing fastest. This is exact."""

    def __init__(self, space: Any, sizes: list[int]) -> None:
        super().__init__(space, sizes, math.prod(sizes))
        self._joint = DiscreteActions(spaces.Discrete(self.n_outputs))
        self._strides = self.n_outputs // np.cumprod(sizes)
        parts = np.arange(self.n_outputs)[:, None] // self._strides % self.sizes
        self._combinations, self._needs = parts.reshape(-1, *space.shape), (parts + self._firsts).T.copy()

    def _joined(self, indices: Array) -> Array:
        return (indices.reshape(len(indices), -1) * _like(indices, self._strides)).sum(1)

    def _joint_mask(self, mask: Array | None) -> Array | None:
        return None if mask is None else mask[:, _like(mask, self._needs)].all(1)

    def greedy(self, q_values: Array, mask: Array | None = None) -> Array:
        return _like(q_values, self._combinations)[self._joint.greedy(q_values, self._joint_mask(mask))]

    def take(self, outputs: Array, indices: Array) -> Array:
        return self._joint.take(outputs, self._joined(indices))

    def spread(self, gradient: Array, indices: Array) -> Array:
        return self._joint.spread(gradient, self._joined(indices))

    def log_sum_exp(self, q_values: Array, mask: Array | None = None) -> tuple[Array, Array]:
        return self._joint.log_sum_exp(q_values, self._joint_mask(mask))


class BranchingActions(_Parts):
    """An output for each choice of each part, laid out as in a mask (Tavakoli, Pardo and Kormushev 2018).

    An action's value is the mean of its parts' outputs, so the best action is the best choice for each part.
    """

    def __init__(self, space: Any, sizes: list[int]) -> None:
        super().__init__(space, sizes, sum(sizes))

    def _places(self, indices: Array) -> tuple[Array, Array]:
        rows = _like(indices, np.arange(len(indices))[:, None])
        return rows, indices.reshape(len(indices), -1) + _like(indices, self._firsts)

    def greedy(self, q_values: Array, mask: Array | None = None) -> Array:
        return self._best_of_each(q_values, mask)

    def take(self, outputs: Array, indices: Array) -> Array:
        return outputs[self._places(indices)].sum(1) / len(self.sizes)

    def spread(self, gradient: Array, indices: Array) -> Array:
        shape = (len(indices), self.n_outputs, *gradient.shape[1:])
        spread = np.zeros(shape, gradient.dtype) if isinstance(gradient, np.ndarray) else gradient.new_zeros(shape)
        spread[self._places(indices)] = gradient[:, None] / len(self.sizes)
        return spread

    def log_sum_exp(self, q_values: Array, mask: Array | None = None) -> tuple[Array, Array]:
        # The sum over all actions is a product over the parts.
        n_parts, is_choice = len(self.sizes), _like(q_values, self._is_choice)
        shares = only_legal(q_values, mask)[:, _like(q_values, self._columns)] / n_parts
        shares = library(shares).where(is_choice, shares, -math.inf)
        totals, weights = super().log_sum_exp(shares.reshape(-1, shares.shape[2]))
        return totals.reshape(-1, n_parts).sum(1), weights.reshape(shares.shape)[:, is_choice] / n_parts

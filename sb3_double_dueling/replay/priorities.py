"""Proportional priorities (Schaul et al. 2016), in a sum tree."""

import numpy as np

from sb3_double_dueling.common.jit import entry_point, kernel

#: Added to each absolute TD error, so that no transition is left out for good.
EPSILON = 1e-6


@kernel
def _set_leaf(tree: np.ndarray, position: int, priority: float) -> None:
    node = len(tree) // 2 + position
    tree[node] = priority
    while node > 1:  # sums are made afresh, so rounding errors do not build up
        node //= 2
        tree[node] = tree[2 * node] + tree[2 * node + 1]


@entry_point
def _fill(tree: np.ndarray, first: int, count: int, priority: float) -> None:
    for position in range(first, first + count):
        _set_leaf(tree, position, priority)


@entry_point
def _update(tree: np.ndarray, positions: np.ndarray, errors: np.ndarray, alpha: float) -> float:
    highest = 0.0
    for sample in range(len(positions)):
        priority = (abs(np.float64(errors[sample])) + EPSILON) ** alpha
        if priority < np.inf:  # a diverged update must not spoil the tree
            _set_leaf(tree, positions[sample], priority)
            highest = max(highest, priority)
    return highest


@entry_point
def _draw(tree: np.ndarray, uniforms: np.ndarray, beta: float, positions: np.ndarray, weights: np.ndarray) -> None:
    first_leaf, count, lowest = len(tree) // 2, len(uniforms), np.inf
    for sample in range(count):
        mass, node = (sample + uniforms[sample]) / count * tree[1], 1
        while node < first_leaf:
            left = tree[2 * node]
            go_right = (mass >= left) & (tree[2 * node + 1] > 0)  # rounding must not lead to an empty leaf
            mass -= left * go_right
            node = 2 * node + go_right
        positions[sample] = node - first_leaf
        lowest = min(lowest, tree[node])
    for sample in range(count):
        weights[sample] = (lowest / tree[first_leaf + positions[sample]]) ** beta


class Priorities:
    """P is proportional to (|TD error| + epsilon) ** alpha. Each operation takes log(capacity) steps a sample."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self.alpha = float(alpha)
        self._tree = np.zeros(2 << (capacity - 1).bit_length())
        self._highest = 1.0

    @property
    def values(self) -> np.ndarray:
        """Each position's priority, after the exponent; 0 where nothing is stored."""
        return self._tree[len(self._tree) // 2 :]

    def add(self, first: int, count: int) -> None:
        """New transitions get the highest priority so far."""
        _fill(self._tree, first, count, self._highest)

    def update(self, positions: np.ndarray, td_errors: np.ndarray) -> None:
        self._highest = max(self._highest, _update(self._tree, positions, td_errors, self.alpha))

    def draw(self, uniforms: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """A position from each of equal shares of the total priority, and the importance weights.

        The weights are (N * P) ** -beta over their maximum in the batch.
        """
        positions, weights = np.empty(len(uniforms), np.int64), np.empty(len(uniforms), np.float32)
        _draw(self._tree, uniforms, float(beta), positions, weights)
        return positions, weights

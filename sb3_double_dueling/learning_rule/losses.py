"""Losses of a TD error. Each gives the loss of every error, and its derivative."""

from collections.abc import Callable

import numpy as np

from sb3_double_dueling.common.arrays import Array

Loss = Callable[[Array], tuple[Array, Array]]
_MINUS_ONE, _HALF, _ONE = (np.array(number, np.float32) for number in (-1, 0.5, 1))


def huber(td_errors: Array) -> tuple[Array, Array]:
    """Quadratic up to 1, and linear beyond."""
    if isinstance(td_errors, np.ndarray):  # the same, without NumPy's slow `clip` and Python numbers
        gradient = np.minimum(np.maximum(td_errors, _MINUS_ONE), _ONE)
        return gradient * (td_errors - _HALF * gradient), gradient
    gradient = td_errors.clip(-1.0, 1.0)
    return gradient * (td_errors - 0.5 * gradient), gradient


def mse(td_errors: Array) -> tuple[Array, Array]:
    return td_errors * td_errors, 2.0 * td_errors


LOSSES: dict[str, Loss] = {"huber": huber, "mse": mse}

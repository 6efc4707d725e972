"""Losses of a TD error. Each gives the loss of every error, and its derivative."""

from collections.abc import Callable

from sb3_double_dueling.common.arrays import Array

Loss = Callable[[Array], tuple[Array, Array]]


def huber(td_errors: Array) -> tuple[Array, Array]:
    """Quadratic up to 1, and linear beyond."""
    gradient = td_errors.clip(-1.0, 1.0)
    return gradient * (td_errors - 0.5 * gradient), gradient


def mse(td_errors: Array) -> tuple[Array, Array]:
    return td_errors * td_errors, 2.0 * td_errors


LOSSES: dict[str, Loss] = {"huber": huber, "mse": mse}

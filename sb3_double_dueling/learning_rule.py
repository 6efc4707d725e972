"""The learning rule: targets and losses as pure functions of Q-values.

Each function takes NumPy arrays or torch tensors, so every engine runs this one copy.
Q-values have shape ``(batch, actions)``; everything else has shape ``(batch,)``.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

#: A NumPy array or a torch tensor.
Array: TypeAlias = Any
_row_numbers = lru_cache(4)(np.arange)


def action_values(q_values: Array, actions: Array) -> Array:
    """Q(s, a) for each state's own action."""
    if isinstance(q_values, np.ndarray):
        return q_values[_row_numbers(len(actions)), actions]
    return q_values.gather(1, actions[:, None])[:, 0]


def td_target(rewards: Array, discounts: Array, *, selector: Array, evaluator: Array) -> Array:
    """y = r + discount * evaluator(s', argmax selector(s', .)).

    With one network in both roles this is Q-learning's max (Mnih et al. 2015). With the online network as
    selector and the target network as evaluator it is Double DQN (van Hasselt, Guez and Silver 2016).

    :param discounts: gamma ** n for a return of n steps, and 0 where the episode terminated
    :param selector: Q-values of the next states that choose the action
    :param evaluator: Q-values of the next states that price it
    """
    return rewards + discounts * action_values(evaluator, selector.argmax(1))


def huber(td_errors: Array) -> tuple[Array, Array]:
    """The Huber loss (quadratic up to 1, linear beyond) of each error, and its derivative."""
    slopes = td_errors.clip(-1.0, 1.0)
    return slopes * (td_errors - 0.5 * slopes), slopes


def mse(td_errors: Array) -> tuple[Array, Array]:
    """The square of each error, and its derivative."""
    return td_errors * td_errors, 2.0 * td_errors


LOSSES: dict[str, Callable[[Array], tuple[Array, Array]]] = {"huber": huber, "mse": mse}

"""The penalty of conservative Q-learning (Kumar et al. 2020)."""

from sb3_double_dueling.actions import Actions
from sb3_double_dueling.common.arrays import Array, library
from sb3_double_dueling.learning_rule.heads import Head


def conservative_penalty(
    outputs: Array, logged: Array, mask: Array | None, head: Head, actions: Actions
) -> tuple[Array, Array]:
    """log sum exp Q(s, .) - Q(s, a) for each logged action a, and its derivative in the outputs.

    It pushes down the values of the actions that the data lacks, which no TD error would ever correct.
    """
    q_values = head.q_values(outputs)
    soft_max, d_soft_max = actions.log_sum_exp(q_values, mask)
    d_q_values = d_soft_max - actions.spread(library(soft_max).ones_like(soft_max), logged)
    return soft_max - actions.take(q_values, logged), head.q_gradient(outputs, d_q_values)

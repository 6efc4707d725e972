"""The TD target."""

from sb3_double_dueling.actions import Actions, DiscreteActions
from sb3_double_dueling.common.arrays import Array
from sb3_double_dueling.learning_rule.heads import SCALAR, Head


def td_target(
    rewards: Array,
    discounts: Array,
    *,
    selector: Array,
    evaluator: Array,
    mask: Array | None = None,
    head: Head = SCALAR,
    actions: Actions | type[DiscreteActions] = DiscreteActions,
) -> Array:
    """y = r + discount * evaluator(s', argmax selector(s', .)).

    With one network in both roles this is Q-learning's max (Mnih et al. 2015). With the online network as
    selector and the target network as evaluator it is Double DQN (van Hasselt, Guez and Silver 2016).

    :param discounts: gamma ** n for a return of n steps, and 0 where the episode terminated
    :param selector: the outputs for the next states that choose the action; by default Q-values, ``(batch, actions)``
    :param evaluator: the outputs for the next states that price it
    :param mask: which actions are legal in the next states
    """
    best = actions.greedy(head.q_values(selector), mask)
    return head.backup(rewards, discounts, actions.take(evaluator, best))

"""Munchausen DQN (Vieillard, Pietquin and Geist 2020), whose policy is softmax(Q / temperature)."""

from typing import NamedTuple

from sb3_double_dueling.actions import Actions
from sb3_double_dueling.common.arrays import Array
from sb3_double_dueling.learning_rule.heads import Head


class Munchausen(NamedTuple):
    temperature: float
    scale: float

    def bonus(self, q_values: Array, taken: Array, mask: Array | None, actions: Actions) -> Array:
        """What is added to the reward: scale * temperature * log policy(a | s), with the last two clipped at -1."""
        soft_max = self.temperature * actions.log_sum_exp(q_values / self.temperature, mask)[0]
        return self.scale * (actions.take(q_values, taken) - soft_max).clip(-1, 0)

    def td_target(
        self,
        rewards: Array,
        discounts: Array,
        *,
        selector: Array,
        evaluator: Array,
        mask: Array | None,
        head: Head,
        actions: Actions,
    ) -> Array:
        """y = r + discount * sum of policy(a' | s') * (evaluator(s', a') - temperature * log policy(a' | s')).

        The policy is the selector's. As the temperature falls, this becomes ``learning_rule.td_target``.
        """
        q_values = head.q_values(selector)
        legal = None if mask is None else mask | (discounts == 0)[:, None]  # a final state may have no legal action
        log_sum, policy = actions.log_sum_exp(q_values / self.temperature, legal)
        entropy_term = self.temperature * log_sum - (policy * q_values).sum(1)
        expected = (policy.reshape(*policy.shape, *[1] * len(head.shape)) * evaluator).sum(1)
        return head.backup(rewards + discounts * entropy_term, discounts, expected)

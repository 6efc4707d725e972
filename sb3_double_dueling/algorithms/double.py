"""Double DQN (van Hasselt, Guez and Silver 2016)."""

from sb3_double_dueling.algorithms.options import warn_if_double_is_void
from sb3_double_dueling.algorithms.vanilla import VanillaDQN
from sb3_double_dueling.common.arrays import Array
from sb3_double_dueling.learner import Networks
from sb3_double_dueling.replay import Batch


class DoubleDQN(VanillaDQN):
    """Double DQN: the online network selects the next action, and the target network evaluates it."""

    def compute_target(self, batch: Batch, networks: Networks) -> Array:
        online, target = networks.online_and_target(batch.next_observations)
        return networks.td_target(batch, selector=online, evaluator=target)

    def _prepare_to_learn(self) -> None:
        super()._prepare_to_learn()
        warn_if_double_is_void(self)

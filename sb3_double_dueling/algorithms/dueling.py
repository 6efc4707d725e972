"""The two variants on the dueling network (Wang et al. 2016)."""

from typing import ClassVar

from stable_baselines3.common.policies import BasePolicy

from sb3_double_dueling.algorithms.double import DoubleDQN
from sb3_double_dueling.algorithms.vanilla import VanillaDQN
from sb3_double_dueling.policies import DuelingCnnPolicy, DuelingMlpPolicy, DuelingMultiInputPolicy


class DuelingDQN(VanillaDQN):
    """DQN on the dueling network."""

    dueling = True
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DuelingMlpPolicy,
        "CnnPolicy": DuelingCnnPolicy,
        "MultiInputPolicy": DuelingMultiInputPolicy,
    }


class DuelingDoubleDQN(DuelingDQN, DoubleDQN):
    """The double target on the dueling network."""

"""Learning on envs whose Q-values are known."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule
from toys import VARIANTS

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, DuelingDQN, VanillaDQN


class Corridor(gym.Env):
    """Four cells. Stepping right out of the last pays 1 and ends the episode; a time limit cuts the others."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.age = int(self.np_random.integers(4)), 0
        return self.cell, {}

    def step(self, action):
        self.cell, self.age = max(self.cell + 2 * action - 1, 0), self.age + 1
        return min(self.cell, 3), float(self.cell == 4), self.cell == 4, self.age == 5, {}


class Casino(gym.Env):
    """Every one of many bets pays pure noise, so every true Q is 0."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return int(self.np_random.integers(5)), self.np_random.normal(), False, False, {}


@pytest.mark.parametrize(("variant", "engine"), [*((v, "dense") for v in VARIANTS), (DuelingDoubleDQN, "torch")])
def test_q_converges_to_the_true_values(variant, engine):
    options = {"gamma": 0.8, "target_update_interval": 50, "exploration_final_eps": 1, "train_freq": 4}
    model = variant("MlpPolicy", Corridor(), LinearSchedule(3e-3, 0, 1), seed=0, engine=engine, **options).learn(3000)
    value = 0.8 ** np.array([3, 2, 1, 0])
    true_q = np.stack([0.8 * value[[0, 0, 1, 2]], value], axis=1)
    np.testing.assert_allclose(model.predict_q(np.arange(4)), true_q, atol=0.01)


@pytest.mark.parametrize(("single", "double"), [(VanillaDQN, DoubleDQN), (DuelingDQN, DuelingDoubleDQN)])
def test_the_max_target_overestimates_more_than_the_double_target(single, double):
    def bias(variant, seed):
        options = {"gamma": 0.8, "target_update_interval": 200, "exploration_final_eps": 1, "train_freq": 2}
        model = variant("MlpPolicy", Casino(), 0.02, seed=seed, loss="mse", **options).learn(4000)
        return model.predict_q(np.arange(5)).max(1).mean()

    by_max, by_double = (np.array([bias(variant, seed) for seed in range(3)]) for variant in (single, double))
    assert by_max.min() > 0.5
    assert by_double.mean() < 0.8 * by_max.mean()

"""Noisy layers against epsilon-greedy, on a chain whose only prize needs the right action at every step.

python examples/deep_chain.py [STEPS [SEEDS [LENGTH ...]]]
"""

import sys

import gymnasium as gym
import numpy as np

from sb3_double_dueling import DoubleDQN


class Chain(gym.Env):
    """The right action, which is drawn once for each state, leads on. The other one ends the episode with nothing."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, seed):
        self.observation_space = gym.spaces.Discrete(length + 1)
        self.right = np.random.default_rng(seed).integers(2, size=length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.right[self.state]
        self.state += int(is_right)
        has_won = self.state == len(self.right)
        return self.state, float(has_won), bool(has_won or not is_right), False, {}


steps, n_seeds, *lengths = [int(each) for each in sys.argv[1:]] + [20_000, 10, 8, 12, 16][len(sys.argv) - 1 :]
for length in lengths:
    for noisy in (False, True):
        solved = 0
        for seed in range(n_seeds):
            model = DoubleDQN(
                "MlpPolicy", Chain(length, seed), noisy=noisy, learning_rate=1e-3, target_update_interval=100, seed=seed
            ).learn(steps)
            solved += np.array_equal(model.predict(np.arange(length), deterministic=True)[0], Chain(length, seed).right)
        print(f"length {length}, {'noisy layers' if noisy else 'epsilon-greedy'}: {solved} of {n_seeds} seeds solve it")

"""Noisy layers against epsilon-greedy, on a chain whose prize needs the right action at every step.

python examples/deep_chain.py [--steps N] [--seeds N] [--depths N ...]
"""

import argparse

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_double_dueling import DoubleDQN


class DeepSea(gym.Env):
    """After Osband et al. (2020). Each step goes down a row, and left or right. Only the bottom right corner pays.

    Going right costs a little, so an agent that has not seen the prize learns to go left. Which action goes right is
    drawn once for each cell.
    """

    action_space = gym.spaces.Discrete(2)

    def __init__(self, depth, seed):
        self.observation_space = gym.spaces.Discrete(depth * (depth + 1) + 1)
        self.depth, self.right = depth, np.random.default_rng(seed).integers(2, size=(depth, depth))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return 0, {}

    def step(self, action):
        goes_right = action == self.right[self.row, self.column]
        self.row, self.column = self.row + 1, self.column + 1 if goes_right else max(self.column - 1, 0)
        reward = float(self.column == self.depth) - goes_right * 0.01 / self.depth
        return self.row * self.depth + self.column, reward, self.row == self.depth, False, {}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30_000)
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--depths", type=int, nargs="+", default=[6, 10, 14])
arguments = parser.parse_args()

for depth in arguments.depths:
    for name, noisy in (("epsilon-greedy", False), ("noisy layers", True)):
        solved = 0
        for seed in range(arguments.seeds):
            settings = {"noisy": noisy, "learning_rate": 1e-3, "target_update_interval": 100, "seed": seed}
            model = DoubleDQN("MlpPolicy", DeepSea(depth, seed), **settings).learn(arguments.steps)
            solved += evaluate_policy(model, model.get_env(), 1)[0] > 0.5
        print(f"Depth {depth}, {name}: {solved} of {arguments.seeds} seeds get the prize", flush=True)

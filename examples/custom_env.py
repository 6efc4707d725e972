"""An env of your own: walk along a corridor to the door."""

import sys

import gymnasium as gym
import numpy as np

from sb3_double_dueling import DoubleDQN


class Corridor(gym.Env):
    observation_space = gym.spaces.Discrete(8)
    action_space = gym.spaces.Discrete(3, start=-1)  # left, stay, right

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(7))
        return self.cell, {}

    def step(self, action):
        self.cell = max(self.cell + int(action), 0)
        return self.cell, -1.0, self.cell == 7, False, {}


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
env = gym.wrappers.TimeLimit(Corridor(), 50)
model = DoubleDQN("MlpPolicy", env, 1e-3, gamma=1, target_update_interval=100, seed=0).learn(steps)
print("Steps to the door, by the agent's Q:", -model.predict_q(np.arange(7)).max(1).round(1))

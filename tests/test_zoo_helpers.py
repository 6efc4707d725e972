"""Running the zoo's commands in this process, and small envs for them."""

import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import gymnasium as gym
from gymnasium import spaces

import sb3_double_dueling.zoo

# Enough steps for a few updates, and no more.
SHORT = ["-n", "96", "--eval-freq", "-1"]
EARLY = ["learning_starts:32", "batch_size:8", "buffer_size:500"]


def zoo(command, *args):
    """``python -m rl_zoo3.<command> <args>``"""
    sb3_double_dueling.zoo.register()
    with mock.patch.object(sys, "argv", [command, *map(str, args)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        runpy.run_module(f"rl_zoo3.{command}", run_name="__main__")


def train(folder, *args, algo="ddqn", env="CartPole-v1"):
    """Train, and give the run's folder."""
    zoo("train", "--algo", algo, "--env", env, "-f", folder, "--seed", 1, *args)
    return max(Path(folder, algo).glob("*_[0-9]"))


def replay(command, folder, *args, algo="ddqn", env="CartPole-v1"):
    zoo(command, "--algo", algo, "--env", env, "-f", folder, "--no-render", "-n", 12, *args)


class Observing(gym.Env):
    """Episodes of five steps, with random observations from any space."""

    action_space = spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(action), self.steps == 5, False, {}

"""A user's own env, for the study tests."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Guess(gym.Env):
    """Five steps, each paying `prize` for the action that the observation shows.

    While the file `trouble` exists, the run with seed 2 raises and the one with seed 3 is killed.
    """

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, prize=1.0, length=5, delay=0.0, trouble=None, render_mode=None):
        self.prize, self.length, self.delay, self.trouble = prize, length, delay, trouble
        self.first_seed, self.total_steps = None, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first_seed = seed if self.first_seed is None else self.first_seed
        self.t = 0
        return self._show(), {}

    def _show(self):
        self.answer = self.np_random.integers(2)
        return np.eye(2, dtype=np.float32)[self.answer]

    def step(self, action):
        self.t, self.total_steps = self.t + 1, self.total_steps + 1
        if self.delay:
            time.sleep(self.delay)
        if self.total_steps == 100 and self.trouble and Path(self.trouble).exists():
            if self.first_seed == 2:
                raise RuntimeError("the <simulator> broke")
            if self.first_seed == 3:
                os.kill(os.getpid(), signal.SIGKILL)
        reward = self.prize * (action == self.answer)
        return self._show(), reward, self.t == self.length, False, {}


gym.register("Guess-v0", "study_envs:Guess")


class Strict(gym.Env):
    """Four steps. It raises at an illegal action, pays the sum of an action's parts, and calls 6 or more a success.

    :param masks: Where it says what is legal: "method", "observation" or "info"
    """

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, masks="method", action_space=None):
        self.masks, self.action_space = masks, action_space or spaces.Discrete(4)
        space = self.action_space
        self.sizes = np.ravel(space.nvec if hasattr(space, "nvec") else [2] * space.n if space.shape else space.n)
        if masks == "method":
            self.action_masks = lambda: self.mask
        if masks == "observation":
            parts = {"observation": self.observation_space, "action_mask": spaces.MultiBinary(int(self.sizes.sum()))}
            self.observation_space = spaces.Dict(parts)

    def _show(self):
        banned = [self.np_random.integers(size) for size in self.sizes]
        self.banned, seen = np.array(banned), np.full(1, self.t / 4, np.float32)
        self.mask = np.concatenate([np.arange(n) != b for n, b in zip(self.sizes, banned, strict=True)]).astype(np.int8)
        info = {"is_success": self.total >= 6} | ({"action_mask": self.mask} if self.masks == "info" else {})
        return {"observation": seen, "action_mask": self.mask} if self.masks == "observation" else seen, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.total = 0
        return self._show()

    def step(self, action):
        if self.masks and (action == self.banned).any():
            raise RuntimeError("an illegal action")
        self.t, self.total = self.t + 1, self.total + np.sum(action)
        observation, info = self._show()
        return observation, float(np.sum(action)), self.t == 4, False, info

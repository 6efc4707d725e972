"""What masks add to learner time, for each place where an env keeps them.

    python benchmarks/masks.py [--rounds N]

Both sides play the same env, which makes its masks in ``step``. One obeys them, and the other has use_masking=False.
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from timing import EnvClock, interleave, speedup

from sb3_double_dueling import DoubleDQN

SETTINGS = {
    "SB3's defaults": {},
    "the zoo's default block": {
        "policy_kwargs": {"net_arch": [128, 128]},
        "layer_norm": True,
        "n_steps": 3,
        "batch_size": 64,
        "train_freq": 16,
        "gradient_steps": 8,
    },
}


class Masked(gym.Wrapper):
    """LunarLander, with one action in turn illegal."""

    def __init__(self, source: str) -> None:
        super().__init__(gym.make("LunarLander-v3"))
        self.source, self.mask = source, np.array([0, 1, 1, 1], np.int8)
        if source == "observation":
            parts = {"observation": self.observation_space, "action_mask": spaces.MultiBinary(4)}
            self.observation_space = spaces.Dict(parts)
        if source == "method":
            self.action_masks = lambda: self.mask

    def with_mask(self, observation, *rest):
        self.mask = np.roll(self.mask, 1)
        if self.source == "observation":
            return {"observation": observation, "action_mask": self.mask}, *rest
        return observation, *rest[:-1], {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, **kwargs):
        return self.with_mask(*super().reset(**kwargs))

    def step(self, action):
        return self.with_mask(*super().step(action))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, clock = parser.parse_args().rounds, EnvClock()
    for name, settings in SETTINGS.items():
        for source in ("method", "info", "observation"):
            policy, runs = "MultiInputPolicy" if source == "observation" else "MlpPolicy", {}
            for side, use_masking in (("with", True), ("plain", False)):
                model = DoubleDQN(policy, clock.wrap(Masked(source)), use_masking=use_masking, seed=0, **settings)
                runs[side] = partial(model.learn, 1000, reset_num_timesteps=False)
            added = speedup(interleave(runs, rounds, clock), "plain", "with", "learner") - 1
            print(f"{name}, masks in the {source}: {added:+.0%}")

"""Wrappers that let SB3's own algorithms play the envs that the variants take as they are."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_double_dueling.envs.masks import KEY, METHOD, is_in_observation
from sb3_double_dueling.networks.extractors import is_large_image
from sb3_double_dueling.zoo.observations import flatten_if_needed


def fit_observations(env: gym.Env) -> gym.Env:
    env = flatten_if_needed(env)
    parts = env.observation_space.values() if isinstance(env.observation_space, spaces.Dict) else ()
    # SB3's MultiInputPolicy sends every image through the Nature CNN, whatever its size.
    has_small_image = any(is_image_space(part) and not is_large_image(part) for part in parts)
    return gym.wrappers.FlattenObservation(env) if has_small_image else env


def count_actions_from_zero(env: gym.Env) -> gym.Env:
    """SB3's algorithms ignore an action space's ``start``."""
    space: Any = env.action_space
    if not np.any(getattr(space, "start", 0)):
        return env
    from_zero = spaces.Discrete(space.n) if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete(space.nvec)
    return gym.wrappers.TransformAction(env, lambda action: action + space.start, from_zero)


def policy_name(algorithm: Any, space: spaces.Space) -> str:
    kind = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if is_large_image(space) else "Mlp"
    return next((name for name in algorithm.policy_aliases if name.startswith(kind)), f"{kind}Policy")


class MasksByMethod(gym.Wrapper):
    """Gives the mask in an env's observation or info through ``action_masks()``, where Maskable PPO asks for it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._source = 0 if is_in_observation(env.observation_space) else -1

    def reset(self, **options: Any) -> Any:
        self._latest: Any = self.env.reset(**options)
        return self._latest

    def step(self, action: Any) -> Any:
        self._latest = self.env.step(action)
        return self._latest

    def action_masks(self) -> np.ndarray:
        return np.hstack(self._latest[self._source][KEY]).astype(bool)


def with_mask_method(env: gym.Env) -> gym.Env:
    return env if env.has_wrapper_attr(METHOD) else MasksByMethod(env)

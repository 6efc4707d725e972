"""Fitting any env's observations to one of SB3's three policies."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

_SMALLEST_CNN_INPUT = 36  # pixels a side that the Nature CNN's three convolutions need
_FLATTENABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text, spaces.OneOf)


def _suits_cnn(space: spaces.Space) -> bool:
    return is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_CNN_INPUT


def policy_for(space: spaces.Space) -> str:
    """The name of the policy that takes these observations."""
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if _suits_cnn(space) else "MlpPolicy"


def _is_supported(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        # MultiInputPolicy sends every image through the CNN, whatever its size.
        return all(
            not isinstance(part, spaces.Dict) and _is_supported(part) and is_image_space(part) == _suits_cnn(part)
            for part in space.values()
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return not np.any(space.start) and np.ndim(space.start) <= 1
    return isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape != ()


def _leaves(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


class _FlattenAroundImages(gym.ObservationWrapper):
    """Nested observations as a flat Dict of images and vectors."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._parts = {
            "/".join(map(str, path)): (path, space, _suits_cnn(space)) for path, space in _leaves(env.observation_space)
        }
        self.observation_space = spaces.Dict(
            {key: space if image else spaces.flatten_space(space) for key, (_, space, image) in self._parts.items()}
        )

    def observation(self, observation: Any) -> dict[str, Any]:
        flat = {}
        for key, (path, space, image) in self._parts.items():
            part = reduce(getitem, path, observation)
            flat[key] = part if image else spaces.flatten(space, part)
        return flat


def flatten_if_needed(env: gym.Env) -> gym.Env:
    """An ``env_wrapper`` that flattens what SB3 cannot take, such as Tuples, and leaves other envs alone."""
    space = env.observation_space
    if _is_supported(space):
        return env
    leaves = [leaf for _, leaf in _leaves(space)]
    for leaf in leaves:
        if not isinstance(leaf, _FLATTENABLE):
            raise ValueError(f"No policy takes observations of {leaf}. Convert them with an env_wrapper.")
    return _FlattenAroundImages(env) if any(map(_suits_cnn, leaves)) else gym.wrappers.FlattenObservation(env)

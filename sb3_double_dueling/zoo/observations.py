"""Fitting any env's observations to one of SB3's three policies."""

import warnings
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_double_dueling.envs.masks import KEY, METHOD, is_in_observation
from sb3_double_dueling.networks.extractors import grid_sides, is_large_image, is_small_grid

_SMALLEST_BOARD = 5  # cells a side; on less, a convolution has nothing to share
_FLATTENABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text, spaces.OneOf)


def policy_for(space: spaces.Space) -> str:
    """The name of the policy that takes these observations."""
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    is_board = is_small_grid(space) and min(grid_sides(space)) >= _SMALLEST_BOARD
    return "CnnPolicy" if is_board or is_large_image(space) else "MlpPolicy"


def _is_supported(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        # Saved runs name this wrapper, and their networks expect a Dict with a small image to be flattened.
        return all(
            not isinstance(part, spaces.Dict) and _is_supported(part) and is_image_space(part) == is_large_image(part)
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

    def __init__(self, env: gym.Env, leaves: dict[tuple[Any, ...], spaces.Space], is_image: Any) -> None:
        super().__init__(env)
        self._parts = {"/".join(map(str, path)): (path, space, is_image(space)) for path, space in leaves.items()}
        self.observation_space = spaces.Dict(
            {key: space if image else spaces.flatten_space(space) for key, (_, space, image) in self._parts.items()}
        )

    def observation(self, observation: Any) -> dict[str, Any]:
        flat = {}
        for key, (path, space, image) in self._parts.items():
            part = reduce(getitem, path, observation)
            flat[key] = part if image else spaces.flatten(space, part)
        return flat


class _MaskByMethod(gym.ObservationWrapper):
    """Keeps the mask of an observation that is about to be flattened."""

    def observation(self, observation: Any) -> Any:
        self._mask = observation[KEY]
        return observation

    def action_masks(self) -> Any:
        return self._mask


def flatten_if_needed(env: gym.Env) -> gym.Env:
    """An ``env_wrapper`` that flattens what SB3 cannot take, such as Tuples, and leaves other envs alone.

    It drops text that has no fixed alphabet, such as MiniGrid's mission.
    """
    space = env.observation_space
    if _is_supported(space):
        return env
    leaves = dict(_leaves(space))
    texts = [
        path for path, leaf in leaves.items() if not isinstance(leaf, _FLATTENABLE) and leaf.dtype == np.dtype(str)
    ]
    if len(texts) < len(leaves):
        leaves = {path: leaf for path, leaf in leaves.items() if path not in texts}
    for leaf in leaves.values():
        if not isinstance(leaf, _FLATTENABLE):
            raise ValueError(f"No policy takes observations of {leaf}. Convert them with an env_wrapper.")
    if is_in_observation(space) and not env.has_wrapper_attr(METHOD):
        env = _MaskByMethod(env)
    if texts:
        names = ", ".join("/".join(map(str, path)) for path in texts)
        warnings.warn(f"The agent does not see the text in the observation: {names}.", stacklevel=1)
        return _FlattenAroundImages(env, leaves, is_image_space)
    if any(map(is_large_image, leaves.values())):
        return _FlattenAroundImages(env, leaves, is_large_image)
    return gym.wrappers.FlattenObservation(env)

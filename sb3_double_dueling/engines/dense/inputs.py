"""Writing observations into the dense engine's input array, as SB3 preprocesses and flattens them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space

Writer = Callable[[Any], None]


def make_writer(space: spaces.Space, out: np.ndarray, pixel_scale: float) -> Writer:
    """A function that fills ``out``, which has a row for each sample, from a batch of observations."""
    if isinstance(space, spaces.Dict):
        return _dict_writer(space, out, pixel_scale)
    if isinstance(space, spaces.Discrete):
        return _one_hot_writer(space, np.array([space.n]), np.array([space.start]), out)
    if isinstance(space, spaces.MultiDiscrete):
        return _one_hot_writer(space, space.nvec, space.start, out)
    shape, scaled = out.shape, out.dtype == np.float32 and is_image_space(space)

    def write(observations: np.ndarray) -> None:
        out[...] = observations if observations.shape == shape else observations.reshape(shape)
        if scaled:
            np.multiply(out, pixel_scale, out=out)

    return write


def _dict_writer(space: spaces.Dict, out: np.ndarray, pixel_scale: float) -> Writer:
    ends = np.cumsum([int(get_flattened_obs_dim(part)) for part in space.values()])
    columns = np.split(out, ends[:-1], axis=1)
    writers = {key: make_writer(space[key], part, pixel_scale) for key, part in zip(space, columns, strict=True)}

    def write(observations: dict[str, np.ndarray]) -> None:
        for key, writer in writers.items():
            writer(observations[key])

    return write


def _one_hot_writer(space: spaces.Space, sizes: np.ndarray, starts: np.ndarray, out: np.ndarray) -> Writer:
    sizes, starts = sizes.astype(np.int64), starts.astype(np.int64)
    rows, firsts, limits = np.arange(len(out))[:, None], np.cumsum(sizes) - sizes, sizes.astype(np.uint64)

    def write(observations: np.ndarray) -> None:
        states = observations.reshape(len(out), -1).astype(np.int64) - starts
        outside = states.view(np.uint64) >= limits  # a negative number is huge when unsigned
        if outside.any():
            raise ValueError(f"The observation {(states + starts)[outside][0]} is outside {space}.")
        out.fill(0)
        out[rows, states + firsts] = 1

    return write

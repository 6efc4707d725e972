"""Epsilon-greedy action choice, and the random streams that keep it apart from replay and evaluation."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces

STREAM_NAMES = ("exploration", "replay", "evaluation")


def make_streams(seed: int | None) -> dict[str, np.random.Generator]:
    """Without a seed they follow NumPy's global generator, as SB3's draws do."""
    root = np.random.default_rng(np.random.randint(2**32, dtype=np.int64) if seed is None else seed)
    return dict(zip(STREAM_NAMES, root.spawn(len(STREAM_NAMES)), strict=True))


def random_actions(space: spaces.Discrete, count: int, stream: np.random.Generator) -> np.ndarray:
    if type(space).sample is not spaces.Discrete.sample:  # such as a space that masks illegal actions
        return np.array([space.sample() for _ in range(count)], space.dtype)
    return from_indices(space, (stream.random(count) * int(space.n)).astype(np.int64))


def from_indices(space: spaces.Discrete, indices: np.ndarray) -> np.ndarray:
    return (indices + int(space.start) if space.start else indices).astype(space.dtype, copy=False)


def epsilon_greedy(
    greedy: Callable[[], np.ndarray],
    epsilon: float,
    space: spaces.Discrete,
    count: int,
    stream: np.random.Generator,
) -> np.ndarray:
    """Each of ``count`` envs tosses its own coin. ``greedy`` is called only if one of them needs it."""
    if count == 1:  # the common case, in a third of the time
        return random_actions(space, 1, stream) if stream.random() < epsilon else greedy()
    explores = stream.random(count) < epsilon
    n_exploring = int(np.count_nonzero(explores))
    if n_exploring == count:
        return random_actions(space, count, stream)
    actions = greedy()
    if n_exploring:
        actions[explores] = random_actions(space, n_exploring, stream)
    return actions

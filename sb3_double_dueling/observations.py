"""Treating a batch of observations alike, whether it is an array or a dict of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np


def map_observations(function: Callable[[Any], Any], observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: function(part) for key, part in observations.items()}
    return function(observations)


def n_samples(observations: Any) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def copy_observations(observations: Any) -> Any:
    return observations.copy() if isinstance(observations, np.ndarray) else map_observations(np.array, observations)

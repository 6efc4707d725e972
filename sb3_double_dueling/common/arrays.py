"""Treating NumPy arrays and tensors alike, and a batch of observations whether it is an array or a dict of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

#: A NumPy array or a torch tensor.
type Array = Any


def library(array: Array) -> Any:
    """For the functions that the two have in common, such as ``where`` and ``exp``."""
    return np if isinstance(array, np.ndarray) else th


def add_at(columns: Array, values: Array, width: int) -> Array:
    """Rows of this width, in which each value is added at its column. The columns may be whole floats."""
    if isinstance(values, th.Tensor):
        return values.new_zeros(len(values), width).scatter_add_(1, columns.long(), values)
    places = columns.astype(np.intp) + np.arange(0, len(values) * width, width)[:, None]
    return np.bincount(places.ravel(), values.ravel(), len(values) * width).astype(values.dtype).reshape(-1, width)


def map_observations(function: Callable[[Any], Any], observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: function(part) for key, part in observations.items()}
    return function(observations)


def rows_of(observations: Any, rows: Any) -> Any:
    return map_observations(lambda part: part[rows], observations)


def n_samples(observations: Any) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def copy_observations(observations: Any) -> Any:
    """Contiguous copies."""
    if isinstance(observations, np.ndarray):
        return observations.copy()
    return map_observations(lambda part: np.array(part, order="C"), observations)


def first_non_finite(values: np.ndarray) -> tuple[int, ...] | None:
    """The index of the first NaN or infinity."""
    # This runs at every step, and Python adds a few numbers faster than NumPy starts.
    if values.dtype.kind != "f" or (values.size <= 32 and math.isfinite(sum(values.ravel().tolist()))):
        return None
    is_finite = np.isfinite(values)
    return None if is_finite.all() else tuple(np.argwhere(~is_finite)[0].tolist())

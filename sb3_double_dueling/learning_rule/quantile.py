"""The quantile head (Dabney et al. 2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch as th

from sb3_double_dueling.common.arrays import Array, library
from sb3_double_dueling.common.counts import as_count
from sb3_double_dueling.learning_rule.heads import MAX_OUTPUTS, Head
from sb3_double_dueling.learning_rule.losses import Loss


def _quantile_huber(errors: Array, levels: Array, is_over: Array, clipped: Array) -> tuple[Array, Array]:
    """Huber's loss, weighted so that its minimum is at the quantile of this level, and its derivative."""
    gradient = abs(is_over - levels) * clipped
    return gradient * (errors - np.float32(0.5) * clipped), gradient


@cache
def _over_all_pairs() -> Callable[..., None]:
    """NumPy would write each of a million pairs to memory several times."""
    from sb3_double_dueling.common.jit import entry_point, kernel

    pair, one = kernel(_quantile_huber), np.float32(1)

    def add_up(outputs: Array, targets: Array, levels: Array, losses: Array, gradient: Array) -> None:
        for row in range(len(outputs)):
            for index in range(len(levels)):
                output, level, loss, slope = outputs[row, index], levels[index], np.float32(0), np.float32(0)
                for other in range(len(levels)):
                    error = output - targets[row, other]
                    terms = pair(error, level, np.float32(error > 0), min(max(error, -one), one))
                    loss, slope = loss + terms[0], slope + terms[1]
                losses[row, index], gradient[row, index] = loss, slope

    return entry_point(add_up)


@dataclass(frozen=True)
class QuantileHead(Head):
    """The return at evenly spaced levels of probability."""

    n_quantiles: int = 200

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_quantiles", as_count("n_quantiles", self.n_quantiles, 1, MAX_OUTPUTS))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_quantiles,)

    def q_values(self, outputs: Array) -> Array:
        return outputs.sum(-1) / self.n_quantiles

    def q_gradient(self, outputs: Array, d_q_values: Array) -> Array:
        return library(outputs).broadcast_to(d_q_values[..., None] / self.n_quantiles, outputs.shape)

    def distribution(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.sort(outputs), np.full_like(outputs, 1 / self.n_quantiles)

    def backup(self, rewards: Array, discounts: Array, next_outputs: Array) -> Array:
        return rewards[:, None] + discounts[:, None] * next_outputs

    def learn(self, outputs: Array, targets: Array, loss: Loss) -> tuple[Array, Array, Array]:
        """The sum over the quantiles of the mean over the targets."""
        count = self.n_quantiles
        levels = (library(outputs).arange(count, dtype=outputs.dtype, device=outputs.device) + 0.5) / count
        if isinstance(outputs, th.Tensor):
            errors = outputs[:, :, None] - targets[:, None]
            pairs = _quantile_huber(errors, levels[:, None], (errors > 0).to(errors.dtype), errors.clip(-1, 1))
            losses, gradient = (each.sum(2) for each in pairs)
        else:
            losses, gradient = np.empty((2, *outputs.shape), outputs.dtype)
            _over_all_pairs()(outputs, np.ascontiguousarray(targets, outputs.dtype), levels, losses, gradient)
        total = losses.sum(1) / count
        return total, gradient / count, total

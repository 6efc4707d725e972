"""The categorical head (Bellemare, Dabney and Munos 2017)."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch as th

from sb3_double_dueling.common.arrays import Array, add_at, library
from sb3_double_dueling.common.counts import as_count, is_number
from sb3_double_dueling.learning_rule.heads import MAX_OUTPUTS, Head
from sb3_double_dueling.learning_rule.losses import Loss

#: The share of one target's probability that may lie outside the range. A softmax always has some there.
_STRAY_SHARE = 0.02
#: The same where every atom is still about as likely as in an untrained network.
_UNTRAINED_SHARE = 0.25
#: Keeps the logarithm and the quotient finite.
_LEAST_PROBABILITY = 1e-30


class OutOfRange(ValueError):
    """A target does not fit between the atoms. It would between ``low`` and ``high``."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__(f"Returns fall outside `value_range`. It must cover ({low:g}, {high:g}).")
        self.low, self.high = low, high


@lru_cache(16)
def _atoms(low: float, high: float, count: int) -> np.ndarray:
    return np.linspace(low, high, count, dtype=np.float32)


@dataclass(frozen=True)
class CategoricalHead(Head):
    """The probability of each of some evenly spaced returns, the atoms."""

    n_atoms: int = 51
    value_range: tuple[float, float] = (-10.0, 10.0)

    def __post_init__(self) -> None:
        ends: Any = self.value_range
        is_pair = isinstance(ends, tuple | list | np.ndarray) and len(ends) == 2 and all(map(is_number, ends))
        if not (is_pair and max(map(abs, ends)) < 1e38 and np.float32(ends[0]) < np.float32(ends[1])):
            raise ValueError(f"`value_range` must be two finite numbers, the lower first, not {ends!r}.")
        object.__setattr__(self, "value_range", tuple(np.array(ends, np.float32).tolist()))
        object.__setattr__(self, "n_atoms", as_count("n_atoms", self.n_atoms, 2, MAX_OUTPUTS))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_atoms,)

    def atoms(self, like: Array) -> Array:
        if isinstance(like, np.ndarray):
            return _atoms(*self.value_range, self.n_atoms)
        return th.linspace(*self.value_range, self.n_atoms, device=like.device)

    def activate(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.float().softmax(-1)

    def q_values(self, outputs: Array) -> Array:
        return (outputs * self.atoms(outputs)).sum(-1)

    def q_gradient(self, outputs: Array, d_q_values: Array) -> Array:
        return d_q_values[..., None] * self.atoms(outputs)

    def distribution(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.broadcast_to(self.atoms(outputs), outputs.shape).copy(), outputs

    def backup(self, rewards: Array, discounts: Array, next_outputs: Array) -> Array:
        """Move each atom to r + discount * atom, and share its probability between the two atoms around it.

        :raises OutOfRange: rather than clip a return
        """
        (low, high), last, module = self.value_range, self.n_atoms - 1, library(next_outputs)
        returns = rewards[:, None] + discounts[:, None] * self.atoms(next_outputs)
        wanted = (returns - low) * (last / (high - low))
        places = wanted.clip(0, last)
        _refuse_clipping(returns, next_outputs, abs(places - wanted) > 1e-3)
        below = module.floor(places).clip(None, last - 1)
        upper_share = (places - below) * next_outputs
        return add_at(below, next_outputs - upper_share, last + 1) + add_at(below + 1, upper_share, last + 1)

    def learn(self, outputs: Array, targets: Array, loss: Loss) -> tuple[Array, Array, Array]:
        """The cross-entropy."""
        outputs = outputs + _LEAST_PROBABILITY
        losses = -(targets * library(outputs).log(outputs)).sum(1)
        return losses, -targets / outputs, losses


def _refuse_clipping(returns: Array, probabilities: Array, is_outside: Array) -> None:
    lost, count = probabilities * is_outside, returns.shape[1]
    if not (rows := (shares := lost.sum(1)) > _STRAY_SHARE).any():
        return
    rows &= (shares > _UNTRAINED_SHARE) | (probabilities < 0.25 / count).any(1)
    if rows.any():
        outside = returns[rows[:, None] & (lost >= _STRAY_SHARE / count)]
        if math.isfinite(outside.sum()):  # or else the loss will say that learning has diverged
            raise OutOfRange(float(outside.min()), float(outside.max()))

"""Heads: what the network's outputs for one action mean, and how they learn."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_double_dueling.common.arrays import Array
from sb3_double_dueling.learning_rule.losses import Loss

#: For one action.
MAX_OUTPUTS = 10_000


@dataclass(frozen=True)
class Head(ABC):
    """A subclass's fields become options of every variant. A target has the shape of one action's outputs."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of the outputs for one action."""

    def activate(self, outputs: th.Tensor) -> th.Tensor:
        """The network's last step, after any dueling sum."""
        return outputs

    @abstractmethod
    def q_values(self, outputs: Array) -> Array:
        """The expected return. It takes away the head's axes, which come last."""

    def q_gradient(self, outputs: Array, d_q_values: Array) -> Array:
        """From a derivative in the Q-values to that in the outputs. A head may have a faster way than autograd."""
        with th.enable_grad():
            tensor = th.as_tensor(outputs).detach().requires_grad_()
            (gradient,) = th.autograd.grad(self.q_values(tensor), tensor, th.as_tensor(d_q_values))
        return gradient if isinstance(outputs, th.Tensor) else gradient.numpy()

    def distribution(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns in rising order, and the probability of each."""
        raise ValueError("This model learns no distribution. Build it with head='quantile' or head='categorical'.")

    @abstractmethod
    def backup(self, rewards: Array, discounts: Array, next_outputs: Array) -> Array:
        """The targets, from the outputs for each next state's action."""

    @abstractmethod
    def learn(self, outputs: Array, targets: Array, loss: Loss) -> tuple[Array, Array, Array]:
        """Each transition's loss, its derivative in the outputs, and the error that sets its priority."""


@dataclass(frozen=True)
class ScalarHead(Head):
    """One number for each action: its Q-value."""

    shape = ()

    def q_values(self, outputs: Array) -> Array:
        return outputs

    def q_gradient(self, outputs: Array, d_q_values: Array) -> Array:
        return d_q_values

    def backup(self, rewards: Array, discounts: Array, next_outputs: Array) -> Array:
        return rewards + discounts * next_outputs

    def learn(self, outputs: Array, targets: Array, loss: Loss) -> tuple[Array, Array, Array]:
        td_errors = outputs - targets
        return *loss(td_errors), td_errors


SCALAR = ScalarHead()

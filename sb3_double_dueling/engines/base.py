"""What an engine does for a Q-network: forward, backward, clip and step. It knows nothing of TD targets."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling.learning_rule import Array


class Networks(ABC):
    """The online and the target network, as functions from observations to Q-values, without gradients."""

    @abstractmethod
    def online_q(self, observations: Any) -> Array:
        """In evaluation mode."""

    @abstractmethod
    def target_q(self, observations: Any) -> Array: ...

    def online_and_target_q(self, observations: Any) -> tuple[Array, Array]:
        """Both, which an engine may compute side by side."""
        return self.online_q(observations), self.target_q(observations)


class Engine(Networks):
    """Apart from ``predict``, the methods take and return the engine's own kind of array."""

    name: ClassVar[str]

    @abstractmethod
    def can_act(self, policy: DQNPolicy) -> bool:
        """Whether ``predict`` still computes this policy's Q-values."""

    @abstractmethod
    def can_learn(self, policy: DQNPolicy) -> bool:
        """Whether every method still does what torch would do with this policy."""

    @abstractmethod
    def warm_up(self) -> None:
        """Do what is slow only the first time."""

    @abstractmethod
    def from_numpy(self, arrays: Any) -> Any:
        """Convert anything with a ``convert`` method that applies a function to each of its arrays."""

    @abstractmethod
    def from_torch(self, tensors: Any) -> Any:
        """The same, from tensors."""

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def means(self, rows: list[Array]) -> np.ndarray:
        """The mean of each row, in one transfer from the device."""

    @abstractmethod
    def predict(self, observations: Any) -> np.ndarray:
        """``online_q`` from NumPy to NumPy."""

    @abstractmethod
    def forward(self, observations: Any) -> Array:
        """The online network's Q-values in training mode. The next ``step`` differentiates them."""

    @abstractmethod
    def step(self, actions: Array, slopes: Array, max_grad_norm: float | None) -> None:
        """Backpropagate ``slopes``, the loss's derivative in each Q(s, action); clip; step the optimizer."""

    @abstractmethod
    def update_target(self, tau: float) -> None:
        """Move the target network's parameters the share ``tau`` of the way to the online network's."""

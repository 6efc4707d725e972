"""What an engine does for a network: forward, backward, clip and step. It knows nothing of what the outputs mean."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from sb3_double_dueling.common.arrays import Array


class Unsupported(Exception):
    """Says what the dense engine cannot reproduce."""


def require(condition: Any, obstacle: str) -> None:
    if not condition:
        raise Unsupported(obstacle)


class Engine(ABC):
    """Apart from ``predict``, the methods take and return the engine's own kind of array."""

    name: ClassVar[str]
    #: Why the dense engine is not used.
    reason: str | None = None
    #: How many passes the dense engine has made, and how many engines in a row before it were short-lived.
    n_passes = n_short_lives = 0

    @abstractmethod
    def can_act(self) -> bool:
        """Whether ``predict`` still computes the policy's outputs."""

    def can_learn(self) -> bool:
        """Whether every method still does what torch would do with the policy."""
        return self.can_act()

    def beats_gpu(self, batch_size: int) -> bool:
        """Whether an update is over before torch would have handed it to a GPU."""
        return False

    def warm_up(self) -> None:  # noqa: B027
        """Do what is slow only the first time."""

    @abstractmethod
    def adopt(self, array: Array) -> Array:
        """A NumPy array or a tensor, as the engine's own kind."""

    def adopt_batch(self, batch: Any) -> Any:
        return batch.convert(self.adopt)

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def means(self, rows: list[Array]) -> np.ndarray:
        """The mean of each row, in one transfer from the device."""

    @abstractmethod
    def predict(self, observations: Any) -> np.ndarray:
        """``online`` from NumPy to NumPy."""

    @abstractmethod
    def online(self, observations: Any) -> Array:
        """The online network's outputs, in evaluation mode."""

    @abstractmethod
    def target(self, observations: Any) -> Array: ...

    def online_and_target(self, observations: Any) -> tuple[Array, Array]:
        """Both, which an engine may compute side by side."""
        return self.online(observations), self.target(observations)

    @abstractmethod
    def forward(self, observations: Any) -> Array:
        """The online network's outputs in training mode. The next ``step`` differentiates them."""

    @abstractmethod
    def step(self, d_outputs: Array, max_grad_norm: float | None) -> None:
        """Backpropagate the loss's derivative in all of the outputs, clip, and step the optimizer."""

    @abstractmethod
    def update_target(self, tau: float) -> None:
        """Move the target network's parameters the share ``tau`` of the way to the online network's."""

"""A batch of transitions as the learning rule reads it."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

from sb3_double_dueling.common.arrays import Array, map_observations

#: The replay's extra columns for masks.
MASK, NEXT_MASK = "action_mask", "next_action_mask"


class Batch(NamedTuple):
    """Observations are arrays or dicts of arrays. Every array has a row for each transition."""

    observations: Array
    #: Counted from 0, wherever the action space starts.
    actions: Array
    #: The discounted sum over the n-step window.
    rewards: Array
    #: The state after the window.
    next_observations: Array
    #: gamma ** (steps in the window), and 0 where the episode terminated.
    discounts: Array
    #: Importance weights under prioritized replay.
    weights: Array | None = None
    #: The replay's extra columns, by name.
    extras: dict[str, Array] | None = None

    @property
    def action_mask(self) -> Array | None:
        """Which actions were legal, or None without masks."""
        return self.extras and self.extras.get(MASK)

    @property
    def next_action_mask(self) -> Array | None:
        """Which actions are legal after the window. Where the discount is 0, it means nothing."""
        return self.extras and self.extras.get(NEXT_MASK)

    def convert(self, function: Callable[[Any], Any]) -> "Batch":
        return Batch(*[None if field is None else map_observations(function, field) for field in self])

    def split(self, size: int) -> list["Batch"]:
        if len(self.actions) == size:
            return [self]
        return [self.convert(itemgetter(slice(first, first + size))) for first in range(0, len(self.actions), size)]

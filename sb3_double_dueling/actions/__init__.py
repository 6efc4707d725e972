"""Choosing actions, and the way from an env's action to the network's outputs and back."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from sb3_double_dueling.actions.base import Actions
from sb3_double_dueling.actions.discrete import DiscreteActions

__all__ = ["ACTION_KINDS", "Actions", "DiscreteActions", "actions_for"]

ACTION_KINDS: dict[type[spaces.Space], Callable[[Any], Actions]] = {spaces.Discrete: DiscreteActions}


def actions_for(space: spaces.Space) -> Actions:
    for space_class, kind in ACTION_KINDS.items():
        if isinstance(space, space_class):
            return kind(space)
    raise ValueError(f"DQN cannot choose among the actions {space}.")

"""Choosing actions, and the way from an env's action to the network's outputs and back."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from sb3_double_dueling.actions.base import Actions
from sb3_double_dueling.actions.discrete import DiscreteActions
from sb3_double_dueling.actions.multi import MAX_JOINT_ACTIONS, BranchingActions, multi_actions

__all__ = ["ACTION_KINDS", "MAX_JOINT_ACTIONS", "Actions", "BranchingActions", "DiscreteActions", "actions_for"]

#: Each is called with the space and ``max_joint_actions``.
ACTION_KINDS: dict[type[spaces.Space], Callable[[Any, int], Actions]] = {
    spaces.Discrete: lambda space, _: DiscreteActions(space),
    spaces.MultiDiscrete: multi_actions,
    spaces.MultiBinary: multi_actions,
}


def actions_for(space: spaces.Space, max_joint_actions: int = MAX_JOINT_ACTIONS) -> Actions:
    for space_class, kind in ACTION_KINDS.items():
        if isinstance(space, space_class):
            return kind(space, max_joint_actions)
    advice = (
        "For continuous actions use SB3's SAC or TD3, or cut each into a few levels with "
        "gymnasium.wrappers.DiscretizeAction(env, bins=5, multidiscrete=True)."
        if isinstance(space, spaces.Box)
        else "Map a MultiDiscrete space onto it with gymnasium.wrappers.TransformAction."
    )
    # The kind of error that SB3 raises for this.
    raise AssertionError(f"DQN only supports Discrete, MultiDiscrete and MultiBinary actions, not {space}. {advice}")

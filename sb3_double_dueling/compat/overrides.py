"""Telling whether the user has replaced a method, so that a shortcut around it would skip their code."""

from typing import Any

import numpy as np

from sb3_double_dueling.common.arrays import map_observations

_OWN_CODE = ("stable_baselines3.", "sb3_double_dueling.")


def is_overridden(method: Any) -> bool:
    """Whether this is anything but a method that SB3 or this package wrote."""
    try:
        return not method.__func__.__globals__["__name__"].startswith(_OWN_CODE)
    except (AttributeError, KeyError):
        return True


def uncompiled(module: Any) -> Any:
    """What ``torch.compile`` wraps, which computes the same."""
    return vars(module).get("_modules", {}).get("_orig_mod", module)


def picks_its_own_actions(policy: Any) -> bool:
    """Whether a policy does something else than take the action of highest Q, such as masking some."""
    return is_overridden(policy.predict) or is_overridden(policy._predict) or is_overridden(policy.q_net._predict)


_STEP_HOOKS = ("predict", "_sample_action", "_store_transition")


class StepWatch:
    """Tells, in the time that an env step can spare, whether any of the user's code takes part in it."""

    is_plain = False
    _seen: Any = None

    def look(self, model: Any) -> None:
        policy, buffer = model.policy, model.replay_buffer
        # Replacing an object's method gives it one more attribute.
        seen = policy, buffer, len(model.__dict__), len(policy.__dict__), len(buffer.__dict__)
        if seen != self._seen:
            hooks = [policy.obs_to_tensor, buffer.add, *(getattr(model, name) for name in _STEP_HOOKS)]
            self._seen, self.is_plain = seen, not (picks_its_own_actions(policy) or any(map(is_overridden, hooks)))


def as_batch(policy: Any, observation: Any) -> tuple[Any, bool]:
    """The policy's ``obs_to_tensor`` in NumPy: the observation with a batch axis, and whether it came with one."""
    if not is_overridden(policy.obs_to_tensor):
        space = policy.observation_space
        if _is_batch_of(space, observation):
            return observation, True
        if isinstance(observation, np.ndarray) and observation.shape == space.shape:
            return observation[None], False
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        policy.predict(observation)  # raises SB3's explanation of Gym's `reset` and its own
    tensors, is_batch = policy.obs_to_tensor(observation)
    return map_observations(lambda tensor: tensor.numpy(force=True), tensors), is_batch


def _is_batch_of(space: Any, observation: Any) -> bool:
    if isinstance(observation, np.ndarray):
        return observation.ndim > 0 and observation.shape[1:] == space.shape
    parts = getattr(space, "spaces", {})
    has_keys = isinstance(observation, dict) and observation.keys() == parts.keys()
    return has_keys and all(_is_batch_of(part, observation[key]) for key, part in parts.items())

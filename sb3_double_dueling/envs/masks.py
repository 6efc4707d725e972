"""Following which actions are legal, wherever an env says so."""

import copy
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, unwrap_vec_normalize, unwrap_vec_wrapper

from sb3_double_dueling.actions import Actions
from sb3_double_dueling.envs.single import SingleVecEnv
from sb3_double_dueling.storage.checkpoints.envs import call_on_each_env

#: The entry of an observation or an info, and the env's method.
KEY, METHOD = "action_mask", "action_masks"
_FINAL = "final_action_mask"
#: The masks for the next call of ``predict``, in a loop that is not ours and passes none: see ``zoo.masks``.
lent_masks: ContextVar[np.ndarray | None] = ContextVar("lent_masks", default=None)


def is_in_observation(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and KEY in space.spaces


def has_method(env: VecEnv) -> bool:
    with suppress(NotImplementedError):  # a VecEnv with no envs to ask
        return env.has_attr(METHOD)
    return False


def from_observations(observations: dict[str, Any], actions: Actions) -> Any:
    """A row for each observation. Of the masks that ``VecFrameStack`` has stacked, the last is the present one."""
    masks = observations[KEY].reshape(len(observations[KEY]), -1)
    return masks if masks.shape[1] % actions.mask_size else masks[:, -actions.mask_size :]


def for_predict(model: Any, observations: Any, given: Any, count: int) -> np.ndarray | None:
    """The masks that a call of ``predict`` must obey."""
    actions = model.learner.actions
    if given is not None:
        return actions.live_mask(given, count, "`action_masks`")
    if model.masks_are_observed:
        return actions.live_mask(from_observations(observations, actions), count, f"observation[{KEY!r}]")
    if not model.use_masking:
        return None
    if (lent := lent_masks.get()) is None or len(lent) != count:
        raise ValueError(
            "This model has use_masking=True, so it needs `predict(observation, action_masks=...)`. Evaluate it with "
            "sb3_contrib.common.maskable's `evaluate_policy` or `MaskableEvalCallback`: SB3's own pass no masks."
        )
    lent_masks.set(None)
    return lent


class MaskReader:
    """Holds the masks of a ``VecEnv``'s present states. Make it after a reset, and call ``step`` after each step.

    It takes them from the observation, or else from ``action_masks()``, or else from the infos.
    """

    def __init__(self, env: VecEnv, actions: Actions, observations: Any) -> None:
        self.env, self.actions = env, actions
        self.are_observed = is_in_observation(env.observation_space)
        self._asks = not self.are_observed and has_method(env)
        self._source = (
            f"observation[{KEY!r}]" if self.are_observed else f"{METHOD}()" if self._asks else f"info[{KEY!r}]"
        )
        if self.are_observed:
            _check_observed(env, actions)
        self._only_env = env.envs[0] if type(env) is SingleVecEnv else None
        self.current: Any = None
        self.step(observations, np.ones(env.num_envs, bool), [{}] * env.num_envs)

    def step(self, observations: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if self._asks:
            only = self._only_env
            masks = self.env.env_method(METHOD) if only is None else [only.get_wrapper_attr(METHOD)()]
        elif self.are_observed:
            masks = from_observations(observations, self.actions)
        else:
            masks = []
            for env, done in enumerate(dones.tolist()):
                # Where an episode has ended, the observation is the next one's first, but the info is not.
                if KEY not in (info := self.env.unwrapped.reset_infos[env] if done else infos[env]):
                    raise ValueError(
                        f"With use_masking=True the env needs an `{METHOD}()` method, an {KEY!r} in its Dict "
                        f"observation, or an {KEY!r} in the info of `reset` and of every `step`. It gave none."
                    )
                masks.append(info[KEY])
        self.previous, self.current = self.current, self.actions.live_mask(masks, len(dones), self._source)

    def keep_final_masks(self) -> None:
        """Have each env note the mask of a truncated episode's last state, before the ``VecEnv`` resets it."""
        if not self.are_observed:
            call_on_each_env(self.env, _KeepFinalMask.install, self._asks)

    def final(self, env: int, next_observations: Any, info: dict[str, Any]) -> np.ndarray | None:
        """The mask of a truncated episode's last state, or None if it cannot be had. It may allow nothing."""
        if self.are_observed:
            mask = from_observations(next_observations, self.actions)[env]
        elif _FINAL not in info and KEY not in info:
            return None
        else:
            mask = info.get(_FINAL, info.get(KEY))
        if mask is None:
            return np.zeros((1, self.actions.mask_size), bool)
        return self.actions.as_mask([mask], 1, self._source)


def _check_observed(env: VecEnv, actions: Actions) -> None:
    normalizer, stack = unwrap_vec_normalize(env), unwrap_vec_wrapper(env, VecFrameStack)
    if normalizer is not None and normalizer.norm_obs and KEY in (keys := normalizer.norm_obs_keys or ()):
        others = [key for key in keys if key != KEY]
        raise ValueError(f"VecNormalize would scale the observation's {KEY!r}. Give it norm_obs_keys={others}.")
    space: Any = (env if stack is None else stack.venv).observation_space
    hint = f"observation[{KEY!r}], which use_masking=False would ignore,"
    actions.as_mask(np.ones(space[KEY].shape), 1, hint)


class _KeepFinalMask:
    """An env's ``step``. A wrapper would hide the env's attributes from the user's ``vec_env.envs[0]``."""

    def __init__(self, env: gym.Env, asks: bool) -> None:
        self._env, self._step, self._asks = env, env.step, asks

    @classmethod
    def install(cls, env: gym.Env, asks: bool) -> None:
        if not isinstance(env.step, cls):
            env.step = cls(env, asks)  # type: ignore[method-assign]

    def __call__(self, action: Any) -> Any:
        _, _, terminated, truncated, info = result = self._step(action)
        if truncated and not terminated:
            info[_FINAL] = None
            with suppress(Exception):  # an env need not expect this question, once its game or its data is over
                info[_FINAL] = copy.deepcopy(self._env.get_wrapper_attr(METHOD)() if self._asks else info[KEY])
        return result

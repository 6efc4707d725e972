"""Acting and storing: SB3's rollout with the same hooks on the model, less what it repeats at every step."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.arrays import copy_observations
from sb3_double_dueling.compat.buffers import end_trajectories
from sb3_double_dueling.compat.overrides import StepWatch
from sb3_double_dueling.envs import stepping
from sb3_double_dueling.envs.masks import MaskReader, has_method
from sb3_double_dueling.replay import CompactReplayBuffer
from sb3_double_dueling.replay.batch import MASK, NEXT_MASK

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Collector:
    """Steps a model's envs. The model keeps the last observation, where SB3's hooks and files expect it."""

    def __init__(self) -> None:
        self._position: stepping.EnvPosition | None = None
        self.watch = StepWatch()
        self.masks: MaskReader | None = None
        self._has_looked_for_masks = False

    @contextmanager
    def starting(self, model: Any, reset: bool) -> Iterator[None]:
        """Goes around SB3's set-up, which resets the envs if it is told to, or if there is no last observation."""
        self.watch = StepWatch()
        if self.masks is not None and (self.masks.env is not model.env or not model.obeys_masks):
            self.masks = None
        lacks_masks = model.use_masking and not model.masks_are_observed and self.masks is None
        if lacks_masks or (self._position is not None and self._position.has_moved(model.env)):
            model._last_obs = None
        reset, normalizer = reset or model._last_obs is None, model.get_vec_normalize_env()
        if reset:
            end_trajectories(model.replay_buffer)
        with self.running(model), stepping.statistics_restored_on_error(normalizer):
            yield
            if reset:
                stepping.check_reset(model._last_obs, model.observation_space, normalizer, model.num_timesteps)
            self._follow_masks(model, reset)
        model._last_obs = copy_observations(model._last_obs)

    def _follow_masks(self, model: Any, reset: bool) -> None:
        if model.obeys_masks:
            if reset or self.masks is None:
                self.masks = MaskReader(model.env, model.learner.actions, model._last_obs)
                self.masks.keep_final_masks()
        elif model.use_masking is None and not self._has_looked_for_masks:
            self._has_looked_for_masks = True
            if has_method(model.env):
                warnings.warn(
                    "The env has `action_masks()`, which this model leaves unused, so it will try illegal actions. "
                    "Pass use_masking=True to obey the masks, or use_masking=False to ignore them.",
                    stacklevel=6,
                )

    @contextmanager
    def running(self, model: Any) -> Iterator[None]:
        """Notes where the envs are left. After an error they may have moved on, so they must be reset."""
        try:
            yield
        except BaseException:
            model._last_obs = None
            raise
        self._position = stepping.EnvPosition(model.env)

    @staticmethod
    def rollout(
        model: Any,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        # Callbacks read these variables by SB3's names for them.
        num_collected_steps = num_collected_episodes = 0
        continue_training, by_steps = True, train_freq.unit == TrainFrequencyUnit.STEP
        has_callback = type(callback) is not ConvertCallback or callback.callback is not None
        watch, masks = model._collector.watch, model._collector.masks
        if model.policy.training:
            model.policy.set_training_mode(False)
        callback.on_rollout_start()
        while (
            continue_training and (num_collected_steps if by_steps else num_collected_episodes) < train_freq.frequency
        ):
            watch.look(model)
            actions, buffer_actions = model._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = stepping.checked_step(
                env, model._vec_normalize_env, actions, model.num_timesteps + env.num_envs
            )
            if masks is not None:
                masks.step(new_obs, dones, infos)
            model.num_timesteps += env.num_envs
            num_collected_steps += 1
            if has_callback:
                callback.update_locals(locals())
                # SB3 drops the step at which a callback stops, and a later `learn` stores one that never happened.
                continue_training = bool(callback.on_step())

            model._update_info_buffer(infos, dones)
            model._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            model._on_step()
            for _ in filter(None, dones.tolist()):
                num_collected_episodes += 1
                model._episode_num += 1
                if model.exploration_decay is not None:
                    model._update_exploration_rate()
                if log_interval is not None and model._episode_num % log_interval == 0:
                    model.dump_logs()
        if continue_training:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    @staticmethod
    def store(
        model: Any,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store a step as it was before any ``VecNormalize``, and make its observation the last."""
        normalizer = model._vec_normalize_env
        # Copied, since an env may write its next observation into the same array.
        kept = original = copy_observations(new_obs)
        if normalizer is not None and normalizer.norm_obs:
            original = copy_observations(normalizer.old_obs)
        else:
            model._last_original_obs = model._last_obs
        if normalizer is not None:
            reward = normalizer.get_original_reward()
        next_obs = stepping.with_final_observations(original, dones, infos)
        pair: Any = (model._last_original_obs, next_obs)
        total, masks = sum(reward.tolist()), model._collector.masks
        extras: Any = ()
        unknown: Any = ()
        if masks is not None:
            following = masks.current
            if any(dones.tolist()):
                following, infos, unknown = _with_final_masks(masks, next_obs, dones, infos)
            extras = () if masks.are_observed else ({MASK: masks.previous, NEXT_MASK: following},)
        # The step has been checked, but since then a callback may have shaped its reward.
        if type(replay_buffer) is CompactReplayBuffer and model._collector.watch.is_plain and abs(total) < _FLOAT32_MAX:
            replay_buffer.add_checked(pair[0], pair[1], buffer_action, reward, dones, infos, *extras)
        else:
            if isinstance(next_obs, dict):  # SB3's Dict buffers reshape entries in place
                pair = [dict(observations) for observations in pair]
            replay_buffer.add(pair[0], pair[1], buffer_action, reward, dones, infos, *extras)
        for env in unknown:
            replay_buffer.leave_out(env)  # type: ignore[attr-defined]
        model.cumulative_reward += total
        model._last_obs, model._last_original_obs = kept, original


def _with_final_masks(
    masks: MaskReader, next_obs: Any, dones: np.ndarray, infos: list[dict[str, Any]]
) -> tuple[np.ndarray, list[dict[str, Any]], list[int]]:
    """The masks of the next observations, the infos to store, and the envs whose last mask cannot be had."""
    following, infos, unknown = masks.current.copy(), list(infos), []
    for env in np.flatnonzero(dones).tolist():
        if infos[env].get("TimeLimit.truncated"):
            if (final := masks.final(env, next_obs, infos[env])) is None:
                unknown.append(env)
            if final is not None and masks.actions.has_legal(final)[0]:
                following[env] = final[0]
            else:  # nothing to bootstrap from
                infos[env] = infos[env] | {"TimeLimit.truncated": False}
    return following, infos, unknown

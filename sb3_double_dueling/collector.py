"""Acting and storing: SB3's rollout with the same hooks on the model, less what it repeats at every step."""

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
from sb3_double_dueling.replay import CompactReplayBuffer

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Collector:
    """Steps a model's envs. The model keeps the last observation, where SB3's hooks and files expect it."""

    def __init__(self) -> None:
        self._position: stepping.EnvPosition | None = None
        self.watch = StepWatch()

    @contextmanager
    def starting(self, model: Any, reset: bool) -> Iterator[None]:
        """Goes around SB3's set-up, which resets the envs if it is told to, or if there is no last observation."""
        self.watch = StepWatch()
        if self._position is not None and self._position.has_moved(model.env):
            model._last_obs = None
        reset, normalizer = reset or model._last_obs is None, model.get_vec_normalize_env()
        if reset:
            end_trajectories(model.replay_buffer)
        with self.running(model), stepping.statistics_restored_on_error(normalizer):
            yield
            if reset:
                stepping.check_reset(model._last_obs, model.observation_space, normalizer, model.num_timesteps)
        model._last_obs = copy_observations(model._last_obs)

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
        if model.policy.training:
            model.policy.set_training_mode(False)
        callback.on_rollout_start()
        while (
            continue_training and (num_collected_steps if by_steps else num_collected_episodes) < train_freq.frequency
        ):
            model._collector.watch.look(model)
            actions, buffer_actions = model._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = stepping.checked_step(
                env, model._vec_normalize_env, actions, model.num_timesteps + env.num_envs
            )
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
        total = sum(reward.tolist())
        # The step has been checked, but since then a callback may have shaped its reward.
        if type(replay_buffer) is CompactReplayBuffer and model._collector.watch.is_plain and abs(total) < _FLOAT32_MAX:
            replay_buffer.add_checked(pair[0], pair[1], buffer_action, reward, dones, infos)
        else:
            if isinstance(next_obs, dict):  # SB3's Dict buffers reshape entries in place
                pair = [dict(observations) for observations in pair]
            replay_buffer.add(pair[0], pair[1], buffer_action, reward, dones, infos)
        model.cumulative_reward += total
        model._last_obs, model._last_original_obs = kept, original

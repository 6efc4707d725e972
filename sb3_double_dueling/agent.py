"""Acting and storing: SB3's training loop with the same hooks, less what it repeats at every step."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule, polyak_update
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.dqn.policies import QNetwork as StockQNetwork

from sb3_double_dueling import guards, stepping
from sb3_double_dueling.exploration import epsilon_greedy, from_indices, random_actions
from sb3_double_dueling.model import Model, uncompiled
from sb3_double_dueling.networks import QNetwork
from sb3_double_dueling.observations import copy_observations, map_observations, n_samples
from sb3_double_dueling.options import check_options, check_precision
from sb3_double_dueling.replay import CompactReplayBuffer, foreign

SelfAgent = TypeVar("SelfAgent", bound="Agent")
Observation = np.ndarray | dict[str, np.ndarray]
#: By then the replay knows how many new frames a step really brings.
_STEPS_TO_MEASURE_REPLAY = 1000


class Agent(Model):
    """Everything of ``learn`` and ``predict`` but the update itself."""

    _last_obs: Any
    _last_original_obs: Any
    _acting_stream = "evaluation"
    _acts_plainly = False
    _env_position: stepping.EnvPosition | None = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_acting_stream", "_acts_plainly", "_env_position"]

    def predict_q(self, observation: Observation) -> np.ndarray:
        """Q-values of shape ``(n_actions,)``, or ``(batch, n_actions)`` for a batch. Takes what ``predict`` takes."""
        observations, is_batch = self._as_batch(observation)
        q_values = self._acting_engine().predict(observations)
        return q_values if is_batch else q_values[0]

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but each observation explores on its own, and training's random streams are left alone."""
        observations, is_batch = self._as_batch(observation)

        def greedy() -> np.ndarray:
            nonlocal state
            if self._policy_takes_argmax():
                return self._argmax(observations)
            actions, state = self.policy.predict(observation, state, episode_start, deterministic)
            return actions.reshape(-1).astype(self.action_space.dtype, copy=False)

        if deterministic:
            actions = greedy()
        else:
            stream = self._streams[self._acting_stream]
            actions = epsilon_greedy(greedy, self.exploration_rate, self.action_space, n_samples(observations), stream)
        return (actions if is_batch else actions.squeeze(0)), state

    def _argmax(self, observations: Observation) -> np.ndarray:
        return from_indices(self.action_space, self._acting_engine().predict(observations).argmax(1))

    def _policy_takes_argmax(self) -> bool:
        """False for a policy that picks actions its own way, to mask some for instance."""
        policy, network = type(self._policy), type(uncompiled(self.policy.q_net))
        return (
            policy.predict is DQNPolicy.predict
            and policy._predict is DQNPolicy._predict
            and network._predict in (StockQNetwork._predict, QNetwork._predict)
            and vars(self._policy).keys().isdisjoint(("predict", "_predict"))
        )

    def _as_batch(self, observation: Any) -> tuple[Observation, bool]:
        """The observation with a batch axis, and whether it came with one."""
        shape = self.observation_space.shape
        if isinstance(observation, np.ndarray) and type(self._policy).obs_to_tensor is DQNPolicy.obs_to_tensor:
            if observation.shape == shape:
                return observation[None], False
            if observation.shape[1:] == shape:
                return observation, True
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            # This raises SB3's explanation of Gym's `reset` and its own.
            self.policy.predict(observation)  # type: ignore[arg-type]
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        return map_observations(lambda tensor: tensor.numpy(force=True), tensors), is_batch

    def learn(
        self: SelfAgent,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfAgent:
        """As in SB3. ``tb_log_name`` is the class's name by default."""
        tb_log_name = type(self).__name__ if tb_log_name is None else tb_log_name
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        # SB3 tells no callback when `learn` raises. They find `on_exit` in their locals, for their clean-up.
        with ExitStack() as on_exit:
            callback.on_training_start(locals(), globals())
            with self._resetting_envs_after_an_error():
                self._alternate(total_timesteps, callback, log_interval)
            self._env_position = stepping.EnvPosition(self.env)  # type: ignore[arg-type]
            callback.on_training_end()
        return self

    @contextmanager
    def _resetting_envs_after_an_error(self) -> Iterator[None]:
        """The envs may have moved on from the last observation, so a later ``learn`` must not start from it."""
        try:
            yield
        except BaseException:
            self._last_obs = None
            raise

    def _alternate(self, total_timesteps: int, callback: BaseCallback, log_interval: int) -> None:
        """Collect and train in turn."""
        self._acts_plainly = (
            type(self).predict is Agent.predict
            and type(self._policy).obs_to_tensor is DQNPolicy.obs_to_tensor
            and self._policy_takes_argmax()
        )
        # A model that goes on without its replay refills it first, acting with the policy that it has.
        buffer, first_step = self.replay_buffer, self.num_timesteps
        missing = 0 if buffer.full or not first_step else self.learning_starts - buffer.size() * buffer.n_envs
        refilled_at, can_sample = first_step + missing, False
        memory_check_at: float = first_step + _STEPS_TO_MEASURE_REPLAY
        while self.num_timesteps < total_timesteps:
            rollout = self.collect_rollouts(
                self.env,  # type: ignore[arg-type]
                train_freq=self.train_freq,  # type: ignore[arg-type]
                action_noise=self.action_noise,
                callback=callback,
                learning_starts=self.learning_starts,
                replay_buffer=self.replay_buffer,
                log_interval=log_interval,
            )
            if not rollout.continue_training:
                break
            if self.num_timesteps >= memory_check_at:
                guards.check_replay_fits(self.replay_buffer, total_timesteps - self.num_timesteps)
                memory_check_at = math.inf
            gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
            if self.num_timesteps > max(self.learning_starts, refilled_at) and gradient_steps > 0:
                can_sample = can_sample or foreign.can_sample(self.replay_buffer)
                if can_sample:
                    self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)

    def _prepare_to_learn(self) -> None:
        """Check what may have changed since construction, and compile before the clock of ``time/fps`` starts."""
        assert self.env is not None, "You must set the environment before calling learn()"
        check_options(self)
        check_precision(self.precision, self.device)
        self._configure_replay()
        if self.engine.name != "dense" or self.precision != "fp32":
            self._choose_engine()  # what stood in the dense engine's way may be gone
        self.engine.warm_up()
        if isinstance(self.replay_buffer, CompactReplayBuffer):
            self.replay_buffer.warm_up()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._prepare_to_learn()
        guards.check_replay_fits(self.replay_buffer, total_timesteps)
        assert self.env is not None
        if self._env_position is not None and self._env_position.has_moved(self.env):
            self._last_obs = None
        resets_envs = reset_num_timesteps or self._last_obs is None
        if reset_num_timesteps or self.num_timesteps == 0 or not self._schedule_steps:
            self._schedule_steps = total_timesteps + (0 if reset_num_timesteps else self.num_timesteps)
        if reset_num_timesteps:
            self.cumulative_reward = 0.0
        if resets_envs:
            foreign.end_trajectories(self.replay_buffer)
        # The class in between would mark the last transition as terminal under `optimize_memory_usage`.
        base = BaseAlgorithm if isinstance(self.replay_buffer, CompactReplayBuffer) else DQN
        with self._resetting_envs_after_an_error(), stepping.statistics_restored_on_error(self._vec_normalize_env):
            result = base._setup_learn(self, total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
            if resets_envs:
                stepping.check_reset(
                    self._last_obs, self.observation_space, self._vec_normalize_env, self.num_timesteps
                )
        self._last_obs = copy_observations(self._last_obs)
        self._update_exploration_rate()
        return result

    def collect_rollouts(
        self,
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
        if self.policy.training:
            self.policy.set_training_mode(False)
        callback.on_rollout_start()
        while (
            continue_training and (num_collected_steps if by_steps else num_collected_episodes) < train_freq.frequency
        ):
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = stepping.checked_step(
                env, self._vec_normalize_env, actions, self.num_timesteps + env.num_envs
            )
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            callback.update_locals(locals())
            # SB3 drops the step at which a callback stops, and a later `learn` then stores one that never happened.
            continue_training = bool(callback.on_step())

            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for _ in filter(None, dones.tolist()):
                num_collected_episodes += 1
                self._episode_num += 1
                self._update_exploration_rate()
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        if continue_training:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the envs, and the same counted from 0 for the replay."""
        space = self.action_space
        stream = self._streams["exploration"]
        if self.num_timesteps < learning_starts:
            actions = random_actions(space, n_envs, stream)
        elif self._acts_plainly and "predict" not in self.__dict__:
            actions = epsilon_greedy(lambda: self._argmax(self._last_obs), self.exploration_rate, space, n_envs, stream)
        else:  # the user's own `predict`, or policy
            self._acting_stream = "exploration"
            try:
                actions = self.predict(self._last_obs, deterministic=False)[0]
            finally:
                self._acting_stream = "evaluation"
        return actions, actions.astype(np.int64) - int(space.start) if space.start else actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        normalizer = self._vec_normalize_env
        # Copied, since an env may write its next observation into the same array.
        kept = original = copy_observations(new_obs)
        if normalizer is not None and normalizer.norm_obs:
            original = copy_observations(normalizer.old_obs)
        else:
            self._last_original_obs = self._last_obs
        if normalizer is not None:
            reward = normalizer.get_original_reward()
        next_obs = stepping.with_final_observations(original, dones, infos)
        pair: Any = (self._last_original_obs, next_obs)
        if isinstance(next_obs, dict):  # SB3's Dict buffers reshape entries in place
            pair = [dict(observations) for observations in pair]
        replay_buffer.add(pair[0], pair[1], buffer_action, reward, dones, infos)
        self.cumulative_reward += sum(reward.tolist())
        self._last_obs, self._last_original_obs = kept, original

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot, and a linear learning rate would then turn negative.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self.engine.update_target(self.tau)
            if self.batch_norm_stats:
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        self._update_exploration_rate()

    def _update_exploration_rate(self) -> None:
        settings = initial, final, fraction = self._exploration_settings()
        if self.exploration_schedule is not self._built_schedules["exploration_schedule"]:  # the user's own
            rate = self.exploration_schedule(max(1 - self.num_timesteps / max(self._total_timesteps, 1), 0.0))
        elif self.exploration_decay is not None:
            rate = max(final, initial * self.exploration_decay**self._episode_num)
        else:
            if settings != self._linear_settings:
                self._linear_settings = settings
                self.exploration_schedule = self._built_schedules["exploration_schedule"] = LinearSchedule(*settings)
            rate = self.exploration_schedule(1 - self._schedule_progress()) if fraction > 0 else final
        self.exploration_rate = rate
        self.logger.record("rollout/exploration_rate", rate)

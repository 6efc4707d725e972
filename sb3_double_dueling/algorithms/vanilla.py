"""DQN, as SB3's methods on top of the learner, the collector and the replay. The other variants subclass it."""

import copy
import inspect
import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.save_util import save_to_pkl
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import get_device
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling.actions import MAX_JOINT_ACTIONS, actions_for
from sb3_double_dueling.algorithms import options
from sb3_double_dueling.algorithms.schedules import Schedules
from sb3_double_dueling.collector import Collector
from sb3_double_dueling.common.arrays import Array, n_samples
from sb3_double_dueling.common.counts import as_count
from sb3_double_dueling.compat import buffers, loading
from sb3_double_dueling.compat.base import OffPolicyBase
from sb3_double_dueling.compat.overrides import as_batch, picks_its_own_actions
from sb3_double_dueling.engines import Engine, EngineRequest
from sb3_double_dueling.envs import masks
from sb3_double_dueling.learner import STATISTICS, DivergenceError, Learner, Networks, steps_a_target, updates_a_target
from sb3_double_dueling.learning_rule import LOSSES, Munchausen
from sb3_double_dueling.networks.extractors import ScaledExtractor
from sb3_double_dueling.networks.noisy import noise_from
from sb3_double_dueling.offline.learning import learn_offline
from sb3_double_dueling.offline.storing import add_transitions
from sb3_double_dueling.policies import choose_policy
from sb3_double_dueling.replay import Batch, CompactReplayBuffer, memory
from sb3_double_dueling.replay.batch import MASK, NEXT_MASK
from sb3_double_dueling.replay.sampling import draw_batches
from sb3_double_dueling.storage import saved_files
from sb3_double_dueling.storage.saved_files import File

Observation = np.ndarray | dict[str, np.ndarray]
_LOG_KEYS = [f"train/{name}" for name in STATISTICS]
_ROWS_FOR_SCALES = 2048
_STREAMS = ("exploration", "replay", "evaluation", "noise")
_UNSAVED = ("_learner", "_collector", "_schedules", "_picks_device", "_acting", "_is_collecting", "update_statistics")


class VanillaDQN(DQN, OffPolicyBase):
    """SB3's ``DQN`` on the engine and with the logs of the other variants: the control in a comparison.

    It takes all of ``DQN``'s arguments, and:

    :param loss: ``"huber"`` or ``"mse"``
    :param exploration_decay: multiply epsilon by this after each episode, instead of the linear schedule
    :param layer_norm: put a LayerNorm between each hidden Linear layer and its activation
    :param pixel_norm: the same for each convolution, over the channels of a pixel. None follows ``layer_norm``
    :param scale_observations: standardize the features that exceed 10, by the replay as it is at the first update
    :param prioritized_replay: sample transitions in proportion to their TD error
    :param prioritized_replay_alpha: the exponent on priorities; 0 is uniform
    :param prioritized_replay_beta: the first exponent on importance weights, which rises to 1 over the run
    :param use_masking: True takes action masks from wherever the env gives them, and False ignores them. None uses
        a mask that is in the observation
    :param max_joint_actions: up to this many combinations of a ``MultiDiscrete`` or ``MultiBinary`` action each get
        an output. With more, the network branches
    :param head: what the network gives for each action; ``"scalar"`` is its Q-value. ``"quantile"`` is the
        distribution of the return as ``n_quantiles`` quantiles, and ``"categorical"`` as the probabilities of
        ``n_atoms`` returns across ``value_range``, which widens if returns fall outside it
    :param noisy: explore with noisy layers, in place of epsilon
    :param munchausen: add the scaled log-policy to the reward, and bootstrap from a softmax policy
    :param munchausen_temperature: of that softmax
    :param munchausen_scale: the factor on the log-policy
    :param precision: ``"fp32"``, or ``"bf16"`` for the network's passes; weights and targets stay float32
    :param engine: ``"dense"``, ``"torch"``, or ``"auto"`` for the dense engine where it can run
    """

    #: Whether the policy must be a dueling one.
    dueling: ClassVar[bool] = False
    replay_buffer: Any
    _last_obs: Any
    _learner: Learner | None

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        *args: Any,
        loss: str = "huber",
        exploration_decay: float | None = None,
        layer_norm: bool = False,
        pixel_norm: bool | None = None,
        scale_observations: bool = False,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta: float = 0.4,
        use_masking: bool | None = None,
        max_joint_actions: int = MAX_JOINT_ACTIONS,
        head: str = "scalar",
        noisy: bool = False,
        munchausen: bool = False,
        munchausen_temperature: float = 0.03,
        munchausen_scale: float = 0.9,
        precision: str = "fp32",
        engine: str = "auto",
        **kwargs: Any,
    ) -> None:
        options.refuse_unknown(type(self), kwargs)
        self.loss = loss
        self.exploration_decay = exploration_decay
        self.layer_norm = layer_norm
        self.pixel_norm = layer_norm if pixel_norm is None else pixel_norm
        self.scale_observations = scale_observations
        self.prioritized_replay = prioritized_replay
        self.prioritized_replay_alpha = prioritized_replay_alpha
        self.prioritized_replay_beta = prioritized_replay_beta
        self.use_masking = use_masking
        self.max_joint_actions = max_joint_actions
        self.head = head
        self.noisy = noisy
        self.munchausen = munchausen
        self.munchausen_temperature = munchausen_temperature
        self.munchausen_scale = munchausen_scale
        self.precision = precision
        self.engine = engine
        for name, default in options.head_options().items():
            setattr(self, name, kwargs.pop(name, default))
        #: The sum of the rewards that the envs have returned, before any VecNormalize.
        self.cumulative_reward = 0.0
        #: A row for each update of the latest ``train``: mean target Q, mean Q, mean absolute TD error, loss.
        self.update_statistics = np.empty((0, len(STATISTICS)))
        #: Exploration, replay, evaluation and noisy layers each draw from their own, so that none can change another.
        self._streams: dict[str, np.random.Generator] = {}
        #: The planned length of the run that began the schedules of epsilon and beta.
        self._schedule_steps = 0
        #: Schedules that the user had assigned when the model was saved. SB3 would replace them on loading.
        self._assigned_schedules: list[str] = []
        self._has_scales = self._has_learned_offline = False
        #: Above 0 only inside ``learn_offline``.
        self._conservative_weight = 0.0
        self._collector, self._is_collecting, self._acting = Collector(), False, "evaluation"
        given = dict(zip(list(inspect.signature(DQN).parameters)[2:], args, strict=False)) | kwargs
        self._picks_device = given.get("device", "auto") == "auto"
        super().__init__(policy, env, *args, **kwargs)  # type: ignore[arg-type]

    @classmethod
    @cache
    def _constructor_arguments(cls) -> dict[str, Any]:
        constructors = [base.__init__ for base in reversed(cls.__mro__) if issubclass(base, DQN)]
        parameters = [p for init in constructors for p in list(inspect.signature(init).parameters.values())[1:]]
        return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @classmethod
    def arguments(cls) -> dict[str, Any]:
        """The constructor's named arguments, SB3's and the heads' included, with their defaults."""
        return cls._constructor_arguments() | options.head_options()

    # Learning

    def compute_target(self, batch: Batch, networks: Networks) -> Array:
        """The TD target of each transition. Override this for another target; it then receives torch tensors."""
        target = networks.target(batch.next_observations)
        return networks.td_target(batch, selector=target, evaluator=target)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make updates from the replay. Outside ``learn`` they also move the target network, at its usual pace."""
        if gradient_steps < 1:
            return
        self._configure_replay()
        if self.scale_observations and not self._has_scales:
            self._fit_scales()
        learner, loss, updates = self.learner, LOSSES[self.loss], []
        engine, beta = learner.ready(), self._schedules.beta(self) if self.prioritized_replay else 1.0
        self._update_learning_rate(learner.policy.optimizer)
        if not self._is_collecting:
            gradient_steps, batch_size = as_count("gradient_steps", gradient_steps), as_count("batch_size", batch_size)
            period = updates_a_target(self.target_update_interval, self.n_envs, self.train_freq, self.gradient_steps)  # type: ignore[arg-type]
        source = self._streams["replay"], engine.adopt_batch, self._vec_normalize_env, self.gamma, beta
        noise = self._streams["noise"] if self.noisy else None
        munchausen = Munchausen(self.munchausen_temperature, self.munchausen_scale) if self.munchausen else None
        for batch, positions in draw_batches(self.replay_buffer, gradient_steps, batch_size, *source):
            if self._space_has_masks and self.masks_are_observed:
                batch = self._with_observed_masks(batch)
            targets = learner.targets(self.compute_target, batch, munchausen, noise)
            with noise_from(noise, learner.policy):
                updates.append(learner.step(batch, targets, loss, self.max_grad_norm, self._conservative_weight))
            if positions is not None:
                self.replay_buffer.priorities.update(positions, engine.to_numpy(updates[-1].priority))
            if not self._is_collecting and (self._n_updates + len(updates)) % period == 0:
                engine.update_target(self.tau)
        self._record(learner.statistics(updates), beta)

    def _fit_scales(self) -> None:
        # Weights that came through `set_parameters` have brought their own scales.
        if unfitted := [part for part in self.policy.modules() if type(part) is ScaledExtractor and not part.is_fitted]:
            source = np.random.default_rng(0), lambda batch: batch, self._vec_normalize_env, self.gamma, 1.0
            batch, _ = next(draw_batches(self.replay_buffer, 1, _ROWS_FOR_SCALES, *source))
            for extractor in unfitted:
                extractor.fit(batch.observations, self.policy.normalize_images)
        self._has_scales = True

    def _with_observed_masks(self, batch: Batch) -> Batch:
        actions, pairs = self.learner.actions, ((MASK, batch.observations), (NEXT_MASK, batch.next_observations))
        found = {name: masks.from_observations(observations, actions) != 0 for name, observations in pairs}
        return batch._replace(extras=(batch.extras or {}) | found)

    def _record(self, statistics: np.ndarray, beta: float) -> None:
        self._n_updates += len(statistics)
        self.update_statistics = statistics
        record, means = self._logger.record, (statistics[0] if len(statistics) == 1 else statistics.mean(0)).tolist()
        if not math.isfinite(sum(means)):
            raise DivergenceError(
                f"Learning has diverged by step {self.num_timesteps}: the Q-values or the loss are no longer finite. "
                "Try a lower learning_rate, a max_grad_norm, or smaller rewards and observations."
            )
        record("train/n_updates", self._n_updates, "tensorboard")
        for key, mean in zip(_LOG_KEYS, means, strict=True):
            record(key, mean)
        if self.prioritized_replay:
            record("train/prioritized_replay_beta", beta)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. ``tb_log_name`` is the class's name by default."""
        tb_log_name = type(self).__name__ if tb_log_name is None else tb_log_name
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        # SB3 tells no callback when `learn` raises. They find `on_exit` in their locals, for their clean-up.
        with ExitStack() as on_exit:
            self._is_collecting = True
            on_exit.callback(setattr, self, "_is_collecting", False)
            callback.on_training_start(locals(), globals())
            with self._collector.running(self):
                self._collect_and_train(total_timesteps, callback, log_interval)
            callback.on_training_end()
        return self

    def add_transitions(self, data: Any) -> Self:
        """Add logged steps to the replay, in their order. If a row is bad, raise ValueError and store nothing.

        :param data: a mapping or an ``.npz`` file of ``observations``, ``actions``, ``rewards``,
            ``next_observations``, ``terminations`` and ``truncations``, or a Minari dataset. With ``use_masking``,
            ``action_masks`` and ``next_action_masks`` too
        """
        add_transitions(self, data)
        return self

    def learn_offline(
        self,
        n_updates: int,
        callback: MaybeCallback = None,
        conservative_weight: float = 1.0,
        log_interval: int | None = 1000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Learn from the replay alone. Each update counts as one step, and the other arguments are those of ``learn``.

        :param conservative_weight: the factor on the penalty of conservative Q-learning; 0 leaves plain updates
        :param log_interval: the updates between two logs
        """
        logging = log_interval, type(self).__name__ if tb_log_name is None else tb_log_name
        learn_offline(self, n_updates, callback, conservative_weight, *logging, reset_num_timesteps, progress_bar)
        return self

    def _collect_and_train(self, total_timesteps: int, callback: BaseCallback, log_interval: int) -> None:
        # A model that goes on without its replay refills it first, acting with the policy that it has.
        buffer, first_step = self.replay_buffer, self.num_timesteps
        is_fresh = not (first_step or self._has_learned_offline)
        missing = 0 if buffer.full or is_fresh else self.learning_starts - buffer.size() * buffer.n_envs
        refilled_at, can_sample = first_step + missing, False
        memory_check_at: float = first_step + memory.STEPS_TO_MEASURE
        while self.num_timesteps < total_timesteps:
            learning_starts = 0 if self._has_learned_offline else self.learning_starts
            rollout = self.collect_rollouts(
                self.env,  # type: ignore[arg-type]
                train_freq=self.train_freq,  # type: ignore[arg-type]
                action_noise=self.action_noise,
                callback=callback,
                learning_starts=learning_starts,
                replay_buffer=self.replay_buffer,
                log_interval=log_interval,
            )
            if not rollout.continue_training:
                break
            if self.num_timesteps >= memory_check_at:
                memory.check_replay_fits(self.replay_buffer, total_timesteps - self.num_timesteps)
                memory_check_at = math.inf
            gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
            if self.num_timesteps > max(learning_starts, refilled_at) and gradient_steps > 0:
                can_sample = can_sample or buffers.can_sample(self.replay_buffer)
                if can_sample:
                    self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)

    def _prepare_to_learn(self) -> None:
        """Check what may have changed since construction, and compile before the clock of ``time/fps`` starts."""
        options.check_options(self)
        options.check_network(self)
        options.check_precision(self.precision, self.device)
        self._configure_replay()
        if MASK in getattr(self.replay_buffer, "extras", ()) and self.replay_buffer.size() and not self.use_masking:
            raise ValueError("The replay holds masks. Set use_masking=True, or empty it with `replay_buffer.reset()`.")
        if self.engine.name != "dense":
            self.learner.choose_engine()  # what stood in the dense engine's way may be gone
        self.learner.warm_up()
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
        assert self.env is not None, "You must set the environment before calling learn()"
        self._prepare_to_learn()
        memory.check_replay_fits(self.replay_buffer, total_timesteps)
        self._begin_schedules(total_timesteps, reset_num_timesteps)
        with self._collector.starting(self, reset_num_timesteps):
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._update_exploration_rate()
        return result

    def _begin_schedules(self, n_steps: int, reset: bool) -> None:
        if reset or self.num_timesteps == 0 or not self._schedule_steps:
            self._schedule_steps = n_steps + (0 if reset else self.num_timesteps)
        if reset:
            self.cumulative_reward = 0.0

    # Acting

    collect_rollouts: Any = Collector.rollout
    _store_transition: Any = Collector.store

    def _on_step(self) -> None:
        self._n_calls += 1
        self._is_collecting = True  # also in a loop of the user's own
        if self._n_calls % steps_a_target(self.target_update_interval, self.n_envs) == 0:
            self.engine.update_target(self.tau)
        self._update_exploration_rate()

    def _update_exploration_rate(self) -> None:
        self.exploration_rate = rate = self._schedules.epsilon(self)
        self._logger.record("rollout/exploration_rate", rate)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the envs, and the same counted from 0 for the replay."""
        learner, reader = self.learner, self._collector.masks
        actions, stream, mask = (
            learner.actions,
            self._streams["exploration"],
            None if reader is None else reader.current,
        )
        if self.num_timesteps < learning_starts:
            indices = actions.random(n_envs, stream, mask)
            return actions.to_env(indices), indices
        if self._collector.watch.is_plain and not self.noisy:
            indices = actions.epsilon_greedy(
                lambda: actions.greedy(learner.q_values(self._last_obs), mask),
                self.exploration_rate,
                n_envs,
                stream,
                mask,
            )
            return actions.to_env(indices), indices
        self._acting = "exploration"
        given: Any = {} if reader is None or reader.are_observed else {"action_masks": mask}
        try:
            chosen = self.predict(self._last_obs, deterministic=False, **given)[0]
        finally:
            self._acting = "evaluation"
        return chosen, actions.from_env(chosen)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but each observation explores on its own, and training's random streams are left alone.

        :param action_masks: as in sb3-contrib: for each observation, True where an action is legal
        """
        learner = self.learner
        actions, (observations, is_batch) = learner.actions, as_batch(self.policy, observation)
        count = n_samples(observations)
        mask = masks.for_predict(self, observations, action_masks, count)

        def greedy() -> np.ndarray:
            nonlocal state
            if not picks_its_own_actions(self.policy):
                return actions.greedy(learner.q_values(observations), mask)
            chosen, state = self.policy.predict(observation, state, episode_start, deterministic)
            indices = actions.from_env(chosen.reshape(-1, *actions.space.shape))
            if mask is not None and (illegal := ~actions.are_legal(indices, mask)).any():
                indices[illegal] = actions.greedy(learner.q_values(observations), mask)[illegal]
            return indices

        if deterministic:
            indices = greedy()
        else:
            stream = self._streams[self._acting]
            noise = None if not self.noisy else stream if self._acting == "evaluation" else self._streams["noise"]
            with noise_from(noise, self.policy):
                indices = actions.epsilon_greedy(greedy, self.exploration_rate, count, stream, mask)
        chosen = actions.to_env(indices)
        return (chosen if is_batch else chosen.squeeze(0)), state

    def predict_q(self, observation: Observation) -> np.ndarray:
        """Q-values of shape ``(n_actions,)``, or ``(batch, n_actions)`` for a batch. Takes what ``predict`` takes."""
        observations, is_batch = as_batch(self.policy, observation)
        q_values = self.learner.q_values(observations)
        return q_values if is_batch else q_values[0]

    def predict_distribution(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """For each action, returns in rising order and their probabilities. Both have one more axis than Q."""
        observations, is_batch = as_batch(self.policy, observation)
        outputs = self.learner.outputs(observations)
        return self.learner.head.distribution(outputs if is_batch else outputs[0])

    @property
    def obeys_masks(self) -> bool:
        return self._space_has_masks if self.use_masking is None else bool(self.use_masking)

    @property
    def masks_are_observed(self) -> bool:
        """Whether the model obeys an ``action_mask`` in its observations, and so needs no other."""
        return self._space_has_masks and self.obeys_masks

    # Building

    @property
    def learner(self) -> Learner:
        """The learner for the policy, actions and engine that the model has now."""
        learner, request = self._learner, (vars(self)["engine"], self.precision)
        if (
            learner is None
            or learner.policy is not self.policy
            or learner.actions.space is not self.action_space
            or learner.request != request
        ):
            actions = actions_for(self.action_space, self.max_joint_actions)
            learner = self._learner = Learner(self.policy, actions, EngineRequest(*request))
        return learner

    @property
    def engine(self) -> Engine:
        """What runs the network. Its ``name`` is "dense" or "torch", and a torch engine has the ``reason`` why."""
        return self.learner.ready()

    @engine.setter
    def engine(self, name: str) -> None:
        vars(self)["engine"] = name  # where SB3 saves and loads an option

    def _setup_model(self) -> None:
        # Here rather than in the constructor, since `load` sets attributes without it.
        options.check_options(self)
        if self.env is not None:
            options.check_precision(self.precision, get_device("auto") if self._picks_device else self.device)
        self.format_version, self.variant = saved_files.MODEL_FORMAT_VERSION, type(self).__name__
        self.policy_kwargs = self.policy_kwargs | options.network_options(self)
        self.policy_class = choose_policy(self)
        self._space_has_masks = masks.is_in_observation(self.observation_space)
        self._replay_class_given = self.replay_buffer_class is not None
        if self._picks_device and (gpu := get_device("auto")).type != "cpu":
            buffer, self.device = self.replay_buffer, th.device("cpu")
            self._build()
            if vars(self)["engine"] != "dense" and not self.engine.beats_gpu(self.batch_size):
                self.replay_buffer, self.device = buffer, gpu
                self._build()
            elif self.verbose >= 1:
                print("Using the CPU, whose dense engine suits a network this small. device='cuda' overrides that.")
        else:
            self._build()
        if vars(self)["engine"] == "dense":
            self.learner.ready()  # to refuse at once

    def _build(self) -> None:
        streams = self._streams or _make_streams(self.seed)
        assigned = {name: vars(self)[name] for name in self._assigned_schedules if name in vars(self)}
        super()._setup_model()
        options.check_network(self)
        self._streams = streams  # SB3 has just seeded them again, but a loaded model's must go on
        self._schedules, self._learner = Schedules(self), None
        vars(self).update(assigned)
        self._configure_replay()

    def _configure_replay(self) -> None:
        """Pass on the model's current options to its buffer."""
        buffer = self.replay_buffer
        if isinstance(buffer, CompactReplayBuffer):
            if "n_steps" not in self.replay_buffer_kwargs:
                buffer.n_steps, buffer.gamma = self.n_steps, self.gamma
            buffer.prioritize(self.prioritized_replay_alpha if self.prioritized_replay else None)
        if self.prioritized_replay and not buffers.is_compact(buffer):
            raise ValueError(f"`prioritized_replay` needs the default replay buffer, not {type(buffer).__name__}.")
        if self.use_masking and not self._space_has_masks:
            buffers.require_masks(buffer)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._streams = _make_streams(seed)

    # Saving and loading

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_UNSAVED, "_space_has_masks", "_conservative_weight"]

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but a failed or killed save leaves the old file intact, and diverged weights are refused."""
        if not all(np.isfinite(weights.float().numpy(force=True)).all() for weights in self.policy.parameters()):
            raise DivergenceError("Learning has diverged: the weights are not finite, so they were not saved.")
        options.check_network(self)
        saved = copy.copy(self)
        saved._assigned_schedules = self._schedules.assigned(self)
        # The same meanings, in values that stock DQN can load and train with.
        saved.max_grad_norm = self.max_grad_norm or math.inf
        saved.optimize_memory_usage = self.optimize_memory_usage and self._replay_class_given
        with saved_files.writing(path, "zip") as file:
            DQN.save(saved, file, exclude, include)

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3. It also opens stock ``DQN``'s files. Loading runs pickle, so trust the file's source."""
        with saved_files.reading(path, "zip", "an SB3 model") as file:
            saved, objects = saved_files.describe_model(file, custom_objects)
            options.refuse_unknown(cls, kwargs.keys() - saved.keys())
            loading.check_network(cls, saved, kwargs, options.network_defaults())
            kwargs = loading.attributes_on_loading(saved, kwargs, replaced={*kwargs, *(custom_objects or ())})
            if device == "auto":  # reading the weights into a GPU would start it, whichever device is picked
                device, kwargs = "cpu", kwargs | {"_picks_device": True}
            return super().load(file, env, device, objects, print_system_info, force_reset, **kwargs)

    def save_replay_buffer(self, path: File) -> None:
        """As in SB3, but a failed or killed save leaves the old file intact."""
        with saved_files.writing(path, "pkl") as file:
            save_to_pkl(file, self.replay_buffer, self.verbose)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """As in SB3. One of SB3's own buffers is converted, unless ``replay_buffer_class`` asks for it."""
        buffer = buffers.fitted_to(self, saved_files.read_replay(path), truncate_last_traj)
        if self.use_masking and not self._space_has_masks:
            buffers.require_masks(buffer)  # before it replaces the present one
        self.replay_buffer = buffer
        self._configure_replay()


def _make_streams(seed: int | None) -> dict[str, np.random.Generator]:
    """Without a seed they follow NumPy's global generator, as SB3's draws do."""
    root = np.random.default_rng(np.random.randint(2**32, dtype=np.int64) if seed is None else seed)
    return dict(zip(_STREAMS, root.spawn(len(_STREAMS)), strict=True))

"""What the zoo's ExperimentManager does differently for the four variants."""

import glob
import os
import sys
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from pprint import pprint
from typing import Any

import yaml
from filelock import BaseFileLock
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import ProgressBarCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.algorithms.options import network_defaults
from sb3_double_dueling.algorithms.variants import VARIANTS
from sb3_double_dueling.callbacks.checkpoint import ResumeCheckpointCallback
from sb3_double_dueling.callbacks.overestimation import OverestimationCallback
from sb3_double_dueling.callbacks.target_q import TargetQCallback
from sb3_double_dueling.common import shell
from sb3_double_dueling.common.counts import as_count, refuse_ambiguous_count
from sb3_double_dueling.envs.episodes import MAX_EPISODES
from sb3_double_dueling.envs.masks import has_method, is_in_observation
from sb3_double_dueling.storage.checkpoints import load_checkpoint
from sb3_double_dueling.storage.files import atomic_write, remove_partial_files
from sb3_double_dueling.storage.locks import take_lock
from sb3_double_dueling.zoo.evaluation import CappedEpisodes, EvalCallback, save_statistics
from sb3_double_dueling.zoo.full_disk import keep_logger_from_raising, keep_monitors_from_raising
from sb3_double_dueling.zoo.hyperparams import read_block, resolve_conf_file
from sb3_double_dueling.zoo.masks import LendMasks, with_lending, without_lending
from sb3_double_dueling.zoo.observations import policy_for
from sb3_double_dueling.zoo.settings import MAX_ENVS, clean_settings, setting_defaults, without_empty

RUN_FILE = "resume.yml"
RUN_FILE_VERSION = 1
_OWN_FILES = (
    *(RUN_FILE, "vecnormalize.pkl", "replay_buffer.pkl", "best_model.zip"),
    *("evaluations.npz", "target_q.csv", "overestimation.csv"),
)


class _ZooCheckpoints(ResumeCheckpointCallback):
    params_path: str

    def _on_training_start(self) -> None:
        keep_logger_from_raising(self.logger)
        super()._on_training_start()

    def save_checkpoint(self) -> None:
        save_statistics(self.model, self.params_path)
        super().save_checkpoint()


class VariantManager(ExperimentManager):
    """The class that an ``ExperimentManager`` takes on when its ``algo`` is one of the four variants."""

    checkpoints: ResumeCheckpointCallback
    #: Whether ``setup_experiment`` loads the checkpoint in ``save_path``
    resuming = False
    #: The settings that a run was started with, which stand in for its hyperparameter file
    recorded_settings: dict[str, Any] | None = None
    #: Whether Ctrl-C ended ``learn``
    interrupted = False
    _arguments: dict[str, Any]
    _checkpoint_options: dict[str, Any]
    _lock: BaseFileLock | None = None
    _use_masking: bool | None = None
    _lends_masks = False

    @classmethod
    def adopt(cls, manager: Any, arguments: dict[str, Any]) -> None:
        """Turn a newly built manager into one of this class.

        :param arguments: What its constructor was called with
        """
        if type(manager) is ExperimentManager:
            manager.__class__ = cls
        elif not isinstance(manager, cls):  # A user's subclass keeps its overrides.
            manager.__class__ = type(type(manager).__name__, (type(manager), cls), {})
        manager._arguments = arguments
        manager._checkpoint_options = {}
        manager.config = resolve_conf_file(arguments.get("config"))

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        print(f"Loading hyperparameters from: {self.config}")
        settings = self._read_settings() if self.recorded_settings is None else without_lending(self.recorded_settings)
        self._use_masking = settings.get("use_masking")
        if self.n_timesteps > 0:
            settings["n_timesteps"] = self.n_timesteps
        elif "n_timesteps" not in settings:
            raise ValueError(f"{self.config}: 'n_timesteps' is missing. Add it, or pass --n-timesteps.")
        if "env_kwargs" in settings:
            self.env_kwargs = settings["env_kwargs"] = settings["env_kwargs"] | self.env_kwargs
            # The zoo would leave the evaluation env and record_video, which reads args.yml, without them.
            self.eval_env_kwargs = self._eval_env_kwargs_args or settings["env_kwargs"]
            self.args.env_kwargs = settings["env_kwargs"]
        saved = OrderedDict(sorted(settings.items()))
        pprint(saved)
        if "keep_checkpoints" in settings:
            self._checkpoint_options["keep_last"] = settings.pop("keep_checkpoints")
        return settings, saved

    def _read_settings(self) -> dict[str, Any]:
        algorithm = VARIANTS[self.algo].algorithm
        block = read_block(self.config, self.env_name.gym_id, self._is_atari, setting_defaults(algorithm))
        settings = clean_settings(block, self.config, algorithm)
        if self.storage and self.study_name and self.trial_id is not None:
            settings |= self.load_trial(self.storage, self.study_name, self.trial_id)
        for key, _, text in (word.partition(":") for word in sys.argv):  # The zoo keeps only the evaluated number.
            if key in (self.custom_hyperparams or ()):
                refuse_ambiguous_count(key, text)
        changes = clean_settings(self.custom_hyperparams or {}, "--hyperparams", algorithm)
        if settings.get("env_kwargs") and changes.get("env_kwargs"):
            changes["env_kwargs"] = settings["env_kwargs"] | changes["env_kwargs"]
        return without_empty(settings | changes)

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        if self.eval_freq > 0 or self.optimize_hyperparameters:
            as_count("--eval-episodes", self.n_eval_episodes, 1, MAX_EPISODES)
            as_count("--n-eval-envs", self.n_eval_envs, 1, MAX_ENVS)
        try:
            return super().setup_experiment()
        except BaseException as error:
            self._unlock()
            # The algorithm, a wrapper or a callback names its argument, but cannot know where it was written.
            if type(error) in (TypeError, ValueError) and not self.resuming:
                sources = [self.config, *(["--hyperparams"] if self.custom_hyperparams else [])]
                if not str(error).startswith(tuple(sources)):
                    raise ValueError(f"{error} (settings from {' and '.join(sources)})") from error
            raise

    def create_log_folder(self) -> None:
        super().create_log_folder()
        if self.optimize_hyperparameters:
            return
        refusal = f"Another process is training in {self.save_path}. New runs that start together need --uuid."
        self._lock = take_lock(Path(self.save_path, ".lock"), refusal)
        for name in (*_OWN_FILES, f"{glob.escape(self.env_name)}.zip"):
            for folder in (self.save_path, self.params_path):
                remove_partial_files(folder, name)

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def create_callbacks(self) -> None:
        for callback in self.callbacks:
            if isinstance(callback, TargetQCallback) and callback.csv_path is None:
                callback.csv_path = os.path.join(self.save_path, "target_q.csv")
            if isinstance(callback, OverestimationCallback):
                callback.eval_env = callback.eval_env or super().create_envs(1, eval_env=True)  # It has its own cap.
                callback.csv_path = callback.csv_path or os.path.join(self.save_path, "overestimation.csv")
        save_freq, eval_freq = self.save_freq, self.eval_freq
        self.save_freq = self.eval_freq = -1  # Leaves out SB3's CheckpointCallback and EvalCallback.
        super().create_callbacks()
        self.eval_freq = max(eval_freq // self.n_envs, 1) if eval_freq > 0 else eval_freq
        if eval_freq > 0 and not self.optimize_hyperparameters:
            evaluation = EvalCallback(
                self.create_envs(self.n_eval_envs, eval_env=True),
                n_eval_episodes=self.n_eval_episodes,
                eval_freq=self.eval_freq,
                log_path=self.save_path,
                best_model_save_path=self.save_path,
                deterministic=self.deterministic_eval,
            )
            evaluation.params_path = self.params_path
            self.callbacks.append(evaluation)
        self.save_freq = max(save_freq // self.n_envs, 1) if save_freq > 0 else save_freq
        checkpoints = _ZooCheckpoints(
            self.save_freq if save_freq > 0 else None, self.save_path, verbose=self.verbose, **self._checkpoint_options
        )
        checkpoints.params_path = self.params_path
        self.checkpoints = checkpoints
        self.callbacks.append(checkpoints)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        if self.resuming:  # A checkpoint that fails to load must not cost the monitor files.
            self.monitor_kwargs = {**self.monitor_kwargs, "override_existing": False}
        wrapper, vec_wrapper = self.env_wrapper, self.vec_env_wrapper
        # Atari games have a limit of their own and no masks, and a study plays its episodes itself.
        evaluates = (self.eval_freq > 0 or self.optimize_hyperparameters) and not self._is_atari
        if evaluates and eval_env:
            self.env_wrapper = lambda env: CappedEpisodes(env if wrapper is None else wrapper(env))

        def lending(env: VecEnv) -> VecEnv:
            env = env if vec_wrapper is None else vec_wrapper(env)
            # On the training env too, since SB3 wants the two wrapped alike.
            return LendMasks(env, lends=eval_env) if evaluates and self._passes_masks(env) else env

        self.vec_env_wrapper = lending  # type: ignore[assignment]
        try:
            envs = super().create_envs(n_envs, eval_env, no_log)
        finally:
            self.env_wrapper, self.vec_env_wrapper = wrapper, vec_wrapper
        if not (eval_env or no_log):
            keep_monitors_from_raising(envs)
        return envs

    def _passes_masks(self, env: VecEnv) -> bool:
        """Whether ``predict`` must be given masks. Unless the settings say otherwise, ``action_masks()`` is used."""
        uses = has_method(env) if self._use_masking is None else self._use_masking
        return uses and not is_in_observation(env.observation_space)

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        # The zoo's one step that sees both the settings and the wrapped env.
        if "policy" not in hyperparams:
            hyperparams["policy"] = saved_hyperparams["policy"] = policy_for(env.observation_space)
        self._lends_masks = self._passes_masks(env)
        if self._lends_masks and self._use_masking is None:
            hyperparams["use_masking"] = saved_hyperparams["use_masking"] = True
        return super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        if self.resuming:
            return load_checkpoint(self.save_path, env, device=self.device)
        for name in network_defaults():  # Like policy_kwargs, they belong to the saved network.
            hyperparams.pop(name, None)
        return super()._load_pretrained_agent(hyperparams, env)

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        if self.resuming or self.recorded_settings is not None:
            return
        super()._save_config(with_lending(saved_hyperparams) if self._lends_masks else saved_hyperparams)
        # config.yml and args.yml hold these, and `resume` may run from another folder.
        elsewhere = ("self", "args", "config", "hyperparams", "log_folder")
        arguments = {name: value for name, value in self._arguments.items() if name not in elsewhere}
        for name in ("tensorboard_log", "trained_agent"):
            if arguments.get(name):
                arguments[name] = os.path.abspath(arguments[name])
        with atomic_write(Path(self.params_path, RUN_FILE)) as file:
            yaml.dump({"format_version": RUN_FILE_VERSION, "arguments": arguments}, file, encoding="utf-8")

    def learn(self, model: BaseAlgorithm) -> None:
        """Train up to ``n_timesteps``. As in the zoo, Ctrl-C ends the training and raises nothing."""
        options: dict[str, Any] = {}
        if self.log_interval != -1:
            options["log_interval"] = self.log_interval if self.log_interval > -1 else None
        steps = max(self.n_timesteps - model.num_timesteps, 0) if self.resuming else self.n_timesteps
        try:
            model.learn(steps, self.callbacks, reset_num_timesteps=not self.resuming, **options)
        except KeyboardInterrupt:
            self.interrupted = True
            print("Interrupted. To continue:", shell.join(["sb3-double-dueling", "resume", self.save_path]))
        finally:
            self.checkpoints.release()
            for callback in self.callbacks:
                if isinstance(callback, ProgressBarCallback) and hasattr(callback, "pbar"):
                    callback.pbar.close()
            assert model.env is not None
            with suppress(EOFError, ConnectionError):  # A second Ctrl-C ends the workers.
                model.env.close()
            self._unlock()

    def save_trained_model(self, model: Any) -> None:
        """Save the zoo's files, the model last: ``resume`` takes it to mean that all are there."""
        print(f"Saving to {self.save_path}")
        save_statistics(model, self.params_path)
        try:
            if self.save_replay_buffer:
                model.save_replay_buffer(Path(self.save_path, "replay_buffer.pkl"))
        finally:
            model.save(Path(self.save_path, f"{self.env_name}.zip"))

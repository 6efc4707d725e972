"""What the zoo's ExperimentManager does differently for the four variants."""

import os
from collections import OrderedDict
from pprint import pprint
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling import TargetQCallback
from sb3_double_dueling.zoo import VARIANTS
from sb3_double_dueling.zoo.hyperparams import read_block, resolve_conf_file
from sb3_double_dueling.zoo.observations import policy_for
from sb3_double_dueling.zoo.settings import clean_settings, setting_defaults, without_empty


class VariantManager(ExperimentManager):
    """The class that an ``ExperimentManager`` takes on when its ``algo`` is one of the four variants."""

    @classmethod
    def adopt(cls, manager: ExperimentManager, arguments: dict[str, Any]) -> None:
        """Turn a newly built manager into one of this class.

        :param arguments: What its constructor was called with.
        """
        if type(manager) is ExperimentManager:
            manager.__class__ = cls
        elif not isinstance(manager, cls):  # A user's subclass keeps its overrides.
            manager.__class__ = type(type(manager).__name__, (type(manager), cls), {})
        manager.config = resolve_conf_file(arguments.get("config"))

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        print(f"Loading hyperparameters from: {self.config}")
        algorithm = VARIANTS[self.algo]
        block = read_block(self.config, self.env_name.gym_id, self._is_atari, setting_defaults(algorithm))
        settings = clean_settings(block, self.config, algorithm)
        if self.storage and self.study_name and self.trial_id is not None:
            settings |= self.load_trial(self.storage, self.study_name, self.trial_id)
        settings |= clean_settings(self.custom_hyperparams or {}, "--hyperparams", algorithm)
        settings = without_empty(settings)
        if self.n_timesteps > 0:
            settings["n_timesteps"] = self.n_timesteps
        elif "n_timesteps" not in settings:
            raise ValueError(f"{self.config}: 'n_timesteps' is missing. Add it, or pass --n-timesteps.")
        if "env_kwargs" in settings:
            settings["env_kwargs"] = self.env_kwargs or settings["env_kwargs"]
            # The zoo would leave the evaluation env and record_video, which reads args.yml, without them.
            self.eval_env_kwargs = self._eval_env_kwargs_args or settings["env_kwargs"]
            self.args.env_kwargs = settings["env_kwargs"]
        saved = OrderedDict(sorted(settings.items()))
        pprint(saved)
        return settings, saved

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        # The zoo's one step that sees both the settings and the wrapped env.
        if "policy" not in hyperparams:
            hyperparams["policy"] = saved_hyperparams["policy"] = policy_for(env.observation_space)
        return super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)

    def create_callbacks(self) -> None:
        for callback in self.callbacks:
            if isinstance(callback, TargetQCallback) and callback.csv_path is None:
                callback.csv_path = os.path.join(self.save_path, "target_q.csv")
        super().create_callbacks()

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        hyperparams.pop("layer_norm", None)  # Like policy_kwargs, it belongs to the saved network.
        return super()._load_pretrained_agent(hyperparams, env)

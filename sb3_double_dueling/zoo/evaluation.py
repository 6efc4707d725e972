"""The zoo's evaluations, made to end, and to outlast a full disk."""

import io
import math
import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor

from sb3_double_dueling.envs.episodes import is_lost_life
from sb3_double_dueling.storage.files import atomic_write, warn_if_unwritten

STEP_CAP = 10_000


class CappedEpisodes(gym.Wrapper):
    """Ends the episodes of an env with no time limit, in which a greedy policy can go round for ever."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._cap = math.inf if env.has_wrapper_attr("_max_episode_steps") else STEP_CAP
        self._monitor: Any = unwrap_wrapper(env, Monitor)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        rewards = self._monitor.rewards
        if len(rewards) >= self._cap and not (terminated or truncated):
            truncated = True
            warnings.warn(
                f"An evaluation episode had not ended after {STEP_CAP:,} steps, and was cut. "
                "For another limit, pass --eval-env-kwargs max_episode_steps:N.",
                stacklevel=1,
            )
        if truncated or (terminated and not is_lost_life(info)):
            # SB3 waits for this key, which the Monitor leaves out when a wrapper outside it ends the episode.
            info = {"episode": {"r": sum(rewards), "l": len(rewards)}} | info
        return observation, reward, terminated, truncated, info


def save_statistics(model: BaseAlgorithm, params_path: str) -> None:
    """Put the VecNormalize statistics where ``enjoy`` looks for them."""
    if (normalize := model.get_vec_normalize_env()) is not None:
        with atomic_write(Path(params_path, "vecnormalize.pkl")) as file:
            pickle.dump(normalize, file)


class EvalCallback(callbacks.EvalCallback):
    """SB3's, with files that are whole or as they were. Checkpoints know it by this name."""

    params_path: str
    log_path: Any
    best_model_save_path: Any

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq:
            return True
        best, paths = self.best_mean_reward, (self.log_path, self.best_model_save_path)
        results = io.BytesIO()  # SB3 would empty the file before it knows that there is room.
        self.log_path, self.best_model_save_path = results, None
        try:
            super()._on_step()
        except OSError:
            if not results.tell():  # The env's. After the results, it is from printing to a full disk.
                raise
        finally:
            self.log_path, self.best_model_save_path = paths
        with warn_if_unwritten(path := f"{self.log_path}.npz"), atomic_write(path) as file:
            file.write(results.getbuffer())
        self.best_mean_reward = best  # It stays the saved model's score.
        if self.last_mean_reward > best:
            with warn_if_unwritten(path := os.path.join(self.best_model_save_path, "best_model.zip")):
                self.model.save(path)
                self.best_mean_reward = self.last_mean_reward
                save_statistics(self.model, self.params_path)
        return True

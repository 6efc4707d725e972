"""The zoo's evaluations, made to end, and to outlast a full disk."""

import io
import math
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

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq:
            return True
        best, path, go_on = self.best_mean_reward, self.log_path, True
        self.log_path = results = io.BytesIO()  # SB3 would empty the file before it knows that there is room.
        try:
            with warn_if_unwritten(Path(path).with_name("best_model.zip")):
                go_on = super()._on_step()
                if self.best_mean_reward > best:
                    save_statistics(self.model, self.params_path)
        finally:
            self.log_path = path
        if results.tell():
            with warn_if_unwritten(f"{path}.npz"), atomic_write(f"{path}.npz") as file:
                file.write(results.getbuffer())
        return go_on

"""Making SB3's logs warn when the disk is full, where they would end a run of the zoo."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.storage.checkpoints.envs import call_on_each_env
from sb3_double_dueling.storage.checkpoints.logs import monitors
from sb3_double_dueling.storage.files import warn_if_unwritten


def _keep_from_raising(writer: Any, name: str, *methods: str) -> None:
    for method in methods:
        if method not in vars(writer):
            setattr(writer, method, warn_if_unwritten(name)(getattr(writer, method)))


def _keep_monitor_from_raising(env: gym.Env | VecEnv) -> None:
    for _, monitor, file in monitors(env):
        _keep_from_raising(monitor.results_writer, file.name, "write_row", "close")


def keep_monitors_from_raising(venv: VecEnv) -> None:
    _keep_monitor_from_raising(venv)
    call_on_each_env(venv, _keep_monitor_from_raising)


def keep_logger_from_raising(logger: Logger) -> None:
    for output in logger.output_formats:
        _keep_from_raising(output, f"SB3's log ({type(output).__name__})", "write")

"""Running a function on each env of a VecEnv, in the process where that env lives."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv


def call_on_each_env(venv: VecEnv, function: Callable[..., Any], *args: Any, index: int | None = None) -> list[Any]:
    """Call ``function(env, *args)``, which must be picklable. Other kinds of VecEnv have no envs to call.

    :param index: Call it on this env alone
    """
    inner = venv.unwrapped
    if isinstance(inner, SubprocVecEnv):
        inner.set_attr("_call_in_worker", _call_in_worker, index)
        return inner.env_method("_call_in_worker", function, *args, indices=index)
    envs = inner.envs if isinstance(inner, DummyVecEnv) else []
    return [function(env, *args) for rank, env in enumerate(envs) if index in (None, rank)]


def _call_in_worker(function: Callable[..., Any], *args: Any) -> Any:
    # A worker calls only attributes of its env, and does not pass them the env.
    env = next(value for value in sys._getframe(1).f_locals.values() if isinstance(value, gym.Env))
    return function(env, *args)

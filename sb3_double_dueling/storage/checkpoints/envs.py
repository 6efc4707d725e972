"""Running a function on each env of a VecEnv, in the process where that env lives."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv


def call_on_each_env(venv: VecEnv, function: Callable[..., Any], *args: Any, index: int | None = None) -> list[Any]:
    """Call ``function(env, *args)``, which must be picklable. Other kinds of VecEnv have no envs to call.

    :param index: Call it on this env alone
    """
    inner = venv.unwrapped
    if isinstance(inner, SubprocVecEnv):
        return call_in_workers(inner, _call_on_own_env, function, *args, index=index)
    envs = inner.envs if isinstance(inner, DummyVecEnv) else []
    return [function(env, *args) for rank, env in enumerate(envs) if index in (None, rank)]


def call_in_workers(venv: SubprocVecEnv, function: Callable[..., Any], *args: Any, index: int | None = None) -> list:
    venv.set_attr("_call_in_worker", function, index)  # A worker calls only attributes of its env.
    return venv.env_method("_call_in_worker", *args, indices=index)


def _call_on_own_env(function: Callable[..., Any], *args: Any) -> Any:
    return function(_own_env(), *args)


@cache
def _own_env() -> gym.Env:
    """A worker does not pass its env to what it calls, so look for the env that has been given the attribute."""
    return next(each for each in gc.get_objects() if gym.Env in type(each).__mro__ and "_call_in_worker" in vars(each))

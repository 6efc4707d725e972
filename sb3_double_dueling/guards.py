"""Checks that stop a run before it learns from garbage or outgrows the machine."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_double_dueling.replay.foreign import bytes_per_transition


class DivergenceError(ValueError):
    """The network's values or weights are no longer finite. As a ValueError, it prunes the zoo's Optuna trial."""


def _all_finite(values: np.ndarray) -> bool:
    if values.size <= 32:  # this runs at every step, and Python adds a few numbers faster than NumPy starts
        return math.isfinite(sum(values.ravel().tolist())) or bool(np.isfinite(values).all())
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def require_finite(values: Any, name: str, step: int, first_env: int = 0) -> None:
    """:param values: a reward or an observation for each env"""
    if isinstance(values, dict):
        for key, part in values.items():
            require_finite(part, f"{name}[{key!r}]", step, first_env)
    elif not _all_finite(values):
        env, *index = np.argwhere(~np.isfinite(values))[0].tolist()
        raise ValueError(
            f"Env {first_env + env} returned {values[(env, *index)]} as its {name}{index or ''} at step {step}. "
            "Nothing was learned from it or stored."
        )


def copy_statistics(normalizer: VecNormalize | None) -> list[tuple[RunningMeanStd, dict[str, Any]]]:
    """``VecNormalize`` takes in a bad number before we see it. Its updates make new arrays, so this is cheap."""
    if normalizer is None:
        return []
    by_key = vars(normalizer).get("obs_rms", {})
    trackers = [normalizer.ret_rms, *(by_key.values() if isinstance(by_key, dict) else [by_key])]
    return [(tracker, vars(tracker).copy()) for tracker in trackers]


def restore_statistics(copies: list[tuple[RunningMeanStd, dict[str, Any]]]) -> None:
    for tracker, attributes in copies:
        vars(tracker).update(attributes)


def check_wrapper_order(env: VecEnv, normalizer: VecNormalize | None) -> None:
    """The replay keeps what ``VecNormalize`` received and normalizes it anew, so nothing may reshape it after."""
    if normalizer is not None and normalizer.norm_obs and _shapes(env) != _shapes(normalizer):
        raise ValueError(
            "VecNormalize must be outside the wrappers that reshape observations, such as VecFrameStack: write "
            "VecNormalize(VecFrameStack(env, n)). The zoo's `frame_stack` key wraps the other way round, so stack "
            "with its `vec_env_wrapper` key instead, or set norm_obs=False."
        )


def _shapes(env: VecEnv) -> Any:
    space = env.observation_space
    return {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape


def available_memory() -> int:
    """Bytes that this process can still take, within the limit of its container or cluster job (cgroup v2)."""
    available = psutil.virtual_memory().available
    membership, root = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
    if membership.exists():
        own = Path(membership.read_text().rpartition("0::/")[2].strip())
        for limit in (root / group / "memory.max" for group in (own, *own.parents)):
            if limit.exists() and (text := limit.read_text().strip()).isdigit():
                available = min(available, int(text) - psutil.Process().memory_info().rss)
    return available


def check_replay_fits(buffer: ReplayBuffer, steps_left: int) -> None:
    capacity, stored = buffer.buffer_size * buffer.n_envs, buffer.size() * buffer.n_envs
    planned, each = int(min(capacity, stored + steps_left)), bytes_per_transition(buffer)
    available = available_memory() + stored * each
    if planned * each > available:
        raise MemoryError(
            f"The replay buffer would need {planned * each / 1e9:.1f} GB for {planned:,} transitions, and "
            f"{available / 1e9:.1f} GB is available. Lower `buffer_size` below {int(available / each):,}."
        )

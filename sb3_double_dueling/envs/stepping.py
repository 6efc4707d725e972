"""Getting sound numbers out of a ``VecEnv``: finite, and as they were before any ``VecNormalize``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_double_dueling.common.arrays import copy_observations, first_non_finite

#: Where ``checked_step`` keeps an episode's last observation as ``VecNormalize`` received it.
_RAW_FINAL = "unnormalized_terminal_observation"


def raw_observations(observations: Any, normalizer: VecNormalize | None) -> Any:
    """What the replay keeps of the latest observations. It normalizes them anew when it samples."""
    return normalizer.old_obs if normalizer is not None and normalizer.norm_obs else observations


def with_final_observations(observations: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
    """Raw observations, with an ended episode's last one in place of the next episode's first."""
    result, ended = observations, dones.tolist()
    for env, done in enumerate(ended) if any(ended) else ():
        if done and (final := _final_observation(infos[env])) is not None:
            result = copy_observations(observations) if result is observations else result
            if isinstance(result, dict):
                for key, part in result.items():
                    part[env] = final[key]
            else:
                result[env] = final
    return result


def _final_observation(info: dict[str, Any]) -> Any:
    return info.get(_RAW_FINAL, info.get("terminal_observation"))


def checked_step(env: VecEnv, normalizer: VecNormalize | None, actions: np.ndarray, step: int) -> VecEnvStepReturn:
    """``env.step``. A number that is not finite raises ValueError, and leaves no trace in the normalizer."""
    if normalizer is None:
        return _check(env.step(actions), None, step)
    if normalizer.norm_obs and not isinstance(normalizer.venv.step_wait, _KeepRawFinals):
        normalizer.venv.step_wait = _KeepRawFinals(normalizer.venv.step_wait)  # type: ignore[method-assign]
    with statistics_restored_on_error(normalizer):
        return _check(env.step(actions), normalizer, step)


def _check(result: VecEnvStepReturn, normalizer: VecNormalize | None, step: int) -> VecEnvStepReturn:
    observations, rewards, dones, infos = result[0], np.asarray(result[1]), np.asarray(result[2]), result[3]
    _require_finite(rewards if normalizer is None else normalizer.old_reward, "reward", step)
    _require_finite(raw := raw_observations(observations, normalizer), "observation", step)
    if (finals := with_final_observations(raw, dones, infos)) is not raw:
        _require_finite(finals, "final observation", step)
    return observations, rewards, dones, infos


def check_reset(observations: Any, space: spaces.Space, normalizer: VecNormalize | None, step: int) -> None:
    raw = raw_observations(observations, normalizer)
    _require_finite(raw, "observation", step)
    if normalizer is None or not normalizer.norm_obs:
        return
    replayed: Any = normalizer.normalize_obs(raw)
    keys = space if isinstance(space, spaces.Dict) else [...]
    if type(replayed) is not type(observations) or not all(np.array_equal(replayed[k], observations[k]) for k in keys):
        raise ValueError(
            "VecNormalize must be outside the wrappers that change observations, such as VecFrameStack: write "
            "VecNormalize(VecFrameStack(env, n)). The zoo's `frame_stack` key wraps the other way round, so stack "
            "with its `vec_env_wrapper` key instead, or set norm_obs=False."
        )


def _require_finite(values: Any, name: str, step: int) -> None:
    """:param values: a reward or an observation for each env"""
    if isinstance(values, dict):
        for key, part in values.items():
            _require_finite(part, f"{name}[{key!r}]", step)
        return
    if (place := first_non_finite(values)) is not None:
        env, *index = place
        raise ValueError(
            f"Env {env} returned {values[(env, *index)]} as its {name}{index or ''} at step {step}. "
            "Nothing was learned from it or stored."
        )


@contextmanager
def statistics_restored_on_error(normalizer: VecNormalize | None) -> Iterator[None]:
    """``VecNormalize`` takes in a bad number before we see it. Its updates make new arrays, so copies are cheap."""
    trackers = []
    if normalizer is not None:
        by_key = vars(normalizer).get("obs_rms", {})
        trackers = [normalizer.ret_rms, *(by_key.values() if isinstance(by_key, dict) else [by_key])]
    copies = [(vars(tracker), vars(tracker).copy()) for tracker in trackers]
    try:
        yield
    except ValueError:
        for attributes, copy in copies:
            attributes.update(copy)
        raise


class _KeepRawFinals:
    """``step_wait`` for the env under a ``VecNormalize``, which clips an episode's last observation for good.

    A wrapper of ours there would put SB3's evaluation out of step, since it walks two envs' wrappers side by side.
    """

    def __init__(self, step_wait: Callable[[], VecEnvStepReturn]) -> None:
        self._step_wait = step_wait

    def __call__(self) -> VecEnvStepReturn:
        result = self._step_wait()
        for info in result[3]:
            if "terminal_observation" in info:
                info[_RAW_FINAL] = info["terminal_observation"]
        return result


class EnvPosition:
    """Tells whether someone has stepped or reset the envs since it was made, to evaluate on them for instance."""

    def __init__(self, env: VecEnv) -> None:
        self._infos, self._ages = self._look(env)

    @staticmethod
    def _look(env: VecEnv) -> tuple[list[dict], list[Any]]:
        """The latest infos, which each step or reset replaces, and what shows use of an env without its VecEnv."""
        inner = env.unwrapped
        if not isinstance(inner, DummyVecEnv):
            return [*getattr(inner, "reset_infos", ())], []
        ages = inner.get_attr("_elapsed_steps") if inner.has_attr("_elapsed_steps") else []
        return [*inner.reset_infos, *inner.buf_infos], ages

    def has_moved(self, env: VecEnv) -> bool:
        infos, ages = self._look(env)
        return ages != self._ages or not all(map(is_, infos, self._infos))

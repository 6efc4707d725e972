"""The ``VecEnv`` for a model that was handed one plain env."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

_IMMUTABLE = {bool, int, float, str, np.bool_, np.int64, np.float32, np.float64}


def _copied(value: Any) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    return value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)


class SingleVecEnv(DummyVecEnv):
    """``DummyVecEnv`` for one env. It returns the same, but deep-copies only what can change."""

    def step_wait(self) -> VecEnvStepReturn:
        env = self.envs[0]
        observation, self.buf_rews[0], terminated, truncated, info = env.step(self.actions[0])
        self.buf_dones[0], self.buf_infos[0] = terminated or truncated, info
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            # Copied before the reset, which may write into the same array.
            info["terminal_observation"] = deepcopy(observation)
            observation, self.reset_infos[0] = env.reset()
        self._save_obs(0, observation)
        if _IMMUTABLE.issuperset(map(type, info.values())):
            info = info.copy()
        else:
            info = {key: _copied(value) for key, value in info.items()}
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), [info]

    def _obs_from_buf(self) -> VecEnvObs:
        return self.buf_obs[None].copy() if self.keys == [None] else super()._obs_from_buf()  # type: ignore[index]

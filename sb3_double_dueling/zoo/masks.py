"""Masks for the zoo's evaluations, ``enjoy`` and ``record_video``, whose loops pass none to ``predict``."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_double_dueling.actions import actions_for
from sb3_double_dueling.envs.masks import MaskReader, lent_masks


class LendMasks(VecEnvWrapper):
    """After each reset and step, leaves the env's masks for the next call of ``predict`` in this thread.

    :param lends: False for the training env, which only takes back what an evaluation has left
    """

    def __init__(self, venv: VecEnv, lends: bool = True) -> None:
        super().__init__(venv)
        self._lends = lends

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        if self._lends:
            self._masks = MaskReader(self.venv, actions_for(self.action_space), observations)
            lent_masks.set(self._masks.current)
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        observations, _, dones, infos = result = self.venv.step_wait()
        if self._lends:
            self._masks.step(observations, dones, infos)
        lent_masks.set(self._masks.current if self._lends else None)
        return result

    def close(self) -> None:
        lent_masks.set(None)
        super().close()


_NAME = f"{__name__}.{LendMasks.__name__}"


def _vec_env_wrappers(settings: dict[str, Any]) -> list[Any]:
    wrappers = settings.get("vec_env_wrapper") or []
    return wrappers if isinstance(wrappers, list) else [wrappers]


def with_lending(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings for config.yml, from which ``enjoy`` builds its env."""
    return settings | {"vec_env_wrapper": [*_vec_env_wrappers(settings), _NAME]}


def without_lending(settings: dict[str, Any]) -> dict[str, Any]:
    if _NAME not in (wrappers := _vec_env_wrappers(settings)):
        return dict(settings)
    others = {key: value for key, value in settings.items() if key != "vec_env_wrapper"}
    return others | ({"vec_env_wrapper": wrappers[:-1]} if len(wrappers) > 1 else {})

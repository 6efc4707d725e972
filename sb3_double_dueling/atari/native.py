"""ale-py's native emulator as an SB3 ``VecEnv``."""

from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecTransposeImage,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_double_dueling.atari.blueprint import Blueprint, read_blueprint
from sb3_double_dueling.atari.wrapper import AtariWrapper
from sb3_double_dueling.common.counts import as_count


def make_native_atari_env(
    env_id: str,
    n_envs: int = 1,
    seed: int | None = None,
    *,
    n_stack: int = 4,
    monitor_dir: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """
    The native counterpart of ``VecFrameStack(make_atari_env(...), 4)``, with channels first.

    :param env_id: Any Atari id, such as ``"ALE/Pong-v5"`` or ``"PongNoFrameskip-v4"``
    :param n_envs: Number of games, each played on its own thread
    :param seed: Seed of the first game; the others get the following ones
    :param n_stack: Frames in an observation
    :param monitor_dir: Folder for the monitor files, one for each game
    :param env_kwargs: Arguments for ``gymnasium.make``. A ``render_mode`` keeps the ordinary env.
    :param wrapper_kwargs: Arguments for ``AtariWrapper``
    :param monitor_kwargs: Arguments for ``Monitor``
    """
    n_envs, n_stack = as_count("n_envs", n_envs, 1), as_count("n_stack", n_stack, 1)
    ordinary = make_vec_env(
        env_id,
        n_envs,
        seed,
        monitor_dir=monitor_dir,
        wrapper_class=AtariWrapper,
        env_kwargs={"render_mode": None, **(env_kwargs or {})},
        wrapper_kwargs=wrapper_kwargs,
        monitor_kwargs=monitor_kwargs,
    )
    return _FrameStack(NativeAtari(ordinary), n_stack)


class NativeAtari(VecEnvWrapper):
    """
    Replace Atari envs by native ones with the same settings, seeds and monitor files.

    Made for the zoo's ``vec_env_wrapper`` key. Envs that have a ``render_mode`` are kept as they
    are, since the native emulator cannot render. Either way an observation is one frame, channels first.

    :param venv: A ``DummyVecEnv`` or ``SubprocVecEnv`` of envs under ``AtariWrapper``; it is closed
    :raises ValueError: If it has a wrapper or an option that the native env cannot reproduce
    """

    def __init__(self, venv: VecEnv) -> None:
        if venv.render_mode is None:
            blueprints, seeds = _read_blueprints(venv), venv._seeds
            venv.close()
            venv = _ThreadedVecEnv([partial(blueprint.build, venv.num_envs > 1) for blueprint in blueprints])
            venv._seeds = seeds
        else:
            venv = VecTransposeImage(venv)
        super().__init__(venv)

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


def _read_blueprints(venv: VecEnv) -> list[Blueprint]:
    if type(venv) is DummyVecEnv:
        readings = [read_blueprint(env) for env in venv.envs]
    elif type(venv) is not SubprocVecEnv:
        readings = [f"{type(venv).__name__}; apply NativeAtari first, to a DummyVecEnv or SubprocVecEnv"]
    elif set(venv.get_attr("__class__")) == {AtariWrapper}:
        readings = venv.env_method("_inspect", read_blueprint)
    else:
        readings = ["envs in subprocesses unless their last wrapper is sb3_double_dueling.atari.AtariWrapper"]
    blueprints = []
    for reading in readings:
        if isinstance(reading, str):
            raise ValueError(f"NativeAtari cannot reproduce {reading}")
        blueprints.append(reading)
    return blueprints


class _ThreadedVecEnv(DummyVecEnv):
    """Starts every game's step before it waits for the first."""

    def step_async(self, actions: np.ndarray) -> None:
        super().step_async(actions)
        for env, action in zip(self.envs, np.ravel(actions).tolist(), strict=True):
            env.unwrapped.start_step(action)  # type: ignore[attr-defined]

    def step_wait(self) -> VecEnvStepReturn:
        # As DummyVecEnv's, without its deep copies: frames and infos are already new.
        frames = np.empty_like(self.buf_obs[self.keys[0]])
        rewards, dones, infos = np.empty_like(self.buf_rews), np.empty_like(self.buf_dones), []
        for index, env in enumerate(self.envs):
            frame, rewards[index], terminated, truncated, info = env.step(self.actions[index])
            info["TimeLimit.truncated"] = truncated and not terminated
            dones[index] = terminated or truncated
            if dones[index]:
                info["terminal_observation"] = frame
                frame, self.reset_infos[index] = env.reset()
            frames[index] = frame
            infos.append(info)
        self.buf_infos = infos.copy()
        return frames, rewards, dones, infos


class _FrameStack(VecFrameStack):
    """A ``VecFrameStack`` whose ``reset`` leaves the array that it returned last alone."""

    def reset(self) -> Any:
        self.stacked_obs.stacked_obs = np.empty_like(self.stacked_obs.stacked_obs)
        return super().reset()

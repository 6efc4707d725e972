"""One game on ale-py's native emulator, as a Gymnasium env that can work in the background."""

import ctypes
import os
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import AtariResetReturn, AtariStepReturn

from sb3_double_dueling.atari.shrink import Shrinker

LARGEST_INT = 2**31 - 1  # the native code takes C ints
PAL_HEIGHT = 250
INFO_KEYS = ("lives", "episode_frame_number", "frame_number")


@dataclass(frozen=True)
class GameSettings:
    """What the emulator does in place of ``AtariEnv`` and of the wrappers that work on single frames."""

    game: str
    action_meanings: tuple[str, ...]
    full_action_space: bool
    repeat_action_probability: float
    max_frames: int | None
    noop_max: int
    frame_skip: int
    screen_shape: tuple[int, int]
    height: int
    width: int


class _Console:
    """
    An ``AtariVectorEnv`` of one game, which plays on a thread of its own.

    A shared one can only step all games together, whereas a lost life needs extra steps (FIRE) in
    that game alone.
    """

    def __init__(self, settings: GameSettings) -> None:
        self._pid = os.getpid()
        self._ale = AtariVectorEnv(
            settings.game,
            num_envs=1,
            full_action_space=settings.full_action_space,
            repeat_action_probability=settings.repeat_action_probability,
            noop_max=settings.noop_max + 1,  # exclusive
            frameskip=settings.frame_skip,
            maxpool=settings.frame_skip > 1,
            img_height=settings.screen_shape[0],
            img_width=settings.screen_shape[1],
            # ALE's greys are wrong on PAL frames that lose their colour: Air Raid would flash.
            grayscale=settings.screen_shape[0] < PAL_HEIGHT,
            # Its own versions of these lose the score, the last frame or the rest of the game.
            stack_num=1,
            max_num_frames_per_episode=LARGEST_INT - 1,
            episodic_life=False,
            reward_clipping=False,
            use_fire_reset=False,
            autoreset_mode=gym.vector.AutoresetMode.NEXT_STEP,
        ).ale
        self._messages = {
            action: (np.array([action], np.int32), np.ones(1, np.float32))
            for action in range(len(settings.action_meanings))
        }
        self.busy = False
        self._result: Any = None

    def restart(self, seed: int) -> None:
        """Begin a game now. A seed of -1 continues the random stream."""
        self.wait()
        screens, infos = self._ale.reset(np.array([0]), np.array([seed], np.int32))
        self._result = screens, [0], [False], [False], infos

    def send(self, action: int) -> None:
        """Play ``action`` in the background or, after a game over, begin the next game there."""
        self.wait()
        self.busy = True  # first, because a KeyboardInterrupt is raised when the call returns
        self._ale.send(*self._messages[action])

    def wait(self) -> Any:
        """The latest screens, rewards, terminations, truncations and infos."""
        if self._pid != os.getpid():
            raise RuntimeError(
                "A native Atari env cannot be used in a forked process, since a fork does not copy the emulator's "
                "threads. Make the env in the process that uses it."
            )
        if self.busy:
            self.busy = False
            self._result = self._ale.recv()
        return self._result

    def close(self) -> None:
        if self._pid == os.getpid():
            self.wait()

    # The defaults keep these two within reach while Python shuts down.
    def __del__(self, getpid: Any = os.getpid, ctypes: Any = ctypes) -> None:
        if self._pid != getpid():  # Freeing the emulator would wait for ever for its thread, so it is kept.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._ale))


class NativeGame(gym.Env, EzPickle):
    """
    Whole games with unclipped rewards, after no-op starts, frame skip, max-pooling and shrinking.

    :param with_spare: Begin the next game ahead on a second console. That takes as long as 20 steps,
        for which all other envs would wait.
    """

    def __init__(self, settings: GameSettings, with_spare: bool) -> None:
        EzPickle.__init__(self, settings, with_spare)
        self.settings = settings
        self.action_space = gym.spaces.Discrete(len(settings.action_meanings))
        # Channels first: VecFrameStack shifts whole frames many times faster than interleaved pixels.
        self.observation_space = gym.spaces.Box(0, 255, (1, settings.height, settings.width), np.uint8)
        self._consoles = [_Console(settings) for _ in range(1 + with_spare)]  # the first is in play
        self._shrink = Shrinker(settings.height, settings.width)
        self._info: dict[str, Any] = {}

    @property
    def ale(self) -> SimpleNamespace:
        """The one part of ``AtariEnv.ale`` that ``EpisodicLifeEnv`` asks for."""
        return SimpleNamespace(lives=lambda: self._info["lives"])

    def get_action_meanings(self) -> list[str]:
        return list(self.settings.action_meanings)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> AtariResetReturn:
        super().reset(seed=seed)
        console = self._consoles[0]
        if seed is not None or not self._info:
            for each in self._consoles:
                each.restart(int(self.np_random.integers(LARGEST_INT)))
        else:
            _, _, game_over, _, _ = console.wait()
            if game_over[0]:
                console.send(0)
                self._consoles.reverse()
            else:
                console.restart(-1)
        frame, _, _, info = self._collect()
        return frame, info

    def start_step(self, action: int) -> None:
        """Start playing ``action`` in the background. The next ``step`` collects the result."""
        if action not in range(len(self.settings.action_meanings)):  # the thread would never answer
            raise ValueError(f"Action {action} is not in {self.action_space}")
        if not self._info:  # like AtariEnv, a new or unpickled game is ready to play
            self.reset()
        self._consoles[0].send(action)

    def step(self, action: int) -> AtariStepReturn:
        if not self._consoles[0].busy:
            self.start_step(action)
        frames_before = self._info["episode_frame_number"]
        frame, reward, game_over, info = self._collect()
        # If an interrupted step ended the game, the console has begun the next one by itself.
        terminated = game_over or info["episode_frame_number"] < frames_before
        truncated = info["episode_frame_number"] >= (self.settings.max_frames or LARGEST_INT)
        return frame, reward, terminated, truncated, info

    def _collect(self) -> tuple[np.ndarray, float, bool, dict[str, Any]]:
        screens, rewards, game_over, _, infos = self._consoles[0].wait()
        self._info = {key: infos[key].item() for key in INFO_KEYS}
        frame = self._shrink(screens[0, 0]).reshape(1, self.settings.height, self.settings.width)
        return frame, float(rewards[0]), bool(game_over[0]), dict(self._info)

    def close(self) -> None:
        while self._consoles:
            self._consoles.pop().close()  # dropping it ends its thread


class FrameMonitor(Monitor):
    """
    A ``Monitor`` around a ``NativeGame`` that reports what one under ``AtariWrapper`` would.

    Lengths count frames, and scores include the no-op start, whose rewards the emulator drops.

    :param opening_scores: The score at each frame number that a no-op start can reach
    """

    def __init__(self, env: gym.Env, opening_scores: dict[int, float], **kwargs: Any) -> None:
        super().__init__(env, **kwargs)
        self._opening_scores = opening_scores

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        frame, info = super().reset(**kwargs)
        self.rewards.append(self._opening_scores.get(info["episode_frame_number"], 0.0))
        return frame, info

    def step(self, action: int) -> AtariStepReturn:
        writer, self.results_writer = self.results_writer, None  # the row waits for its length
        try:
            frame, reward, terminated, truncated, info = super().step(action)
        finally:
            self.results_writer = writer
        if terminated or truncated:
            length = info["episode_frame_number"] - min(self._opening_scores)
            info["episode"]["l"] = self.episode_lengths[-1] = length
            if writer is not None:
                writer.write_row(info["episode"])
        return frame, reward, terminated, truncated, info

"""SB3's Atari preprocessing, made right for every id and every game."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv
from stable_baselines3.common import atari_wrappers as sb3

from sb3_double_dueling.atari.shrink import Shrinker
from sb3_double_dueling.common.counts import as_count


class FastWarpFrame(sb3.WarpFrame):
    """SB3's ``WarpFrame`` with the same bytes, but faster, without OpenCV, and in colour if asked."""

    def __init__(self, env: gym.Env, width: int, height: int, grayscale: bool = True) -> None:
        super().__init__(env, width, height)
        if not grayscale:
            self.observation_space = gym.spaces.Box(0, 255, (height, width, 3), np.uint8)
        self._shrink = Shrinker(height, width, grayscale)

    def observation(self, frame: np.ndarray) -> np.ndarray:
        return self._shrink(frame)


class AtariWrapper(sb3.AtariWrapper):
    """
    SB3's ``AtariWrapper``, with exactly ``frame_skip`` frames a step for every id.

    The env's own frame skip (4 for ``ALE/Pong-v5``, 2 to 4 for ``Pong-v4``), which SB3 would
    multiply by ``frame_skip``, is turned off. Backgammon and Video Checkers, which have no
    NOOP action and which SB3 refuses, start without no-ops and without FIRE.

    :param env: An Atari env
    :param noop_max: Most no-op frames at the start of a game
    :param frame_skip: Emulator frames in a step
    :param screen_size: Side of the square frame
    :param terminal_on_life_loss: Whether a lost life ends the episode (the game goes on)
    :param clip_reward: Whether to replace each reward by its sign
    :param action_repeat_probability: Sticky actions, on top of the env's own
    :param grayscale: Whether frames are grey, or keep their three colours
    """

    def __init__(
        self,
        env: gym.Env,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
        grayscale: bool = True,
    ) -> None:
        game = env.unwrapped
        if not isinstance(game, AtariEnv):
            raise ValueError(f"AtariWrapper needs an Atari env, not {game}")
        if (shape := env.observation_space.shape or ())[2:] != (3,):
            raise ValueError(f"AtariWrapper needs RGB screens (obs_type='rgb'), not the shape {shape}")
        noop_max = as_count("noop_max", noop_max, 0)
        frame_skip, screen_size = as_count("frame_skip", frame_skip), as_count("screen_size", screen_size)
        if not 0 <= action_repeat_probability <= 1:
            raise ValueError(f"action_repeat_probability must be from 0 to 1, not {action_repeat_probability}")
        # The zoo does not pass `env_kwargs` to every env it builds, so the skip is turned off here.
        # Copies of the env are rebuilt from its constructor's arguments.
        if game._frameskip != 1:  # read first, so that another name in ale-py is an error
            game._frameskip = game._ezpickle_kwargs["frameskip"] = 1

        meanings = game.get_action_meanings()
        if action_repeat_probability > 0:
            if meanings[0] != "NOOP":
                raise ValueError(
                    "action_repeat_probability needs a NOOP action, which this game lacks; "
                    "set the env's repeat_action_probability instead"
                )
            env = sb3.StickyActionEnv(env, action_repeat_probability)
        if noop_max > 0 and meanings[0] == "NOOP":
            env = sb3.NoopResetEnv(env, noop_max)
        if frame_skip > 1:
            env = sb3.MaxAndSkipEnv(env, frame_skip)
        if terminal_on_life_loss:
            env = sb3.EpisodicLifeEnv(env)
        if meanings[1] == "FIRE":
            env = sb3.FireResetEnv(env)
        env = FastWarpFrame(env, screen_size, screen_size, grayscale)
        if clip_reward:
            env = sb3.ClipRewardEnv(env)
        gym.Wrapper.__init__(self, env)

    def _inspect(self, reader: Callable[[gym.Env], Any]) -> Any:
        """Lets ``env_method`` run ``reader`` on this env inside a ``SubprocVecEnv`` worker."""
        return reader(self)

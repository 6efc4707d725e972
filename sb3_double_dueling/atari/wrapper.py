"""SB3's Atari preprocessing, made right for every id and every game."""

import gymnasium as gym
from ale_py.env import AtariEnv
from stable_baselines3.common import atari_wrappers as sb3


def has_noop(action_meanings: list[str]) -> bool:
    """Whether action 0 does nothing. Backgammon and Video Checkers have no such action."""
    return action_meanings[0] == "NOOP"


def starts_with_fire(action_meanings: list[str]) -> bool:
    """Whether each life starts with actions 1 and 2, as in SB3's ``FireResetEnv``."""
    return len(action_meanings) >= 3 and action_meanings[1] == "FIRE"


class AtariWrapper(sb3.AtariWrapper):
    """
    SB3's ``AtariWrapper``, with exactly ``frame_skip`` frames a step for every id.

    The env's own frame skip (4 for ``ALE/Pong-v5``, 2 to 4 for ``Pong-v4``), which SB3 would
    multiply by ``frame_skip``, is turned off. Games with no NOOP action get no no-op start.

    :param env: An Atari env
    :param noop_max: Most no-op frames at the start of a game
    :param frame_skip: Emulator frames in a step
    :param screen_size: Side of the square grey frame
    :param terminal_on_life_loss: Whether a lost life ends the episode (the game goes on)
    :param clip_reward: Whether to replace each reward by its sign
    :param action_repeat_probability: Sticky actions, on top of the env's own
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
    ) -> None:
        game = env.unwrapped
        if not isinstance(game, AtariEnv):
            raise ValueError(f"AtariWrapper needs an Atari env, not {game}")
        # The zoo does not pass `env_kwargs` to every env it builds, so the skip is turned off here.
        # Copies of the env are rebuilt from its constructor's arguments.
        game._frameskip = game._ezpickle_kwargs["frameskip"] = 1

        meanings = game.get_action_meanings()
        if action_repeat_probability > 0:
            env = sb3.StickyActionEnv(env, action_repeat_probability)
        if noop_max > 0 and has_noop(meanings):
            env = sb3.NoopResetEnv(env, noop_max)
        if frame_skip > 1:
            env = sb3.MaxAndSkipEnv(env, frame_skip)
        if terminal_on_life_loss:
            env = sb3.EpisodicLifeEnv(env)
        if starts_with_fire(meanings):
            env = sb3.FireResetEnv(env)
        env = sb3.WarpFrame(env, screen_size, screen_size)
        if clip_reward:
            env = sb3.ClipRewardEnv(env)
        gym.Wrapper.__init__(self, env)

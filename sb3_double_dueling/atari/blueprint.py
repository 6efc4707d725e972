"""Read how an ordinary Atari env was built, and build the same env on the native emulator."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from ale_py import Action
from ale_py.env import AtariEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.monitor import Monitor

from sb3_double_dueling.atari.emulator import FrameMonitor, GameSettings, NativeGame
from sb3_double_dueling.atari.wrapper import AtariWrapper, FastWarpFrame

# From the inside out. Any may be missing but the game and WarpFrame.
KNOWN_LAYERS = (
    AtariEnv,
    PassiveEnvChecker,
    OrderEnforcing,
    Monitor,
    sb3.StickyActionEnv,
    sb3.NoopResetEnv,
    sb3.MaxAndSkipEnv,
    sb3.EpisodicLifeEnv,
    sb3.FireResetEnv,
    sb3.WarpFrame,
    FastWarpFrame,
    sb3.ClipRewardEnv,
    sb3.AtariWrapper,
    AtariWrapper,
)
# These work on whole steps, so SB3's own classes serve the native env too.
STEP_WRAPPERS = (sb3.EpisodicLifeEnv, sb3.FireResetEnv, sb3.ClipRewardEnv)
FIXED_OPTIONS = {"mode": None, "difficulty": None, "obs_type": "rgb", "continuous": False, "sound_obs": False}


@dataclass(frozen=True)
class Blueprint:
    """An env's construction, in a form that can be sent between processes."""

    settings: GameSettings
    step_wrappers: list[type]
    monitor_kwargs: dict[str, Any] | None
    monitor_start: float
    opening_scores: dict[int, float]
    spec: gym.envs.registration.EnvSpec | None

    def build(self, with_spare: bool) -> gym.Env:
        env: gym.Env = NativeGame(self.settings, with_spare)
        env.spec = self.spec
        if self.monitor_kwargs is not None:
            # The Monitor that this one replaces has already started the file, or kept an older one.
            env = monitor = FrameMonitor(env, self.opening_scores, override_existing=False, **self.monitor_kwargs)
            monitor.t_start = self.monitor_start
        for wrapper in self.step_wrappers:
            env = wrapper(env)
        return env


def read_blueprint(env: gym.Env) -> Blueprint | str:
    """
    Describe ``env`` (restarting its game), or say what the native emulator cannot reproduce in it.

    The reason is returned because raising it in a ``SubprocVecEnv`` worker would only end the worker.
    """
    chain: list[Any] = [env]
    while isinstance(chain[0], gym.Wrapper):
        chain.insert(0, chain[0].env)
    if obstacle := _find_obstacle(chain):
        return obstacle

    game, layers = chain[0], {type(layer): layer for layer in chain}

    def option(wrapper: type, name: str, default: Any) -> Any:
        return getattr(layers[wrapper], name) if wrapper in layers else default

    env_stickiness = game.ale.getFloat("repeat_action_probability")
    wrapper_stickiness = option(sb3.StickyActionEnv, "action_repeat_probability", 0.0)
    if env_stickiness and wrapper_stickiness:
        return "sticky actions from both repeat_action_probability and action_repeat_probability"
    height, width, _ = chain[-1].observation_space.shape
    settings = GameSettings(
        game=game._game,
        action_meanings=tuple(game.get_action_meanings()),
        full_action_space=game._ezpickle_kwargs["full_action_space"],
        repeat_action_probability=env_stickiness or wrapper_stickiness,
        max_frames=game.ale.getInt("max_num_frames_per_episode"),
        noop_max=option(sb3.NoopResetEnv, "noop_max", 0),
        frame_skip=option(sb3.MaxAndSkipEnv, "_skip", 1),
        screen_shape=game.observation_space.shape[:2],
        height=height,
        width=width,
    )
    return Blueprint(
        settings,
        step_wrappers=[wrapper for wrapper in STEP_WRAPPERS if wrapper in layers],
        monitor_kwargs=_monitor_kwargs(layers[Monitor]) if Monitor in layers else None,
        monitor_start=option(Monitor, "t_start", 0.0),
        opening_scores=_play_opening(game, settings.noop_max),
        spec=game.spec,
    )


def _find_obstacle(chain: list[Any]) -> str | None:
    game = chain[0]
    if type(game) is not AtariEnv:
        return f"{type(game).__name__}, which is not ale-py's AtariEnv"
    if any(isinstance(layer, AtariWrapper) and layer.observation_space.shape[2] == 3 for layer in chain):  # type: ignore[index]
        return "grayscale=False"
    allowed_next = iter(KNOWN_LAYERS)
    for layer in chain:
        if type(layer) not in allowed_next:  # consumes the iterator, and so checks the order too
            return f"the wrapper {type(layer).__name__} in {chain[-1]}"
    if not any(isinstance(layer, sb3.WarpFrame) for layer in chain):
        return "raw screens; add sb3_double_dueling.atari.AtariWrapper as the env_wrapper"
    for name, value in FIXED_OPTIONS.items():
        if game._ezpickle_kwargs[name] != value:
            return f"{name}={game._ezpickle_kwargs[name]!r}"
    if game._frameskip != 1:
        return (
            f"the env's own frameskip={game._frameskip} under SB3's wrappers; "
            "use sb3_double_dueling.atari.AtariWrapper, which turns it off"
        )
    return None


def _play_opening(game: AtariEnv, noop_max: int) -> dict[int, float]:
    """The score by frame number during a no-op start. Some games do not begin at frame 0."""
    game.ale.reset_game()
    score = 0.0
    scores = {game.ale.getEpisodeFrameNumber(): score}
    for _ in range(noop_max):
        score += game.ale.act(Action.NOOP)
        scores[game.ale.getEpisodeFrameNumber()] = score
    return scores


def _monitor_kwargs(monitor: Monitor) -> dict[str, Any]:
    writer = monitor.results_writer
    return {
        "filename": None if writer is None else writer.file_handler.name,
        "allow_early_resets": monitor.allow_early_resets,
        "reset_keywords": monitor.reset_keywords,
        "info_keywords": monitor.info_keywords,
    }

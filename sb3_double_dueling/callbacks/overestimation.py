"""Predicted Q against the return really obtained (van Hasselt, Guez and Silver 2016, figure 3)."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_double_dueling.callbacks.csv_log import CsvLog, state_without_run
from sb3_double_dueling.common.counts import as_count
from sb3_double_dueling.envs.episodes import (
    MAX_EPISODES,
    Episode,
    global_random_state_kept,
    normalized_as_in_training,
    play_episodes,
    q_function_of,
    rules_of,
)
from sb3_double_dueling.storage.files import atomic_write, warn_if_unwritten

NEGLIGIBLE_DISCOUNT = 0.01
# Half an hour of Atari, whose own limit this is.
DEFAULT_MAX_STEPS = 27_000
_FIRST_HEADER = b"timesteps,predicted_q,true_return,overestimation,n_states,n_left_out\n"


class Overestimation(NamedTuple):
    """
    One measurement. The three values are means over the same states, and NaN if no state could be used.

    :param timesteps: Env steps of training so far
    :param predicted_q: The highest Q-value
    :param true_return: The discounted return that the greedy policy went on to obtain
    :param overestimation: The first less the second
    :param n_states: How many states the means are over
    :param n_left_out: How many were too near a time limit that could not be lifted
    :param seen_overestimation: What Q promised for the steps up to the time limit, less what they paid. It takes
        no step beyond the limit, so it is there when the three values are not
    :param seen_share: How much of an error that all states share would show in that, from 0 to 1
    """

    timesteps: int
    predicted_q: float
    true_return: float
    overestimation: float
    n_states: int
    n_left_out: int
    seen_overestimation: float
    seen_share: float


def measure_overestimation(
    model: BaseAlgorithm,
    envs: Sequence[VecEnv],
    n_episodes: int,
    *,
    seed: int | Sequence[int] = 0,
    max_steps: int = DEFAULT_MAX_STEPS,
    on_step: Callable[[], None] = lambda: None,
) -> Overestimation:
    """
    Compare max Q with the discounted return at each state of some greedy episodes.

    :param model: One of our variants, stock DQN or QR-DQN
    :param envs: Envs apart from the training env, and wrapped like it
    :param n_episodes: How many episodes to play (on Atari, whole games)
    :param seed: Decides the episodes
    :param max_steps: The time limit for an env without a ``TimeLimit`` wrapper
    :param on_step: Called before each step. It may raise, to end the measurement
    """
    gamma: float = model.gamma  # type: ignore[attr-defined]
    horizon = _horizon(gamma)
    roll_on = int(min(horizon, max(max_steps, DEFAULT_MAX_STEPS))) if math.isfinite(horizon) else 0
    # A replay that counts a time limit as a termination teaches a return that ends there.
    bootstraps = getattr(getattr(model, "replay_buffer", None), "handle_timeout_termination", True)
    q_function = q_function_of(model)

    def q_values(observations: Any) -> np.ndarray:
        on_step()
        return q_function(observations)

    with global_random_state_kept(), ExitStack() as stack:
        for env in envs:
            stack.enter_context(normalized_as_in_training(model, env))
            limit = stack.enter_context(_time_limit_extended(env, roll_on if bootstraps else 0)) or max_steps
        episodes = play_episodes(q_values, envs, n_episodes, seed=seed, max_steps=limit + roll_on, **rules_of(model))

    # Steps too near a cut go from every episode. Keeping them from those that ended
    # in time would select states by their outcome.
    cut = [episode for episode in episodes if episode.cut and (bootstraps or not episode.truncated)]
    earliest_cut = min((len(episode.rewards) for episode in cut), default=None)
    usable = limit if earliest_cut is None else int(np.clip(earliest_cut - horizon + 1, 0, limit))
    predicted = np.concatenate([episode.max_q[:usable] for episode in episodes])
    obtained = np.concatenate([_returns(episode, gamma)[:usable, 0] for episode in episodes])
    n_left_out = sum(min(len(episode.rewards), limit) for episode in episodes) - len(predicted)
    q, true_return = (float(predicted.mean()), float(obtained.mean())) if usable else (math.nan, math.nan)
    seen = _seen(episodes, gamma, None if earliest_cut is None else earliest_cut - 1, limit)
    return Overestimation(model.num_timesteps, q, true_return, q - true_return, len(predicted), n_left_out, *seen)


def _seen(episodes: list[Episode], gamma: float, end: int | None, limit: int) -> tuple[float, float]:
    """
    The overestimation and its share, over the first ``end`` steps of every episode.

    For k steps to go, Q promises Q(now) - gamma^k Q(then). If Q is right, that is their mean discounted reward.
    """
    errors, shares = [], []
    for episode in episodes:
        returns, discounts = _returns(episode, gamma, end).T
        later = episode.max_q[len(returns)] if len(returns) < len(episode.max_q) else 0.0
        errors += (episode.max_q[: len(returns)] - discounts * later - returns)[:limit].tolist()
        shares += (1 - discounts)[:limit].tolist()
    return (float(np.mean(errors)), float(np.mean(shares))) if errors else (math.nan, math.nan)


def _horizon(gamma: float) -> float:
    """The number of steps after which the discount is negligible."""
    if gamma >= 1:
        return math.inf
    return 1 if gamma <= 0 else math.floor(math.log(NEGLIGIBLE_DISCOUNT) / math.log(gamma)) + 1


def _returns(episode: Episode, gamma: float, end: int | None = None) -> np.ndarray:
    """For each of the first ``end`` states, the discounted rewards up to there, and the discount on what follows."""
    rewards, terminals = episode.rewards[:end], episode.terminals[:end]
    rows, future, discount = [], 0.0, float(len(rewards) < len(episode.rewards))
    for reward, terminal in zip(reversed(rewards), reversed(terminals), strict=True):
        future, discount = (reward, 0.0) if terminal else (reward + gamma * future, gamma * discount)
        rows.append((future, discount))
    return np.reshape(rows[::-1], (-1, 2))


@contextmanager
def _time_limit_extended(env: VecEnv, extra_steps: int) -> Iterator[int | None]:
    """Lengthen Gymnasium's ``TimeLimit`` for a while. Gives the original limit, or None if there is none."""
    # Found by its attributes, which no public method changes: the zoo replaces the class itself.
    if not (env.has_attr("_max_episode_steps") and env.has_attr("_elapsed_steps")):
        yield None
        return
    limit = env.get_attr("_max_episode_steps")[0]
    env.env_method("set_wrapper_attr", "_max_episode_steps", limit + extra_steps)
    try:
        yield limit
    finally:
        env.env_method("set_wrapper_attr", "_max_episode_steps", limit)


class OverestimationCallback(BaseCallback):
    """
    Measure, on separate greedy episodes, how far max Q lies above the discounted return really obtained.

    Both are in the units that the agent trains on. The agent's own Q never stands in for the return:
    episodes roll on past a time limit until the discount is below 1%, and where the env does not
    allow that, the states too near the cut are left out and counted. ``seen_overestimation`` then
    has what can be measured without them. Training is not affected.

    The results are in ``history``, in the SB3 logger under ``overestimation/``, and in the CSV.

    :param eval_env: An env apart from the training env, and wrapped like it. The zoo fills it in
    :param eval_freq: Measure every this many env steps (summed over envs), and when training ends
    :param n_eval_episodes: Episodes for each measurement (on Atari, whole games)
    :param csv_path: Where to write the measurements. A continued run keeps the rows up to its step
    :param max_steps: The time limit for an env without a ``TimeLimit`` wrapper
    :param seed: Decides the episodes, together with the step
    """

    def __init__(
        self,
        eval_env: gym.Env | VecEnv | None = None,
        eval_freq: int = 10_000,
        n_eval_episodes: int = 10,
        csv_path: str | os.PathLike[str] | None = None,
        max_steps: int = DEFAULT_MAX_STEPS,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.eval_env = eval_env
        self.eval_freq = as_count("eval_freq", eval_freq, 1)
        self.n_eval_episodes = as_count("n_eval_episodes", n_eval_episodes, 1, MAX_EPISODES)
        self.csv_path = csv_path
        self.max_steps = as_count("max_steps", max_steps, 1)
        self.seed = as_count("seed", seed, 0)
        self.history: list[Overestimation] = []
        self._log = CsvLog(Overestimation._fields)

    def __getstate__(self) -> dict[str, Any]:
        # Once it has been used, the results are what is wanted, and the env may hold processes or an emulator.
        state = state_without_run(self)
        if state.pop("_env", None) is not None:
            state["eval_env"] = None
        return state

    def _init_callback(self) -> None:
        env = self.eval_env
        if not isinstance(env, gym.Env | VecEnv):
            raise ValueError(f"eval_env must be an env, wrapped like the training env; got {env!r}")
        self._env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
        if _base_envs(self._env) & _base_envs(self.training_env):
            raise ValueError("eval_env is the training env: measuring on it would break training's episodes")
        for wrapper in (ClipRewardEnv, EpisodicLifeEnv):
            if self._env.env_is_wrapped(wrapper)[0] != self.training_env.env_is_wrapped(wrapper)[0]:
                raise ValueError(
                    f"Only one of eval_env and the training env has {wrapper.__name__}, "
                    "so Q and the return would be in different units: wrap both alike"
                )
        # Fail now, not at the first measurement.
        with normalized_as_in_training(self.model, self._env):
            q_function = q_function_of(self.model)
        if self._env.action_space != self.model.action_space:
            raise ValueError(f"eval_env has the actions {self._env.action_space}, not {self.model.action_space}")
        try:
            q_function(self._env.observation_space.sample())
        except ValueError as error:
            raise ValueError(f"eval_env's observations do not fit the model: wrap both envs alike. {error}") from error

    def _on_training_start(self) -> None:
        _add_seen_columns(self.csv_path)
        self._log.start(self.csv_path, self.model)
        rows = (map(_number, row.split(",")) for row in self._log.rows())
        self.history = [Overestimation(*row) for row in rows]  # type: ignore[arg-type]
        self._period = self.num_timesteps // self.eval_freq

    def _on_step(self) -> bool:
        period = self.num_timesteps // self.eval_freq
        # The last step waits for the end of training, since updates follow it.
        if period > self._period and self.num_timesteps < self.model._total_timesteps:
            self._period = period
            self._measure()
        return True

    def _on_training_end(self) -> None:
        self._measure()
        self._log.flush()

    def _on_evaluation_step(self) -> None:
        """Where a checkpoint callback can put a long measurement off."""

    def _measure(self) -> None:
        if self.history and self.history[-1].timesteps == self.model.num_timesteps:
            return
        result = measure_overestimation(
            self.model,
            [self._env],
            self.n_eval_episodes,
            seed=(self.seed, self.model.num_timesteps),
            max_steps=self.max_steps,
            on_step=self._on_evaluation_step,
        )
        if not result.n_states:
            warnings.warn(
                "The env cut its episodes too soon for any state's whole return to be known, so only "
                "seen_overestimation is measured. For the rest, switch off eval_env's own time limit, "
                "and wrap it in Gymnasium's TimeLimit, which the measurement can lengthen.",
                stacklevel=1,
            )
        self.history.append(result)
        self._log.append(",".join(map(str, result)) + "\n")
        self._log.flush()
        for name, value in zip(result._fields[1:], result[1:], strict=True):
            self.logger.record(f"overestimation/{name}", value)
        self.logger.record("time/total_timesteps", result.timesteps, exclude="tensorboard")
        with warn_if_unwritten("SB3's log"):
            self.logger.dump(result.timesteps)


def _add_seen_columns(csv_path: str | os.PathLike[str] | None) -> None:
    """Bring a file of version 0.1.0 up to date, so that its run can go on."""
    if csv_path is None or not os.path.isfile(csv_path):
        return
    with open(csv_path, "rb") as file:
        if file.read(len(_FIRST_HEADER)) != _FIRST_HEADER:
            return
        rows = file.read().replace(b"\n", b",nan,nan\n")
    with atomic_write(csv_path) as new:
        new.write(",".join(Overestimation._fields).encode() + b"\n" + rows)


def _base_envs(env: VecEnv) -> set[int]:
    """The identities of the objects that hold the episodes in progress."""
    inner = env.unwrapped
    return {id(member.unwrapped) for member in inner.envs} if isinstance(inner, DummyVecEnv) else {id(inner)}


def _number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)

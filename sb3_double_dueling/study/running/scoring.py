"""Scoring agents, and the policies that do not learn, on episodes that training never saw."""

import inspect
import math
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_double_dueling.actions import actions_for
from sb3_double_dueling.callbacks.overestimation import measure_overestimation
from sb3_double_dueling.envs.episodes import (
    global_random_state_kept,
    monitored_rewards,
    normalized_as_in_training,
    play_episodes,
    q_function_of,
    rules_of,
)
from sb3_double_dueling.envs.masks import METHOD, MaskReader
from sb3_double_dueling.study.running.adapters import with_mask_method
from sb3_double_dueling.study.running.envs import is_atari
from sb3_double_dueling.study.running.jobs import Job

# Episodes played side by side, which share each forward pass.
N_ENVS = 10
# These three are upper bounds: none exceeds the number of final episodes.
CURVE_EPISODES = 5
FINAL_OVERESTIMATION_EPISODES = 20
CONSTANT_ACTION_EPISODES = 10
# The time limit of evaluation in an env that has none, where a greedy policy can go round for ever.
STEP_CAP = 10_000
# No episode is longer, whatever its env's limit. This is half an hour of Atari frames.
LONGEST_EPISODE = 108_000
# Constant actions are compared over this many steps of a game. Many of them stall it until its time limit.
TRIAL_STEPS = 6000

# Each use of a seed gets episodes of its own.
_CURVE, _OVERESTIMATION, _FINAL, _CHOICE = range(1, 5)


def has_q_values(model: BaseAlgorithm) -> bool:
    return hasattr(model.policy, "q_net") or hasattr(model.policy, "quantile_net")


def uses_masks(model: BaseAlgorithm) -> bool:
    takes_masks = "action_masks" in inspect.signature(model.predict).parameters
    return rules_of(model)["use_masking"] if has_q_values(model) else takes_masks


class Scorer:
    """Evaluates in envs that the zoo builds and wraps as it does the training env."""

    def __init__(self, job: Job, manager: ExperimentManager, model: Any) -> None:
        self._job, self._manager, self._model = job, manager, model
        #: Called at each step of an evaluation, which it can end by raising
        self.on_step: Callable[[], None] = lambda: None
        # Asking the env also finds a TimeLimit that a wrapper or the user's function has put on.
        is_game = is_atari(job.spec)
        has_limit = not is_game and model.env.has_attr("_max_episode_steps")
        self.time_limit: int | None = model.env.get_attr("_max_episode_steps")[0] if has_limit else None
        self.step_cap = LONGEST_EPISODE if is_game or has_limit else STEP_CAP
        needs_cap = not is_game and (self.time_limit or math.inf) > self.step_cap
        self._cap = {"max_episode_steps": self.step_cap} if needs_cap else {}

    def curve_point(self) -> dict[str, float]:
        """A cheap evaluation during training."""
        n_episodes = min(CURVE_EPISODES, self._job.eval_episodes)
        seed = (_CURVE, self._job.seed, self._model.num_timesteps)
        return self.point(self._play(None, n_episodes, seed, self._job.eval_epsilon), n_episodes)

    def point(self, episodes: list[dict[str, Any]], n_greedy: int = FINAL_OVERESTIMATION_EPISODES) -> dict[str, float]:
        """A row of the curves: the episodes' score, and the overestimation on ``n_greedy`` others."""
        row = {"timesteps": self._model.num_timesteps, "score": float(np.mean([each["score"] for each in episodes]))}
        if has_q_values(self._model):
            n_greedy = min(n_greedy, self._job.eval_episodes)
            seed = (_OVERESTIMATION, self._job.seed, self._model.num_timesteps)
            with self._envs(n_greedy, seed) as envs:
                row |= measure_overestimation(self._model, envs, n_greedy, seed=seed)._asdict()
        return row | {"success_rate": success_rate(episodes), "n_capped": sum(each["capped"] for each in episodes)}

    def final_episodes(self) -> list[dict[str, Any]]:
        return self._test(None, self._job.eval_episodes, self._job.eval_epsilon)

    def references(self) -> dict[str, list[dict[str, Any]]]:
        """The episodes of a random policy and, on Atari, of the best constant action."""
        episodes = {"Random policy": self._test(0, self._job.eval_episodes, epsilon=1)}
        if is_atari(self._job.spec):
            with self._envs(1, (_CHOICE,)) as envs:
                names = envs[0].env_method("get_action_meanings")[0]
            n_actions = self._model.action_space.n
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "An evaluation episode had not ended")
                trials = [self._play(action, 2, (_CHOICE,), 0, TRIAL_STEPS) for action in range(n_actions)]
            best = int(np.argmax([sum(game["score"] for game in games) for games in trials]))
            n_episodes = min(CONSTANT_ACTION_EPISODES, self._job.eval_episodes)
            episodes[f"Always {names[best]}"] = self._test(best, n_episodes, epsilon=0)
        return episodes

    def _test(self, action: int | None, n_episodes: int, epsilon: float) -> list[dict[str, Any]]:
        # Unless test seeds are listed, each training seed has its own episodes, so that
        # the luck of the draw is part of the spread between seeds.
        return [
            {"test_seed": seed, **row}
            for seed in self._job.test_seeds or [self._job.seed]
            for row in self._play(action, n_episodes, (_FINAL, seed), epsilon)
        ]

    def _play(
        self, action: int | None, n_episodes: int, seed: Sequence[int], epsilon: float, max_steps: int | None = None
    ) -> list[dict]:
        """:param action: The one to repeat, or None for the model's"""
        model, options = self._model, {"seed": seed, "max_steps": max_steps or self.step_cap}
        with self._envs(n_episodes, seed) as envs:
            if action is None and has_q_values(model):
                options |= rules_of(model) | {"epsilon": epsilon}
                episodes = play_episodes(q_function_of(model), envs, n_episodes, **options)  # type: ignore[arg-type]
            else:
                player, masked = (model, uses_masks(model)) if action is None else (action, self._job.has_masks)
                played = [_PlayedBy(env, player, epsilon, masked) for env in envs]
                no_q = np.zeros((len(envs), 1))
                episodes = play_episodes(lambda _: no_q, played, n_episodes, use_masking=False, **options)  # type: ignore[arg-type]
        rows = []
        for episode in episodes:
            if not episode.env_rewards:
                raise ValueError("Scores are read from each env's Monitor, which a vec_env_wrapper has replaced")
            score = sum(episode.env_rewards)
            if not np.isfinite(score):
                raise ValueError(f"An evaluation episode scored {score}: the env gave a reward that is not finite")
            is_capped = episode.cut and (
                not episode.truncated or (bool(self._cap) and len(episode.env_rewards) >= self.step_cap)
            )
            row = {"score": score, "steps": len(episode.rewards), "capped": int(is_capped)}
            rows.append(row | {"success": self._successes.get(id(episode.env_rewards), math.nan)})
        return rows

    @contextmanager
    def _envs(self, n_episodes: int, seed: Sequence[int]) -> Iterator[list[VecEnv]]:
        """New envs, so that no evaluation depends on an earlier one."""
        self._manager.eval_env_kwargs = self._manager.env_kwargs | self._cap
        self._successes: dict[int, float] = {}
        with seeded(int(np.random.SeedSequence(seed).generate_state(1)[0])), ExitStack() as stack:
            envs = []
            for _ in range(min(n_episodes, N_ENVS)):
                envs.append(stack.enter_context(closing(self._manager.create_envs(1, eval_env=True))))
                stack.enter_context(normalized_as_in_training(self._model, envs[-1]))
            yield [_Watched(env, self.on_step, self._successes) for env in envs]


def success_rate(episodes: list[dict[str, Any]]) -> float:
    """NaN if the env never says. An episode that was cut before it could is no success."""
    successes = np.array([episode["success"] for episode in episodes])
    return math.nan if np.isnan(successes).all() else float(np.nansum(successes) / len(successes))


class _Watched(VecEnvWrapper):
    def __init__(self, env: VecEnv, on_step: Callable[[], None], successes: dict[int, float]) -> None:
        super().__init__(env)
        self._on_step, self._successes = on_step, successes

    def reset(self) -> Any:
        observations = self.venv.reset()
        self._game = monitored_rewards(self.venv)
        return observations

    def step_wait(self) -> Any:
        self._on_step()
        _, _, (done,), (info,) = result = self.venv.step_wait()
        if done and self._game and info.get("is_success") is not None:
            self._successes[id(self._game[0])] = float(info["is_success"])
        return result


class _PlayedBy(VecEnvWrapper):
    """
    An env together with a player that has no Q-values, such as PPO. From outside it has one action: let it move.

    :param player: A model, or an action to repeat
    """

    def __init__(self, env: VecEnv, player: Any, epsilon: float, is_masked: bool) -> None:
        super().__init__(env, action_space=gym.spaces.Discrete(1))
        self._player, self._epsilon, self._is_masked = player, epsilon, is_masked
        self._space = deepcopy(env.action_space)

    def seed(self, seed: int | None = None) -> Any:
        self._space.seed(None if seed is None else seed + 1)  # not the env's own stream
        return self.venv.seed(seed)

    def reset(self) -> Any:
        self._observations, self._state, self._starts = self.venv.reset(), None, np.ones(1, bool)
        self._masks = MaskReader(self.venv, actions_for(self._space), self._observations) if self._is_masked else None
        return self._observations

    def step_async(self, _: np.ndarray) -> None:
        masks = {} if self._masks is None else {"action_masks": self._masks.current.copy()}
        if isinstance(self._player, int):
            actions = np.array([self._player])
        else:
            actions, self._state = self._player.predict(self._observations, self._state, self._starts, True, **masks)
        if self._space.np_random.random() < self._epsilon:
            actions = np.array([_random_action(self._space, *masks.values())])
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        self._observations, _, self._starts, infos = result = self.venv.step_wait()
        if self._masks is not None:
            self._masks.step(self._observations, self._starts, infos)
        return result


def _random_action(space: gym.Space, mask: Any = None) -> Any:
    if mask is None:
        return space.sample()
    actions = actions_for(space, 0)
    return actions.to_env(actions.random(1, space.np_random, actions.live_mask(mask, 1, "The env's mask")))[0]


def play_randomly(env: gym.Env, has_masks: bool, seconds: float) -> Iterator[tuple[Any, ...]]:
    """What ``step`` returns under seeded random actions, legal ones if the env has masks."""
    env, space, deadline = with_mask_method(env), deepcopy(env.action_space), time.monotonic() + seconds
    space.seed(0)
    env.reset(seed=0)
    while time.monotonic() < deadline:
        result = env.step(_random_action(space, [env.get_wrapper_attr(METHOD)()] if has_masks else None))
        yield result
        if any(result[2:4]):
            env.reset()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, since many envs draw from them."""
    with global_random_state_kept():
        random.seed(seed)
        np.random.seed(seed)
        th.default_generator.manual_seed(seed)  # th.manual_seed would reach every device, even one not yet in use.
        yield

"""Scoring agents, and the policies that do not learn, on episodes that training never saw."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_double_dueling.callbacks.overestimation import measure_overestimation
from sb3_double_dueling.common.arrays import n_samples
from sb3_double_dueling.envs.episodes import (
    QFunction,
    global_random_state_kept,
    normalized_as_in_training,
    play_episodes,
    q_function_of,
)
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

# Each use of a seed gets episodes of its own.
_CURVE, _OVERESTIMATION, _FINAL, _CHOICE = range(1, 5)


class Scorer:
    """Evaluates in envs that the zoo builds and wraps as it does the training env."""

    def __init__(self, job: Job, manager: ExperimentManager, model: BaseAlgorithm) -> None:
        self._job, self._manager, self._model = job, manager, model
        #: Called at each step of an evaluation, which it can end by raising
        self.on_step: Callable[[], None] = lambda: None
        limit = manager.env_kwargs.get("max_episode_steps") or job.spec.max_episode_steps or -1  # Gymnasium's "none"
        is_endless = limit < 0 and not is_atari(job.spec)
        self.step_cap = STEP_CAP if is_endless else LONGEST_EPISODE
        self._cap = {"max_episode_steps": self.step_cap} if is_endless or limit > self.step_cap else {}

    def curve_point(self) -> dict[str, float]:
        """A cheap evaluation during training."""
        n_episodes = min(CURVE_EPISODES, self._job.eval_episodes)
        seed = (_CURVE, self._job.seed, self._model.num_timesteps)
        episodes = self._play(q_function_of(self._model), n_episodes, seed, self._job.eval_epsilon)
        return self.point(episodes, n_episodes)

    def point(self, episodes: list[dict[str, Any]], n_greedy: int = FINAL_OVERESTIMATION_EPISODES) -> dict[str, float]:
        """A row of the curves: the episodes' score, and the overestimation on ``n_greedy`` others."""
        n_greedy = min(n_greedy, self._job.eval_episodes)
        seed = (_OVERESTIMATION, self._job.seed, self._model.num_timesteps)
        with self._envs(n_greedy, seed) as envs:
            measured = measure_overestimation(self._model, envs, n_greedy, seed=seed)._asdict()
        score = float(np.mean([row["score"] for row in episodes]))
        return {"score": score, **measured, "n_capped": sum(row["capped"] for row in episodes)}

    def final_episodes(self) -> list[dict[str, Any]]:
        return self._test(q_function_of(self._model), self._job.eval_episodes, self._job.eval_epsilon)

    def references(self) -> dict[str, list[dict[str, Any]]]:
        """The episodes of a random policy and, on Atari, of the best constant action."""
        n_actions = int(self._model.action_space.n)  # type: ignore[attr-defined]
        episodes = {"Random policy": self._test(_always(0, n_actions), self._job.eval_episodes, epsilon=1)}
        if is_atari(self._job.spec):
            with self._envs(1, (_CHOICE,)) as envs:
                names = envs[0].env_method("get_action_meanings")[0]
                trials = [
                    play_episodes(_always(action, n_actions), envs, 2, seed=_CHOICE, max_steps=self.step_cap)
                    for action in range(n_actions)
                ]
            best = int(np.argmax([sum(sum(game.env_rewards) for game in games) for games in trials]))
            n_episodes = min(CONSTANT_ACTION_EPISODES, self._job.eval_episodes)
            episodes[f"Always {names[best]}"] = self._test(_always(best, n_actions), n_episodes, epsilon=0)
        return episodes

    def _test(self, q_function: QFunction, n_episodes: int, epsilon: float) -> list[dict[str, Any]]:
        # Unless test seeds are listed, each training seed has its own episodes, so that
        # the luck of the draw is part of the spread between seeds.
        return [
            {"test_seed": seed, **row}
            for seed in self._job.test_seeds or [self._job.seed]
            for row in self._play(q_function, n_episodes, (_FINAL, seed), epsilon)
        ]

    def _play(self, q_function: QFunction, n_episodes: int, seed: Sequence[int], epsilon: float) -> list[dict]:
        with self._envs(n_episodes, seed) as envs:
            episodes = play_episodes(q_function, envs, n_episodes, seed=seed, epsilon=epsilon, max_steps=self.step_cap)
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
            rows.append({"score": score, "steps": len(episode.rewards), "capped": int(is_capped)})
        return rows

    @contextmanager
    def _envs(self, n_episodes: int, seed: Sequence[int]) -> Iterator[list[VecEnv]]:
        """New envs, so that no evaluation depends on an earlier one."""
        self._manager.eval_env_kwargs = self._manager.env_kwargs | self._cap
        with seeded(int(np.random.SeedSequence(seed).generate_state(1)[0])), ExitStack() as stack:
            envs = []
            for _ in range(min(n_episodes, N_ENVS)):
                envs.append(stack.enter_context(closing(self._manager.create_envs(1, eval_env=True))))
                stack.enter_context(normalized_as_in_training(self._model, envs[-1]))
            yield [_Watched(env, self.on_step) for env in envs]


class _Watched(VecEnvWrapper):
    def __init__(self, env: VecEnv, on_step: Callable[[], None]) -> None:
        super().__init__(env)
        self._on_step = on_step

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        self._on_step()
        return self.venv.step_wait()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, since many envs draw from them."""
    with global_random_state_kept():
        random.seed(seed)
        np.random.seed(seed)
        th.default_generator.manual_seed(seed)  # th.manual_seed would reach every device, even one not yet in use.
        yield


def _always(action: int, n_actions: int) -> QFunction:
    def q_values(observations: Any) -> np.ndarray:
        return np.tile(np.eye(1, n_actions, action), (n_samples(observations), 1))

    return q_values

"""Scoring agents, and the policies that do not learn, on episodes that training never saw."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.callbacks.overestimation import measure_overestimation
from sb3_double_dueling.episodes import (
    QFunction,
    global_random_state_kept,
    normalized_as_in_training,
    play_episodes,
    q_function_of,
)
from sb3_double_dueling.observations import n_samples
from sb3_double_dueling.study.envs import is_atari
from sb3_double_dueling.study.jobs import Job

# Episodes played side by side, which share each forward pass.
N_ENVS = 10
# These three are upper bounds: none exceeds the number of final episodes.
CURVE_EPISODES = 5
FINAL_OVERESTIMATION_EPISODES = 20
CONSTANT_ACTION_EPISODES = 10
# The time limit of evaluation in an env that has none, where a greedy policy can go round for ever.
STEP_CAP = 10_000

# Each use of a seed gets episodes of its own.
_CURVE, _OVERESTIMATION, _FINAL, _CHOICE = range(1, 5)


class Scorer:
    """Evaluates in envs that the zoo builds and wraps as it does the training env."""

    def __init__(self, job: Job, manager: ExperimentManager, model: BaseAlgorithm) -> None:
        self._job, self._manager, self._model = job, manager, model
        has_limit = job.spec.max_episode_steps or "max_episode_steps" in manager.env_kwargs or is_atari(job.spec)
        self._cap = {} if has_limit else {"max_episode_steps": STEP_CAP}

    def curve_point(self) -> dict[str, float]:
        """A cheap evaluation during training."""
        n_episodes = min(CURVE_EPISODES, self._job.eval_episodes)
        seed = (_CURVE, self._job.seed, self._model.num_timesteps)
        episodes = self._play(q_function_of(self._model), n_episodes, seed, self._job.eval_epsilon)
        return {
            "score": float(np.mean([row["score"] for row in episodes])),
            **self.overestimation(n_episodes),
        }

    def overestimation(self, n_episodes: int = FINAL_OVERESTIMATION_EPISODES) -> dict[str, float]:
        n_episodes = min(n_episodes, self._job.eval_episodes)
        seed = (_OVERESTIMATION, self._job.seed, self._model.num_timesteps)
        with self._envs(n_episodes, seed) as envs:
            return measure_overestimation(self._model, envs, n_episodes, seed=seed)._asdict()

    def final_episodes(self) -> list[dict[str, Any]]:
        return self._test(q_function_of(self._model), self._job.eval_episodes, self._job.eval_epsilon)

    def references(self) -> dict[str, list[float]]:
        """The scores of a random policy and, on Atari, of the best constant action."""
        n_actions = int(self._model.action_space.n)  # type: ignore[attr-defined]
        episodes = {"Random policy": self._test(_always(0, n_actions), self._job.eval_episodes, epsilon=1)}
        if is_atari(self._job.spec):
            with self._envs(1, (_CHOICE,)) as envs:
                names = envs[0].env_method("get_action_meanings")[0]
                trials = [play_episodes(_always(a, n_actions), envs, 2, seed=_CHOICE) for a in range(n_actions)]
            best = int(np.argmax([sum(sum(game.env_rewards) for game in games) for games in trials]))
            n_episodes = min(CONSTANT_ACTION_EPISODES, self._job.eval_episodes)
            episodes[f"Always {names[best]}"] = self._test(_always(best, n_actions), n_episodes, epsilon=0)
        return {name: [row["score"] for row in rows] for name, rows in episodes.items()}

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
            episodes = play_episodes(q_function, envs, n_episodes, seed=seed, epsilon=epsilon)
        rows = []
        for episode in episodes:
            if not episode.env_rewards:
                raise ValueError("Scores are read from each env's Monitor, which a vec_env_wrapper has replaced")
            score = sum(episode.env_rewards)
            if not np.isfinite(score):
                raise ValueError(f"An evaluation episode scored {score}: the env gave a reward that is not finite")
            is_capped = bool(self._cap) and episode.cut and len(episode.env_rewards) >= STEP_CAP
            rows.append({"score": score, "steps": len(episode.rewards), "capped": int(is_capped)})
        return rows

    @contextmanager
    def _envs(self, n_episodes: int, seed: Sequence[int]) -> Iterator[list[VecEnv]]:
        """New envs, so that no evaluation depends on an earlier one."""
        self._manager.eval_env_kwargs = self._manager.env_kwargs | self._cap
        with global_random_state_kept(), ExitStack() as stack:
            set_random_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
            envs = []
            for _ in range(min(n_episodes, N_ENVS)):
                envs.append(stack.enter_context(closing(self._manager.create_envs(1, eval_env=True))))
                stack.enter_context(normalized_as_in_training(self._model, envs[-1]))
            yield envs


def _always(action: int, n_actions: int) -> QFunction:
    def q_values(observations: Any) -> np.ndarray:
        return np.tile(np.eye(1, n_actions, action), (n_samples(observations), 1))

    return q_values

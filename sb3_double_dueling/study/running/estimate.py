"""How long a study will take, from a moment of each kind of run on this machine."""

import io
import time
import warnings
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.envs.episodes import global_random_state_kept
from sb3_double_dueling.study.running import scoring
from sb3_double_dueling.study.running.jobs import Job

# A trial ends at the first update after the shorter time, or else at the longer, in the middle of a rollout.
TRIAL_SECONDS, LONGEST_TRIAL = 0.25, 2.0
# After trials of this many seconds, runs that differ only in their settings or variant are taken to cost alike.
ALL_TRIALS_SECONDS = 5.0
# Building a run's model and envs, and saving it.
SETUP_SECONDS = 0.2


class _Pace(NamedTuple):
    """
    :param acting: Seconds for an env step
    :param learning: Seconds of updates for an env step, from ``learning_starts`` on
    :param lengths: The steps of an episode of the trial, and of one that lasts to the time limit
    """

    acting: float
    learning: float
    learning_starts: int
    lengths: tuple[float, float]
    has_q_values: bool


class _Timed(Exception):
    pass


class _Stopwatch(BaseCallback):
    def _on_training_start(self) -> None:
        self.n_episodes, self._n_rollouts = 0, 0
        self._restart()

    def _restart(self) -> None:
        self.started, self.learning, self.first_step = time.perf_counter(), 0.0, self.model.num_timesteps

    def _on_rollout_end(self) -> None:
        self._rollout_end = time.perf_counter()

    def _on_rollout_start(self) -> None:
        self._n_rollouts += 1
        if self._n_rollouts == 2:  # The first update loads or compiles code.
            self._restart()
        elif self._n_rollouts > 2:
            self.learning += time.perf_counter() - self._rollout_end
            self._stop_after(TRIAL_SECONDS)

    def _on_step(self) -> bool:
        self.n_episodes += int(np.sum(self.locals.get("dones", 0)))
        self._stop_after(LONGEST_TRIAL)
        return True

    def _stop_after(self, limit: float) -> None:
        self.seconds = time.perf_counter() - self.started
        if self.seconds > limit:
            raise _Timed


def _time(job: Job) -> _Pace:
    with job.scratch_experiment(seeded=False) as (manager, model, _), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        time_limit, watch = scoring.Scorer(job, manager, model).time_limit, _Stopwatch()
        learning_starts, model.learning_starts = getattr(model, "learning_starts", 0), 0
        with suppress(_Timed):
            model.learn(manager.n_timesteps, watch, log_interval=None)
    n_steps, length = max(model.num_timesteps - watch.first_step, 1), model.num_timesteps / max(watch.n_episodes, 1)
    length = min(length, time_limit or length)
    lengths = length, min(time_limit or 3 * length, scoring.STEP_CAP)
    acting, learning = (watch.seconds - watch.learning) / n_steps, watch.learning / n_steps
    return _Pace(acting, learning, learning_starts, lengths, scoring.has_q_values(model))


def _seconds(job: Job, pace: _Pace) -> np.ndarray:
    n_episodes, training = job.eval_episodes * max(len(job.test_seeds), 1), 0.0
    if not job.is_reference:
        steps = job.settings["n_timesteps"]
        training = steps * pace.acting + max(steps - pace.learning_starts, 0) * pace.learning
        n_episodes += (job.n_evaluations - 1) * min(scoring.CURVE_EPISODES, job.eval_episodes) * (1 + pace.has_q_values)
        n_episodes += min(scoring.FINAL_OVERESTIMATION_EPISODES, job.eval_episodes) * pace.has_q_values
    lengths = np.array([pace.lengths[0], pace.lengths[not job.is_reference]])
    return SETUP_SECONDS + training + n_episodes * lengths * pace.acting


def estimate_seconds(jobs: Iterable[Job]) -> list[np.ndarray]:
    """For each job, its seconds if episodes stay as short as an untrained agent's, and if they grow to the limit."""
    paces: dict[tuple[str, ...], _Pace] = {}
    seconds, deadline, n_threads = [], None, th.get_num_threads()
    th.set_num_threads(1)  # as in a worker
    try:
        with global_random_state_kept(), redirect_stdout(io.StringIO()):
            for job in jobs:
                kind = (job.spec.id, job.setting, job.agent.name)
                family = (job.spec.id, "" if job.agent.is_variant else job.agent.name)
                if kind not in paces and (family not in paces or time.monotonic() < (deadline or 0)):
                    paces[kind] = _Pace(np.nan, 0, 0, (0, 0), False)
                    with suppress(Exception):  # An env that breaks on the way is for the runs to report.
                        paces[kind] = _time(job)
                    paces.setdefault(family, paces[kind])
                    deadline = deadline or time.monotonic() + ALL_TRIALS_SECONDS
                seconds.append(_seconds(job, paces.get(kind, paces[family])))
    finally:
        th.set_num_threads(n_threads)
    return seconds

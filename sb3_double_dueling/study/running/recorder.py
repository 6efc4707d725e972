"""The callback that follows a study's run: its curves, its progress and its checkpoints."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_double_dueling.envs.episodes import monitored_rewards
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.running.events import Event, Stopped
from sb3_double_dueling.study.running.jobs import Job
from sb3_double_dueling.study.running.scoring import Scorer

TRAINING_ROWS = 200
PROGRESS_SECONDS = 0.25
# Checkpoints, which can be gigabytes, take at most about a twentieth of the time.
CHECKPOINT_SPACING = 20
# About how much of a run's time is training; the rest is the final scoring.
TRAINING_SHARE = 0.85


class StepsSpent(Exception):
    """Ends a rollout that would go past the planned steps, as PPO's can by thousands."""


class Recorder(BaseCallback):
    """
    Does its work between rollouts, where an off-policy run's state is consistent.

    :param notify: Reports an event, and returns whether to go on
    :param save_checkpoint: None for a baseline, which cannot be continued
    """

    def __init__(
        self,
        job: Job,
        folder: Path,
        scorer: Scorer,
        notify: Callable[[Event], bool],
        save_checkpoint: Callable[[], None] | None,
    ) -> None:
        super().__init__()
        self._job, self._folder, self._scorer = job, folder, scorer
        self._notify, self._save_checkpoint = notify, save_checkpoint
        scorer.on_step = self._report
        self._planned = int(job.settings["n_timesteps"])
        self._interval = max(job.checkpoint_seconds, PROGRESS_SECONDS)
        self.training: list[dict[str, float]] = []
        self.evaluations: list[dict[str, float]] = []
        self._totals = dict.fromkeys(
            ["cumulative_reward", "cpu_seconds", "training_seconds", "evaluation_seconds"], 0.0
        )
        self._scores: list[float] = []

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("training", "evaluations", "_totals", "_scores")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._totals.setdefault("cpu_seconds", math.nan)  # Version 0.1.0 did not count them.
        # An evaluation that was stopped halfway is still due.
        last = self.evaluations[-1]["timesteps"] if self.evaluations else 0
        self._next_evaluation = self._next_multiple(self._job.n_evaluations, int(last))

    def _on_training_start(self) -> None:
        self._clock = self._next_progress = time.monotonic()
        self._cpu_clock, self._is_on_policy = time.process_time(), not isinstance(self.model, OffPolicyAlgorithm)
        self._next_checkpoint = self._clock + self._interval
        self._next_row = self._next_multiple(TRAINING_ROWS)
        self._next_evaluation = self._next_multiple(self._job.n_evaluations)
        self._normalize = self.model.get_vec_normalize_env()
        self._games = monitored_rewards(self.training_env)

    def _next_multiple(self, n_parts: int, after: int | None = None) -> int:
        """The first step after this one, or after another, that ends one of ``n_parts`` equal parts of the run."""
        step = self.model.num_timesteps if after is None else after
        return -(-(step * n_parts // self._planned + 1) * self._planned // n_parts)

    def _on_step(self) -> bool:
        # ARS shows its callbacks neither rewards nor ends.
        rewards = self.locals.get("rewards") if self._normalize is None else self._normalize.get_original_reward()
        self._totals["cumulative_reward"] += math.nan if rewards is None else sum(rewards.tolist())
        if "dones" not in self.locals or self.locals["dones"].any():
            # A monitor starts a new list with each game, and not with each life.
            before, self._games = self._games, monitored_rewards(self.training_env)
            self._scores += [sum(old) for old, new in zip(before, self._games, strict=True) if old is not new]
        if self.num_timesteps >= self._next_row:
            self._add_training_row()
        if self._is_on_policy:  # Its rollouts are long, and its policy stands still in them.
            if self.num_timesteps > self._planned:
                raise StepsSpent
            if self.num_timesteps > self._next_evaluation:
                self._evaluate()
            self._report()
        return True

    def _add_training_row(self) -> None:
        self._next_row = self._next_multiple(TRAINING_ROWS)
        row = {"timesteps": self.model.num_timesteps, "n_episodes": len(self._scores), "score_sum": sum(self._scores)}
        self.training.append(row | {"cumulative_reward": self._totals["cumulative_reward"]})
        self._scores = []

    def _on_rollout_start(self) -> None:
        try:
            if self.model.num_timesteps >= self._next_evaluation:
                self._evaluate()
            self._report()
        except Stopped:
            if self._save_checkpoint is not None:
                self._checkpoint(self._save_checkpoint)
            raise
        is_due = time.monotonic() >= self._next_checkpoint
        if self._save_checkpoint is not None and is_due and not self._checkpoint(self._save_checkpoint):
            raise Stopped

    def _evaluate(self) -> None:
        self._next_evaluation = self._next_multiple(self._job.n_evaluations)
        self._charge("training_seconds")
        try:
            self.evaluations.append(self._scorer.curve_point())
        finally:
            self._charge("evaluation_seconds")

    def _report(self) -> None:
        """Now and then, say how far the run is, and hear whether to stop."""
        if (now := time.monotonic()) >= self._next_progress:
            self._next_progress = now + PROGRESS_SECONDS
            if not self._notify(self._event()):
                raise Stopped

    def _event(self, saved: bool = False) -> Event:
        progress = TRAINING_SHARE * min(self.model.num_timesteps / self._planned, 1)
        return Event(progress, can_checkpoint=self._save_checkpoint is not None, saved=saved)

    def _checkpoint(self, save: Callable[[], None]) -> bool:
        started = time.monotonic()
        self._charge("training_seconds")
        try:
            save()
            files.update_record(self._folder, progress=self._event().progress, timesteps=self.model.num_timesteps)
        except OSError as error:  # Ending the run would lose more than the checkpoint.
            print(f"The checkpoint of step {self.model.num_timesteps} was not written: {error}")
        go_on = self._notify(self._event(saved=True))
        now = time.monotonic()
        self._next_checkpoint = now + max(self._interval, CHECKPOINT_SPACING * (now - started))
        return go_on

    def _charge(self, account: str) -> None:
        previous, self._clock = self._clock, time.monotonic()
        self._totals[account] += self._clock - previous
        previous, self._cpu_clock = self._cpu_clock, time.process_time()
        self._totals["cpu_seconds"] += (self._cpu_clock - previous) * (account == "training_seconds")

    def finish(self) -> dict[str, float]:
        """Close the last row after training, and give the time spent."""
        if not self.training or self.training[-1]["timesteps"] < self.model.num_timesteps:
            self._add_training_row()
        self._charge("training_seconds")
        return {name: value for name, value in self._totals.items() if name.endswith("_seconds")}

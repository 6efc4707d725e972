"""Keeping what ``train`` records, by env step."""

import os
import time
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.algorithms.vanilla import VanillaDQN
from sb3_double_dueling.callbacks.csv_log import CsvLog, state_without_run
from sb3_double_dueling.common.counts import as_count
from sb3_double_dueling.learner import STATISTICS

COLUMNS = ("timesteps", "updates", *STATISTICS, "cumulative_reward")
_ROW = "%d,%d" + ",%.8g" * len(STATISTICS) + ",%.12g\n"
_SECONDS_BETWEEN_WRITES = 1.0


def _column(name: str) -> property:
    return property(lambda self: self.history()[name], doc=f"``history()['{name}']``")


class TargetQCallback(BaseCallback):
    """Keeps the mean target Q, mean Q, TD error, loss and cumulative reward by env step.

    Rows go to a CSV file as training goes, and the latest to SB3's logger under ``target_q/``. The arrays are read
    from a temporary file, so memory does not grow. It only reads what ``train`` recorded, so it cannot change learning.

    :param window: updates that a row averages over; 1 keeps every update
    :param csv_path: a new run overwrites it and a continued run appends
    """

    model: VanillaDQN
    timesteps = _column("timesteps")
    mean_target_q = _column("mean_target_q")
    mean_q = _column("mean_q")
    td_error = _column("td_error")
    loss = _column("loss")
    cumulative_reward = _column("cumulative_reward")

    def __init__(self, window: int = 100, csv_path: str | os.PathLike[str] | None = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.window = as_count("window", window, 1)
        self.csv_path = csv_path
        self._log = CsvLog(COLUMNS)
        self._written_at = 0.0
        self._is_training = False
        self._updates_seen = self._last_update_step = self._count = 0
        self._totals = np.zeros(len(STATISTICS))

    def history(self) -> dict[str, np.ndarray]:
        """An array for each column of the CSV file."""
        self.flush()
        lines = self._log.rows()
        table = np.loadtxt(lines, delimiter=",", ndmin=2) if lines else np.empty((0, len(COLUMNS)))
        columns = dict(zip(COLUMNS, table.T, strict=True))
        return columns | {name: columns[name].astype(np.int64) for name in COLUMNS[:2]}

    def flush(self) -> None:
        """Write the rows that are complete."""
        if self._is_training:  # afterwards, the model's updates are another run's
            self._collect()
        self._write()

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return state_without_run(self) | {"_is_training": False}

    def state_dict(self) -> dict[str, Any]:
        """The window that is still open, for a checkpoint."""
        self.flush()
        return {"totals": self._totals.copy(), "count": self._count, "step": self._last_update_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals, self._count, self._last_update_step = (state["totals"].copy(), state["count"], state["step"])

    def _init_callback(self) -> None:
        if not isinstance(self.model, VanillaDQN):
            raise TypeError(
                f"TargetQCallback reads what this package's `train` records, and {type(self.model).__name__} does "
                "not record it. VanillaDQN is the same algorithm as SB3's DQN, and does."
            )

    def _on_training_start(self) -> None:
        self._log.start(self.csv_path, self.model)
        self._updates_seen, self._count = self.model._n_updates, 0
        self._totals.fill(0)
        self._written_at = time.monotonic()
        self._is_training = True
        self.locals["on_exit"].callback(setattr, self, "_is_training", False)
        self.locals["on_exit"].callback(self.flush)  # the rows before an error are the ones that explain it

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        self._collect()
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write()

    def _on_training_end(self) -> None:
        if self._is_training:
            self._collect()
            if self._count:
                self._close_window()
            self._write()

    def _collect(self) -> None:
        """Take in the updates since the last call."""
        n_new = self.model._n_updates - self._updates_seen
        if n_new <= 0:
            return
        rows, self._last_update_step = self.model.update_statistics[-n_new:], self.model.num_timesteps
        self._updates_seen = self.model._n_updates - len(rows)
        while len(rows):
            # Windows end at multiples of their size, so a continued run has the rows of an unbroken one.
            room = self.window - self._updates_seen % self.window
            part, rows = rows[:room], rows[room:]
            self._totals += np.add.reduce(part)
            self._count += len(part)
            self._updates_seen += len(part)
            if len(part) == room:
                self._close_window()

    def _close_window(self) -> None:
        values: list[Any] = [*(self._totals / self._count).tolist(), self.model.cumulative_reward]
        self._log.append(_ROW % (self._last_update_step, self._updates_seen, *values))
        for name, value in zip(COLUMNS[2:], values, strict=True):
            self.logger.record(f"target_q/{name}", value)
        self._totals.fill(0)
        self._count = 0

    def _write(self) -> None:
        self._log.flush()
        self._written_at = time.monotonic()

"""A checkpoint callback that a run can really continue from."""

import os
import uuid
import warnings

from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.counts import as_count
from sb3_double_dueling.storage.checkpoints.evaluations import evaluations_put_off, make_up_evaluations
from sb3_double_dueling.storage.checkpoints.folder import CheckpointFolder
from sb3_double_dueling.storage.checkpoints.lock import LearningLock
from sb3_double_dueling.storage.checkpoints.signals import DeferredSignals
from sb3_double_dueling.storage.checkpoints.state import (
    checkpoint_steps,
    restore_callbacks_and_logs,
    walk_callbacks,
    write_checkpoint,
)


class ResumeCheckpointCallback(CheckpointCallback):
    """Write checkpoints for ``load_checkpoint``: at the start, regularly, at the end, and on a signal.

    A checkpoint is whole or absent. It is written between two rollouts, where the run's state is consistent,
    so its step can be up to ``train_freq`` past a multiple of ``save_freq``.

    :param save_freq: Calls of ``env.step()`` between checkpoints, as in SB3: with several envs, divide by
        their number. ``None`` writes one only on Ctrl-C or SIGTERM
    :param save_path: The folder for this run's checkpoints
    :param name_prefix: The start of the files' names
    :param keep_last: How many models to keep. Only the latest keeps its replay and can be continued
    :param verbose: 1 prints a line for each checkpoint
    """

    model: OffPolicyAlgorithm
    _next_step: float

    def __init__(
        self,
        save_freq: int | None,
        save_path: str | os.PathLike[str],
        name_prefix: str = "rl_model",
        keep_last: int = 5,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            0 if save_freq is None else as_count("save_freq", save_freq, 1),
            os.fspath(save_path),
            name_prefix,
            save_replay_buffer=True,
            save_vecnormalize=True,
            verbose=verbose,
        )
        self.keep_last = as_count("keep_last", keep_last, 1)
        self._signals: DeferredSignals | None = None
        self._lock: LearningLock | None = None

    def _init_callback(self) -> None:
        if not isinstance(self.model, OffPolicyAlgorithm):
            raise TypeError(f"ResumeCheckpointCallback needs an off-policy model, not {type(self.model).__name__}.")
        self._require_top_level()
        super()._init_callback()
        self._folder = CheckpointFolder(self.save_path, self.name_prefix)
        self._take_folder()  # Before any callback starts, since starting at step 0 empties a log.

    def _take_folder(self) -> None:
        self._lock = LearningLock(self._folder.path / f".{self.name_prefix}.lock")
        self._lock.callback(setattr, self, "_lock", None)
        try:
            self._run_id = self._identify_run()
        except BaseException:
            self.release()
            raise

    def _identify_run(self) -> str:
        """The id of the folder's run if this model continues it, or a new one if the folder has none."""
        latest = self._folder.latest()
        if latest is None and self._folder.steps("model"):
            raise FileExistsError(
                f"{self.save_path} holds another run's {self.name_prefix}_*_steps.zip, which this run would "
                "replace. Choose another save_path or name_prefix."
            )
        if latest is not None and latest > self.model.num_timesteps:
            raise FileExistsError(
                f"{self.save_path} holds a checkpoint at step {latest}, and this run starts at step "
                f"{self.model.num_timesteps}. Continue it with load_checkpoint() and "
                "learn(..., reset_num_timesteps=False), or choose another save_path."
            )
        if latest is not None and checkpoint_steps(self.model).get(run_id := self._folder.run_id(latest)) == latest:
            return run_id
        if latest is not None and self.model.num_timesteps:  # A checkpoint of step 0 holds no training.
            raise FileExistsError(
                f"{self.save_path} holds another run's checkpoint, at step {latest}: this model does not come from "
                "it. Continue that run with load_checkpoint(), or choose another save_path."
            )
        return uuid.uuid4().hex

    def _require_top_level(self) -> None:
        if self.parent is not None:  # An event's child is not told when a rollout starts.
            parent = type(self.parent).__name__
            raise ValueError(f"Pass ResumeCheckpointCallback to learn() itself, not inside {parent}.")

    def _on_training_start(self) -> None:
        assert self._lock is not None
        if "on_exit" in self.locals:  # The four variants' learn() has this ExitStack.
            self.locals["on_exit"].callback(self.release)
        self._require_top_level()  # A CallbackList passes on its parent only after _init_callback.
        self._folder.tidy(self.keep_last)
        self._plan_next()
        if self.save_freq and not (self.num_timesteps and self._folder.latest()):
            self._next_step = 0  # An early kill then continues in the same logs, like any other.
        self._defer_signals()
        self._lock.callback(self._release_signals)
        self._lock.enter_context(evaluations_put_off(walk_callbacks(self.locals["callback"]), self._is_overdue))
        self._restored, self._go_on = False, True

    def _restore_once(self) -> None:
        # Not at the start of training, where a later callback would reset what it has just been given.
        if not self._restored:
            self._restored = True
            restore_callbacks_and_logs(self.model, self.locals["callback"])
            self._make_up_evaluations()

    def _defer_signals(self) -> None:
        assert self._lock is not None
        held = [value for callback in walk_callbacks(self.locals["callback"]) for value in vars(callback).values()]
        envs = {id(env.unwrapped): env for env in [self.training_env, *held] if isinstance(env, VecEnv)}
        self._signals = DeferredSignals(self._lock, envs.values())

    def _is_overdue(self) -> bool:
        return self._signals is not None and self._signals.is_overdue()

    def _make_up_evaluations(self) -> None:
        self._go_on &= make_up_evaluations(walk_callbacks(self.locals["callback"]))

    def _plan_next(self) -> None:
        period = self.save_freq * self.model.n_envs
        self._next_step = (self.model.num_timesteps // period + 1) * period if period else float("inf")

    def _on_step(self) -> bool:
        return self._go_on

    def _on_rollout_start(self) -> None:
        assert self._signals is not None
        self._restore_once()
        if self.model.num_timesteps >= self._next_step:
            self._plan_next()
            self._save_or_warn()
        if self._signals.pending is not None:
            self._save_or_warn()
            self._signals.deliver()
            self._defer_signals()  # The user's own handler chose to go on.
            self._make_up_evaluations()

    def _on_training_end(self) -> None:
        if self._signals is not None:
            self._restore_once()
            if self.save_freq or self._signals.pending is not None:
                self._save_or_warn()
            try:
                self._signals.deliver()
            finally:
                self.release()
            self._make_up_evaluations()

    def release(self) -> None:
        """Unlock the folder, and put the signal handlers back. Call it if stock SB3's ``learn`` has raised."""
        if self._lock is not None:
            self._lock.close()

    def _release_signals(self) -> None:
        signals, self._signals = self._signals, None
        if signals is not None:
            signals.release()

    def save_checkpoint(self) -> None:
        """Write a checkpoint now. Call it from a callback's ``_on_rollout_start``, or after ``learn``."""
        if self._lock is not None:
            return self._write()
        self._take_folder()
        try:
            self._write()
        finally:
            self.release()

    def _write(self) -> None:
        self._restore_once()
        step = self.model.num_timesteps
        if step == self._folder.latest():
            if step:
                return
            self._folder.remove(step)
        try:
            write_checkpoint(self._folder, self._run_id, self.model, self.locals["callback"])
        finally:
            self._folder.tidy(self.keep_last)
        if self.verbose >= 1:
            print(f"Saved a checkpoint: {self._folder.file('model', step)}")

    def _save_or_warn(self) -> None:
        try:
            self.save_checkpoint()
        except OSError as error:  # Ending the run would lose more than the checkpoint.
            latest = self._folder.latest()
            earlier = "There is no earlier one" if latest is None else f"That of step {latest} is intact"
            step = self.model.num_timesteps
            warnings.warn(f"The checkpoint of step {step} was not written: {error}. {earlier}.", stacklevel=1)

"""A checkpoint callback that a run can really continue from."""

import os
import warnings

from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.checkpoints.folder import CheckpointFolder
from sb3_double_dueling.checkpoints.signals import DeferredSignals
from sb3_double_dueling.checkpoints.state import restore_callbacks_and_logs, walk_callbacks, write_checkpoint
from sb3_double_dueling.counts import as_count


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

    def _init_callback(self) -> None:
        if not isinstance(self.model, OffPolicyAlgorithm):
            raise TypeError(f"ResumeCheckpointCallback needs an off-policy model, not {type(self.model).__name__}.")
        self._require_top_level()
        super()._init_callback()
        self._folder = CheckpointFolder(self.save_path, self.name_prefix)
        # Checked before any callback starts, since starting at step 0 empties a log.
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

    def _require_top_level(self) -> None:
        if self.parent is not None:  # An event's child is not told when a rollout starts.
            parent = type(self.parent).__name__
            raise ValueError(f"Pass ResumeCheckpointCallback to learn() itself, not inside {parent}.")

    def _on_training_start(self) -> None:
        self._require_top_level()  # A CallbackList passes on its parent only after _init_callback.
        self._folder.tidy(self.keep_last)
        self._plan_next()
        if self.save_freq and not (self.num_timesteps and self._folder.latest()):
            self._next_step = 0  # An early kill then continues in the same logs, like any other.
        self._defer_signals()
        self._restored = False
        if "on_exit" in self.locals:  # The four variants' learn() has this ExitStack.
            self.locals["on_exit"].callback(self.release_signals)

    def _restore_once(self) -> None:
        # Not at the start of training, where a later callback would reset what it has just been given.
        if not self._restored:
            self._restored = True
            restore_callbacks_and_logs(self.model, self.locals["callback"])

    def _defer_signals(self) -> None:
        root = self.locals["callback"]
        held = [value for callback in walk_callbacks(root) for value in vars(callback).values()]
        envs = {id(env.unwrapped): env for env in [self.training_env, *held] if isinstance(env, VecEnv)}
        self._signals = DeferredSignals(root, envs.values())

    def _plan_next(self) -> None:
        period = self.save_freq * self.model.n_envs
        self._next_step = (self.model.num_timesteps // period + 1) * period if period else float("inf")

    def _on_step(self) -> bool:
        return True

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

    def _on_training_end(self) -> None:
        if self._signals is not None:
            self._restore_once()
            if self.save_freq or self._signals.pending is not None:
                self._save_or_warn()
            self._signals.deliver()

    def release_signals(self) -> None:
        """Put the signal handlers back. If stock SB3's ``learn`` raises, the next signal does that."""
        signals, self._signals = self._signals, None
        if signals is not None:
            signals.release()

    def save_checkpoint(self) -> None:
        """Write a checkpoint now. Call it from a callback's ``_on_rollout_start``, or after ``learn``."""
        self._restore_once()
        step = self.model.num_timesteps
        if 0 < step == self._folder.latest():
            return
        try:
            write_checkpoint(self._folder, self.model, self.locals["callback"])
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

"""The loop of ``learn_offline``. To callbacks, schedules and logs, each update is one step."""

import math
import time
from contextlib import ExitStack
from typing import Any

from stable_baselines3.common.callbacks import CallbackList, ProgressBarCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

from sb3_double_dueling.common.counts import as_count, is_number


class _ProgressBar(ProgressBarCallback):
    def _on_training_start(self) -> None:
        super()._on_training_start()
        self.locals["on_exit"].callback(self.pbar.close)

    def _on_step(self) -> bool:
        self.pbar.update(1)
        return True


def learn_offline(
    model: Any,
    n_updates: int,
    callback: MaybeCallback,
    conservative_weight: float,
    log_interval: int | None,
    tb_log_name: str,
    reset_num_timesteps: bool,
    progress_bar: bool,
) -> None:
    n_updates = as_count("n_updates", n_updates, 0)
    log_interval = None if log_interval is None else as_count("log_interval", log_interval)
    if not (is_number(conservative_weight) and 0 <= conservative_weight < math.inf):
        raise ValueError(f"`conservative_weight` must be a number of 0 or more, not {conservative_weight!r}.")
    if not model.replay_buffer.size():
        raise ValueError("The replay buffer is empty. Fill it with `add_transitions` or `load_replay_buffer` first.")
    model._prepare_to_learn()
    model._begin_schedules(n_updates, reset_num_timesteps)
    first_step = model.num_timesteps = 0 if reset_num_timesteps else model.num_timesteps
    total_timesteps = model._total_timesteps = first_step + n_updates
    if not model._custom_logger:
        model._logger = configure_logger(model.verbose, model.tensorboard_log, tb_log_name, reset_num_timesteps)
    callback = model._init_callback(callback)
    if progress_bar:
        callback = model._init_callback(CallbackList([callback, _ProgressBar()]))

    with ExitStack() as on_exit:
        on_exit.callback(setattr, model, "_conservative_weight", 0.0)
        model._conservative_weight, model._is_collecting = float(conservative_weight), False
        callback.on_training_start(locals() | {"self": model}, globals())
        started, go_on = time.monotonic(), True
        while go_on and model.num_timesteps < total_timesteps:
            callback.on_rollout_start()
            model._update_current_progress_remaining(model.num_timesteps, total_timesteps)
            model.train(batch_size=model.batch_size, gradient_steps=1)
            model.num_timesteps += 1
            model._has_learned_offline = True
            if go_on := callback.on_step():
                callback.on_rollout_end()
            if log_interval and (model.num_timesteps % log_interval == 0 or model.num_timesteps == total_timesteps):
                seconds = max(time.monotonic() - started, 1e-9)
                model.logger.record("time/fps", int((model.num_timesteps - first_step) / seconds))
                model.logger.record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
                model.logger.dump(model.num_timesteps)
        callback.on_training_end()

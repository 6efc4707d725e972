"""Epsilon and beta over a run. They go on from where they were when the run is continued."""

from typing import Any

from stable_baselines3.common.utils import LinearSchedule

#: What each of SB3's schedules is built from.
SCHEDULE_SETTINGS = {
    "lr_schedule": {"learning_rate"},
    "exploration_schedule": {"exploration_initial_eps", "exploration_final_eps", "exploration_fraction"},
}


class Schedules:
    """Remembers the schedules that SB3 has just built for a model, to tell them from any that the user assigns."""

    def __init__(self, model: Any) -> None:
        self._built = {name: vars(model)[name] for name in SCHEDULE_SETTINGS}
        self._linear_settings: tuple[float, ...] = ()

    def assigned(self, model: Any) -> list[str]:
        return [name for name, built in self._built.items() if vars(model)[name] is not built]

    def epsilon(self, model: Any) -> float:
        if model.exploration_schedule is not self._built["exploration_schedule"]:
            return model.exploration_schedule(max(1 - model.num_timesteps / max(model._total_timesteps, 1), 0.0))
        if model.noisy:
            return 0.0
        initial, final, fraction = (
            model.exploration_initial_eps,
            model.exploration_final_eps,
            model.exploration_fraction,
        )
        if initial == 1 and model._has_learned_offline:  # that would be a random warm-up by another name
            initial = final
        if model.exploration_decay is not None:
            return max(final, initial * model.exploration_decay**model._episode_num)
        if (initial, final, fraction) != self._linear_settings:
            self._linear_settings = initial, final, fraction
            model.exploration_schedule = self._built["exploration_schedule"] = LinearSchedule(initial, final, fraction)
        progress = 1 - (1 - _progress(model))  # rounded as in SB3's schedule, which takes the share that remains
        return final if progress > fraction or not fraction else initial + progress * (final - initial) / fraction

    @staticmethod
    def beta(model: Any) -> float:
        return model.prioritized_replay_beta + (1 - model.prioritized_replay_beta) * min(_progress(model), 1)


def _progress(model: Any) -> float:
    """From 0 to 1 over the run that began the schedules. Continuing that run does not stretch them."""
    return model.num_timesteps / (model._schedule_steps or 1)

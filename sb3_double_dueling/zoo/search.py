"""What ``--optimize`` searches: the zoo's space for DQN, and this package's own options."""

from typing import Any

import optuna
from rl_zoo3.hyperparams_opt import sample_dqn_params

# ``--trial-id`` reads these back through the zoo's converter, which passes on the names that it does not know.
CHOICES: dict[str, list[Any]] = {
    "n_steps": [1, 3, 5, 10],
    "loss": ["huber", "mse"],
    "layer_norm": [False, True],
    "prioritized_replay": [False, True],
}


class _Trial:
    """A trial whose target interval starts where Double DQN stops being vanilla DQN."""

    def __init__(self, trial: optuna.Trial, n_envs: int) -> None:
        self._trial, self._n_envs = trial, n_envs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)

    def suggest_int(self, name: str, low: int, high: int, **options: Any) -> int:
        if name == "target_update_interval":
            # With a copy of the network before each round of updates, the first update's two targets are equal.
            low = (self._trial.params["train_freq"] + 1) * self._n_envs
        return self._trial.suggest_int(name, low, high, **options)


def sample_params(trial: Any, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """A sampler for the zoo's ``HYPERPARAMS_SAMPLER``."""
    params = sample_dqn_params(_Trial(trial, n_envs), n_actions, n_envs, additional_args)  # type: ignore[arg-type]
    # HER's replay has neither n-step returns nor priorities.
    names = ("loss", "layer_norm") if additional_args["using_her_replay_buffer"] else CHOICES
    return params | {name: trial.suggest_categorical(name, CHOICES[name]) for name in names}

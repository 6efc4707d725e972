"""A class that goes between SB3's ``DQN`` and its base, where their code cannot be changed from a subclass."""

import copy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.actions import actions_for
from sb3_double_dueling.envs.single import SingleVecEnv
from sb3_double_dueling.replay import CompactReplayBuffer
from sb3_double_dueling.storage.saved_files import reading

_COMPILED = "_orig_mod."


class OffPolicyBase(OffPolicyAlgorithm):
    """``OffPolicyAlgorithm`` with this package's action spaces, default replay and ``VecEnv``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["supported_action_spaces"] = None
        super().__init__(*args, **kwargs)
        if self.env is not None:
            actions_for(self.action_space)  # refuses with advice
        self._logger = Logger(None, [])  # for `train`, until `learn` or the user sets one

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        space: Any = getattr(env, "observation_space", None)
        for part in space.values() if isinstance(space, spaces.Dict) else [space]:
            if isinstance(part, spaces.Space) and part.shape is None:
                raise NotImplementedError(  # the kind of error that SB3 raises for some of these
                    f"No policy takes observations of {type(part).__name__}, which has no shape. Wrap the env in "
                    "sb3_double_dueling.zoo.observations.flatten_if_needed."
                )
        wrapped: Any = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if isinstance(env, VecEnv):
            return wrapped
        return BaseAlgorithm._wrap_env(SingleVecEnv([lambda: wrapped.unwrapped.envs[0]]))

    def _setup_model(self) -> None:
        if self.replay_buffer_class is not None:
            super()._setup_model()
            return
        # SB3 would save the class that it picks, and that would look like the user's choice on loading.
        if misplaced := self.replay_buffer_kwargs.keys() & {"n_steps", "gamma"}:
            raise ValueError(f"Give `{misplaced.pop()}` to the model, not in `replay_buffer_kwargs`.")
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        spaces = self.observation_space, self.action_space
        if self.replay_buffer is None:
            options: Any = {"optimize_memory_usage": self.optimize_memory_usage} | self.replay_buffer_kwargs
            self.replay_buffer = CompactReplayBuffer(self.buffer_size, *spaces, self.device, self.n_envs, **options)
        self.policy = self.policy_class(*spaces, self.lr_schedule, **self.policy_kwargs).to(self.device)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        # SB3's own would mark the last transition as terminal under `optimize_memory_usage`.
        base = BaseAlgorithm if isinstance(self.replay_buffer, CompactReplayBuffer) else OffPolicyAlgorithm
        return base._setup_learn(self, *args, **kwargs)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        rate = self.lr_schedule(self._current_progress_remaining)  # SB3's asks the schedule twice
        self._logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot, and a linear learning rate would then turn negative.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3, under the names that they have without ``torch.compile``."""
        return {name: _renamed(state, {}) for name, state in super().get_parameters().items()}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        states = load_path_or_dict
        if not isinstance(states, dict):
            with reading(states, "zip", "an SB3 model") as file:
                target = self.device if device == "auto" else device
                states = load_from_zip_file(file, device=target, load_data=False)[1]
        names = {name.replace(_COMPILED, ""): name for name in self.policy.state_dict()}
        states = {name: _renamed(state, names) if name == "policy" else state for name, state in states.items()}
        super().set_parameters(states, exact_match, device)  # type: ignore[arg-type]


def _renamed(state: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """A state dict without the marks of ``torch.compile`` in its keys, and then under any new ``names``."""
    renamed = copy.copy(state)  # keeps the version of each layer
    renamed.clear()
    for name, value in state.items():
        plain = name.replace(_COMPILED, "")
        renamed[names.get(plain, plain)] = value
    return renamed

"""Double and Dueling DQN for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_double_dueling.algorithms.double import DoubleDQN
    from sb3_double_dueling.algorithms.dueling import DuelingDoubleDQN, DuelingDQN
    from sb3_double_dueling.algorithms.vanilla import VanillaDQN
    from sb3_double_dueling.callbacks.checkpoint import ResumeCheckpointCallback
    from sb3_double_dueling.callbacks.overestimation import OverestimationCallback
    from sb3_double_dueling.callbacks.target_q import TargetQCallback
    from sb3_double_dueling.checkpoints import latest_checkpoint, load_checkpoint
    from sb3_double_dueling.learner import DivergenceError
    from sb3_double_dueling.policies import DuelingCnnPolicy, DuelingMlpPolicy, DuelingMultiInputPolicy
    from sb3_double_dueling.replay import CompactReplayBuffer
    from sb3_double_dueling.zoo import register

# Each name loads on first use, so that the command line answers without importing torch.
_MODULES = {
    "CompactReplayBuffer": "replay",
    "DivergenceError": "learner",
    "DoubleDQN": "algorithms.double",
    "DuelingCnnPolicy": "policies",
    "DuelingDQN": "algorithms.dueling",
    "DuelingDoubleDQN": "algorithms.dueling",
    "DuelingMlpPolicy": "policies",
    "DuelingMultiInputPolicy": "policies",
    "OverestimationCallback": "callbacks.overestimation",
    "ResumeCheckpointCallback": "callbacks.checkpoint",
    "TargetQCallback": "callbacks.target_q",
    "VanillaDQN": "algorithms.vanilla",
    "latest_checkpoint": "checkpoints",
    "load_checkpoint": "checkpoints",
    "register": "zoo",
}
__all__ = [
    "CompactReplayBuffer",
    "DivergenceError",
    "DoubleDQN",
    "DuelingCnnPolicy",
    "DuelingDQN",
    "DuelingDoubleDQN",
    "DuelingMlpPolicy",
    "DuelingMultiInputPolicy",
    "OverestimationCallback",
    "ResumeCheckpointCallback",
    "TargetQCallback",
    "VanillaDQN",
    "latest_checkpoint",
    "load_checkpoint",
    "register",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

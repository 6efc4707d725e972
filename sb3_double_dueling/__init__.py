"""Double and Dueling DQN for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_double_dueling.algorithms.double import DoubleDQN as DoubleDQN
    from sb3_double_dueling.algorithms.dueling import DuelingDoubleDQN as DuelingDoubleDQN
    from sb3_double_dueling.algorithms.dueling import DuelingDQN as DuelingDQN
    from sb3_double_dueling.algorithms.rainbow import RainbowDQN as RainbowDQN
    from sb3_double_dueling.algorithms.vanilla import VanillaDQN as VanillaDQN
    from sb3_double_dueling.callbacks.checkpoint import ResumeCheckpointCallback as ResumeCheckpointCallback
    from sb3_double_dueling.callbacks.overestimation import OverestimationCallback as OverestimationCallback
    from sb3_double_dueling.callbacks.target_q import TargetQCallback as TargetQCallback
    from sb3_double_dueling.learner import DivergenceError as DivergenceError
    from sb3_double_dueling.networks.extractors import ImpalaCNN as ImpalaCNN
    from sb3_double_dueling.networks.extractors import SlimCNN as SlimCNN
    from sb3_double_dueling.networks.extractors import SmallCNN as SmallCNN
    from sb3_double_dueling.policies import DuelingCnnPolicy as DuelingCnnPolicy
    from sb3_double_dueling.policies import DuelingMlpPolicy as DuelingMlpPolicy
    from sb3_double_dueling.policies import DuelingMultiInputPolicy as DuelingMultiInputPolicy
    from sb3_double_dueling.replay import CompactReplayBuffer as CompactReplayBuffer
    from sb3_double_dueling.storage.checkpoints import latest_checkpoint as latest_checkpoint
    from sb3_double_dueling.storage.checkpoints import load_checkpoint as load_checkpoint
    from sb3_double_dueling.zoo import register as register

# Each name loads on first use, so that the command line answers without importing torch.
_NAMES = {
    "algorithms.double": ["DoubleDQN"],
    "algorithms.dueling": ["DuelingDQN", "DuelingDoubleDQN"],
    "algorithms.rainbow": ["RainbowDQN"],
    "algorithms.vanilla": ["VanillaDQN"],
    "callbacks.checkpoint": ["ResumeCheckpointCallback"],
    "callbacks.overestimation": ["OverestimationCallback"],
    "callbacks.target_q": ["TargetQCallback"],
    "learner": ["DivergenceError"],
    "networks.extractors": ["ImpalaCNN", "SlimCNN", "SmallCNN"],
    "policies": ["DuelingCnnPolicy", "DuelingMlpPolicy", "DuelingMultiInputPolicy"],
    "replay": ["CompactReplayBuffer"],
    "storage.checkpoints": ["latest_checkpoint", "load_checkpoint"],
    "zoo": ["register"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

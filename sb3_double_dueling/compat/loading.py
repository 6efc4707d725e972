"""What to check and to change when a model file is opened, whether this package or stock ``DQN`` wrote it."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling.algorithms.schedules import SCHEDULE_SETTINGS
from sb3_double_dueling.policies import DuelingMlpPolicy


def check_network(algorithm: Any, saved: dict[str, Any], given: dict[str, Any], fixed: dict[str, Any]) -> None:
    """:param fixed: the options that shape the network, with their defaults"""
    name, policy_class, variant = algorithm.__name__, saved["policy_class"], saved.get("variant", "DQN")
    if not (isinstance(policy_class, type) and issubclass(policy_class, DQNPolicy)):
        raise ValueError(f"The file holds a {getattr(policy_class, '__name__', 'policy')}, which is not a DQN's.")
    dueling = issubclass(policy_class, DuelingMlpPolicy)
    if variant != name and dueling != algorithm.dueling:
        kind = "dueling" if dueling else "single-stream"
        classes = "DuelingDQN or DuelingDoubleDQN" if dueling else "VanillaDQN or DoubleDQN"
        raise ValueError(f"{variant} saved a {kind} network, which {name} cannot use. Load it with {classes}.")
    for option in fixed.keys() & given.keys():
        if not np.array_equal(given[option], value := saved.get(option, fixed[option])):
            raise ValueError(f"The network was saved with {option}={value!r}, which loading cannot change.")
    if variant not in ("DQN", name):
        warnings.warn(f"{variant} saved this file. It goes on as {name}, with that one's target.", stacklevel=3)


def attributes_on_loading(saved: dict[str, Any], given: dict[str, Any], replaced: set[str]) -> dict[str, Any]:
    """What ``load`` sets over the saved attributes: the user's arguments, and what follows from them and the file."""
    attributes = dict(given)
    # SB3 saves the buffer that it picked itself as if the user had named it.
    picked = (NStepReplayBuffer,) if saved.get("n_steps", 1) > 1 else (ReplayBuffer, DictReplayBuffer)
    is_named = saved.get("_replay_class_given") or "replay_buffer_class" in replaced
    if saved.get("replay_buffer_class") in picked and not is_named:
        options = {
            key: value for key, value in saved["replay_buffer_kwargs"].items() if key not in ("n_steps", "gamma")
        }
        attributes = {"replay_buffer_class": None, "replay_buffer_kwargs": options} | attributes
    if given.get("seed") is not None:
        attributes["_streams"] = {}
    if "noisy" not in saved:  # it has SB3's kind of outputs, whatever the defaults of the class that loads it
        attributes |= {"noisy": False, "head": "scalar"}
    attributes["pixel_norm"] = saved.get("pixel_norm", False)  # in older files, it did not follow `layer_norm`
    if "use_masking" not in saved:  # it learned without masks, whatever its observations hold
        attributes.setdefault("use_masking", False)
    if "format_version" not in saved:
        attributes["_schedule_steps"] = saved.get("_total_timesteps", 0)
    if "policy_kwargs" in given:  # SB3 compares them with the saved ones, to which the model's options have added
        added = saved["policy_kwargs"].keys() & {name for name, value in saved.items() if value}
        attributes["policy_kwargs"] = {name: saved["policy_kwargs"][name] for name in added} | given["policy_kwargs"]
    assigned = saved.get("_assigned_schedules", [])
    return attributes | {"_assigned_schedules": [name for name in assigned if not SCHEDULE_SETTINGS[name] & replaced]}

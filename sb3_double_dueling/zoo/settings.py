"""Checking a block of settings before the zoo uses it. The algorithms check their own arguments' ranges."""

import difflib
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import yaml
from rl_zoo3 import exp_manager
from rl_zoo3.utils import get_class_by_name

from sb3_double_dueling.algorithms.vanilla import VanillaDQN
from sb3_double_dueling.common.counts import as_count, refuse_ambiguous_count
from sb3_double_dueling.networks.extractors import ImpalaCNN, SlimCNN, SmallCNN
from sb3_double_dueling.zoo.hyperparams import SettingsLoader

_SET_BY_THE_ZOO = ("env", "seed", "device", "verbose", "tensorboard_log")
MAX_ENVS = 1024
# The zoo evaluates `policy_kwargs` among its own names.
vars(exp_manager).update(ImpalaCNN=ImpalaCNN, SlimCNN=SlimCNN, SmallCNN=SmallCNN)


def _learning_rate(value: Any) -> Any:
    is_number = type(value) in (int, float) and value >= 0
    if not (is_number or re.fullmatch(r"lin(ear)?_(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", str(value))):
        raise ValueError("it must be a number, 0 or more, or a linear schedule such as lin_1e-3")
    return value


def _expression(value: Any, kinds: tuple[type, ...] = (dict,)) -> Any:
    """A value that may be Python code in a string. The zoo evaluates it, and saves it as written."""
    result = eval(value, dict(vars(exp_manager))) if isinstance(value, str) else value
    if not isinstance(result, (*kinds, type(None))):
        raise ValueError(f"it must be a {kinds[0].__name__}")
    return value


def _policy_kwargs(value: Any) -> Any:
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(item, str) and key.endswith(("_fn", "_class")):
            raise ValueError(f'{key} needs a class, so write Python: "dict({key}={item})"')
    return _expression(value)


def _env_kwargs(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("it must hold indented 'key: value' lines")
    return value


def _classes(value: Any) -> Any:
    """One dotted name or a list of them, each with or without arguments."""
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, dict) and (len(entry) != 1 or not isinstance(next(iter(entry.values())), dict)):
            raise ValueError("the arguments must be indented under the name of their class")
        name = next(iter(entry)) if isinstance(entry, dict) else entry
        if isinstance(name, str):
            get_class_by_name(name)
    return value


def _policy(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("it must be a name such as MlpPolicy, or the dotted name of a class")
    return _classes(value) if "." in value else value


# The keys that the zoo reads, or converts on their way to the algorithm. A count has its highest value.
_ZOO_COUNTS = {"n_timesteps": math.inf, "n_envs": MAX_ENVS, "frame_stack": 1024, "keep_checkpoints": math.inf}
_ZOO_KEYS: dict[str, Callable[[Any], Any]] = {
    "learning_rate": _learning_rate,
    "policy": _policy,
    "policy_kwargs": _policy_kwargs,
    "replay_buffer_class": partial(_expression, kinds=(type,)),
    "replay_buffer_kwargs": _expression,
    "normalize": partial(_expression, kinds=(bool, dict)),
    "monitor_kwargs": _expression,
    "env_kwargs": _env_kwargs,
    "env_wrapper": _classes,
    "vec_env_wrapper": _classes,
    "callback": _classes,
}
# The zoo cannot take None for these; it means the same as leaving them out.
_OPTIONAL = {"frame_stack", "replay_buffer_class", "monitor_kwargs", "env_kwargs", "vec_env_wrapper"}


def setting_defaults(algorithm: type[VanillaDQN]) -> dict[str, Any]:
    """Every key that a block may hold, with the algorithm's default where it has one."""
    arguments = algorithm.arguments().items()
    settable = {name: value for name, value in arguments if not name.startswith("_") and name not in _SET_BY_THE_ZOO}
    return dict.fromkeys([*_ZOO_COUNTS, *_ZOO_KEYS]) | settable


def _unquoted(value: Any) -> Any:
    """The number, boolean or None that a string spells; any other value as it is."""
    if not (isinstance(value, str) and re.fullmatch(r"\w[\w.+-]*|[.+-]\d[\w.+-]*", value.strip())):
        return value
    return yaml.load(value, SettingsLoader)


def _clean_value(key: str, value: Any, default: Any) -> Any:
    if value is None and key in _OPTIONAL:
        return None
    if key in _ZOO_COUNTS:
        return as_count(key, value, 1, _ZOO_COUNTS[key])
    if key in _ZOO_KEYS:
        return _ZOO_KEYS[key](value)
    is_whole_float = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole_float and type(default) is int else value


def clean_settings(settings: dict[str, Any], source: str, algorithm: type[VanillaDQN]) -> dict[str, Any]:
    """Give each value the type that its key needs, or raise an error that names the source and the key.

    :param source: The file or option that the settings come from.
    """
    defaults = setting_defaults(algorithm)
    cleaned = {}
    for key, written in settings.items():
        if key in _SET_BY_THE_ZOO:
            raise ValueError(f"{source}: '{key}' is set by the option --{key.replace('_', '-')}.")
        if key not in defaults:
            near = difflib.get_close_matches(str(key).lower(), defaults, n=1)
            hint = f"Did you mean '{near[0]}'?" if near else f"Known keys: {', '.join(sorted(defaults))}."
            raise ValueError(f"{source}: unknown key '{key}'. {hint}")
        try:
            refuse_ambiguous_count(key, written)
            cleaned[key] = _clean_value(key, _unquoted(written), defaults[key])
        except Exception as error:  # Evaluating or importing a user's value can raise anything.
            raise ValueError(f"{source}: '{key}' cannot be {written!r}: {error}") from error
    return cleaned


def without_empty(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out the optional keys that are set to None."""
    return {key: value for key, value in settings.items() if value is not None or key not in _OPTIONAL}

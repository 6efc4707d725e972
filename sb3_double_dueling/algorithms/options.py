"""Checking a model's options, so that a bad one fails at once and by name."""

import dataclasses
import difflib
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_double_dueling.actions import MAX_JOINT_ACTIONS, BranchingActions, actions_for
from sb3_double_dueling.common.counts import as_count, is_number
from sb3_double_dueling.engines import ENGINES
from sb3_double_dueling.engines.torch_engine import has_bf16
from sb3_double_dueling.learner import steps_a_target
from sb3_double_dueling.learning_rule import HEADS, LOSSES
from sb3_double_dueling.networks import head_of
from sb3_double_dueling.networks.noisy import Noise
from sb3_double_dueling.policies import NETWORK_SWITCHES

#: The lowest value of each option that counts something.
_COUNTS = {
    "buffer_size": 1,
    "learning_starts": 0,
    "batch_size": 1,
    "gradient_steps": -1,
    "n_steps": 1,
    "target_update_interval": 1,
    "max_joint_actions": 1,
}
#: Beyond these, one batch would take the machine's memory.
_MOST = {"batch_size": 1_000_000, "n_steps": 100_000}
_SHARES = (
    "gamma",
    "tau",
    "exploration_initial_eps",
    "exploration_final_eps",
    "prioritized_replay_alpha",
    "prioritized_replay_beta",
    "munchausen_scale",
)


def head_options() -> dict[str, Any]:
    """The options of all the heads, with their defaults."""
    return {field.name: field.default for head in HEADS.values() for field in dataclasses.fields(head)}


def network_defaults() -> dict[str, Any]:
    """The options that shape the network, and so cannot change once it is built."""
    return {
        **dict.fromkeys(NETWORK_SWITCHES, False),
        "head": "scalar",
        "max_joint_actions": MAX_JOINT_ACTIONS,
    } | head_options()


def network_options(model: Any) -> dict[str, Any]:
    """What those add to ``policy_kwargs``."""
    added: dict[str, Any] = {name: True for name in NETWORK_SWITCHES if getattr(model, name)}
    if not isinstance(model.action_space, spaces.Discrete):
        added["max_joint_actions"] = model.max_joint_actions
    if model.head != "scalar":
        head = HEADS[model.head]
        added["head"] = head(**{field.name: getattr(model, field.name) for field in dataclasses.fields(head)})
    return added


def check_network(model: Any) -> None:
    """A policy of the user's own may have ignored these options, or they may have been assigned since."""
    network = model.policy.q_net
    head = next((name for name, kind in HEADS.items() if type(head_of(network)) is kind), None)
    for name, built in (("head", head), ("noisy", isinstance(getattr(network, "noise", None), Noise))):
        if getattr(model, name) != built:
            raise ValueError(
                f"The model has {name}={getattr(model, name)!r}, and its network {name}={built!r}. Give `{name}` to "
                "the model's constructor. A policy of your own must pass it on to a QNetwork of sb3_double_dueling."
            )


def refuse_unknown(algorithm: Any, names: Iterable[str]) -> None:
    allowed = algorithm.arguments()
    for name in set(names) - allowed.keys():
        hint = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, allowed, 1))
        raise TypeError(f"{algorithm.__name__} has no argument `{name}`.{hint}")


def _require(model: Any, name: str, allowed: str, test: Callable[[Any], bool]) -> None:
    value = vars(model)[name] if name == "engine" else getattr(model, name)
    if not test(value):
        raise ValueError(f"`{name}` must be {allowed}, not {value!r}.")


def check_options(model: Any) -> None:
    """Raise ValueError for a bad option, and turn counts into ints."""
    for name, lowest in _COUNTS.items():
        setattr(model, name, as_count(name, getattr(model, name), lowest, _MOST.get(name, math.inf)))
    for name in _SHARES:
        _require(model, name, "a number from 0 to 1", lambda x: is_number(x) and 0 <= x <= 1)
    for name in (*NETWORK_SWITCHES, "prioritized_replay", "munchausen"):
        _require(model, name, "True or False", lambda x: isinstance(x, bool | np.bool_))
    for name, allowed, test in (
        ("use_masking", "True, False or None", lambda x: x is None or isinstance(x, bool | np.bool_)),
        ("exploration_fraction", "a number of 0 or more", lambda x: is_number(x) and x >= 0),
        ("exploration_decay", "None or in (0, 1]", lambda x: x is None or (is_number(x) and 0 < x <= 1)),
        ("max_grad_norm", "a number above 0, or None for no clipping", lambda x: x is None or (is_number(x) and x > 0)),
        (
            "learning_rate",
            "a schedule or a number of 0 or more",
            lambda x: callable(x) or (is_number(x) and 0 <= x < math.inf),
        ),
        ("munchausen_temperature", "a number from 1e-6 to 1e6", lambda x: is_number(x) and 1e-6 <= x <= 1e6),
        ("policy_kwargs", "a dict", lambda x: isinstance(x, dict)),
    ):
        _require(model, name, allowed, test)
    for name, values in (("loss", LOSSES), ("head", HEADS), ("precision", ("fp32", "bf16")), ("engine", ENGINES)):
        _require(model, name, " or ".join(map(repr, values)), list(values).__contains__)
    if model.head == "categorical" and isinstance(
        actions_for(model.action_space, model.max_joint_actions), BranchingActions
    ):
        raise ValueError(
            f"`head='categorical'` cannot be used with the branching network that {model.action_space} gets, since a "
            "mean of its parts' probabilities is no sum of their returns. Use head='quantile', or raise "
            "`max_joint_actions` to the number of combinations."
        )
    if misplaced := model.policy_kwargs.keys() & head_options().keys():
        raise ValueError(f"Give `{min(misplaced)}` to the model, beside `head`, and not in `policy_kwargs`.")
    for name in ("net_arch", "stream_arch"):
        widths = model.policy_kwargs.get(name)
        if isinstance(widths, list | tuple | np.ndarray):
            counts = [as_count(f"policy_kwargs['{name}']: each width", width, 1) for width in widths]
            model.policy_kwargs = model.policy_kwargs | {name: counts}
    if isinstance(model.learning_rate, np.generic):
        model.learning_rate = model.learning_rate.item()
    model.train_freq = _as_train_freq(model.train_freq)
    if model.train_freq.unit == TrainFrequencyUnit.EPISODE and model.n_envs > 1:
        raise ValueError(f"`train_freq` can count episodes only with one env, not with {model.n_envs}.")


def _as_train_freq(value: Any) -> TrainFreq:
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    if unit not in ("step", "episode", *TrainFrequencyUnit):
        raise ValueError(f"The unit of `train_freq` must be 'step' or 'episode', not {unit!r}.")
    return TrainFreq(as_count("train_freq", count, 1), TrainFrequencyUnit(unit))


def check_precision(precision: str, device: th.device) -> None:
    if precision == "bf16" and not has_bf16(device):
        raise ValueError(
            f"`precision='bf16'` needs bfloat16 arithmetic, which this {device.type} device lacks (a CPU needs "
            "AVX512-BF16 or AMX, a GPU compute capability 8.0). Use precision='fp32'."
        )
    if precision == "bf16" and device.type == "cpu":
        warnings.warn(
            "precision='bf16' is for GPUs. On a CPU it turns off the dense engine, which is faster.", stacklevel=1
        )


def warn_if_double_is_void(model: Any) -> None:
    """With a fresh copy before every update, the two networks agree and the double target is the max."""
    steps, unit = model.train_freq
    steps = steps if unit == TrainFrequencyUnit.STEP else 1
    one_update = model.gradient_steps == 1 or (
        model.gradient_steps == -1 and unit == TrainFrequencyUnit.STEP and steps * model.n_envs == 1
    )
    if model.tau == 1 and one_update and steps_a_target(model.target_update_interval, model.n_envs) <= steps:
        warnings.warn(
            f"With tau=1, gradient_steps=1 and target_update_interval={model.target_update_interval}, the target "
            "network is a fresh copy at every update, so Double DQN equals vanilla DQN. Raise "
            "target_update_interval above train_freq times the number of envs, or lower tau.",
            stacklevel=2,
        )

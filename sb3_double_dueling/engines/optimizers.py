"""Recognizing a plain Adam, AdamW or RMSprop optimizer, whose step an engine may take on its behalf.

RMSprop is Adam without momentum and without the correction of early averages, so one step serves all three.
"""

import sys
from typing import Any

import torch as th
from torch.optim import Adam, AdamW, Optimizer, RMSprop

#: The running averages in each parameter's state.
_AVERAGES = {Adam: ("exp_avg", "exp_avg_sq"), AdamW: ("exp_avg", "exp_avg_sq"), RMSprop: ("square_avg",)}
#: What ``step_settings`` reads.
SETTINGS = {"lr", "betas", "alpha", "eps", "weight_decay", "decoupled_weight_decay"}
#: These choose among torch's implementations of the same step.
_IRRELEVANT = {"foreach", "fused"}
_KNOWN = {"params", "param_names"} | SETTINGS | _IRRELEVANT


def is_plain(optimizer: Optimizer, parameters: list[th.nn.Parameter]) -> bool:
    """Whether it is one of the three, training exactly these parameters, with no hook and no other option on."""
    if type(optimizer) not in _AVERAGES or len(optimizer.param_groups) != 1:
        return False
    group = optimizer.param_groups[0]
    return (
        "step" not in vars(optimizer)
        and not _may_have_hooks(optimizer)
        and not any(map(group.get, group.keys() - _KNOWN))
        and [id(each) for each in group["params"] if each.requires_grad] == [*map(id, parameters)]
    )


def hook_tables(optimizer: Optimizer) -> list[dict]:
    module = sys.modules[Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [*own, module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]


def _may_have_hooks(optimizer: Optimizer) -> bool:
    try:
        return any(hook_tables(optimizer))
    except AttributeError:  # a later torch has other names for them
        return True


def state_of(optimizer: Optimizer, parameters: list) -> dict[th.Tensor, dict[str, th.Tensor]]:
    """Each parameter's step count and averages, created as the first step would, and laid out like it."""
    states = {parameter: optimizer.state[parameter] for parameter in parameters}
    for parameter, state in states.items():
        state["step"] = th.as_tensor(state.get("step", 0), dtype=th.float32)
        for name in _AVERAGES[type(optimizer)]:
            state[name] = state[name].contiguous() if name in state else th.zeros_like(parameter)
            if state[name].shape != parameter.shape:
                raise ValueError("The optimizer's state belongs to a network of another shape.")
    return states


def step_settings(optimizer: Optimizer) -> tuple[float, ...]:
    """The learning rate, the decay rates of the two averages, eps, the L2 penalty and the decoupled weight decay."""
    group: dict[str, Any] = optimizer.param_groups[0]
    betas = (0, group["alpha"]) if type(optimizer) is RMSprop else group["betas"]
    decays = (0, group["weight_decay"]) if group.get("decoupled_weight_decay") else (group["weight_decay"], 0)
    return group["lr"], *betas, group["eps"], *decays
